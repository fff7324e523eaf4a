//! The conformance suites, with sqlx. The system tests run those of a store and an inbox for every driver.

use txoutbox_core::Message;
use txoutbox_mysql::{MySqlOutbox, sqlx};
use txoutbox_testkit::{check_admin, check_inbox, check_late_commit, check_received, check_store};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn mysql_conforms() {
    conforms("TEST_MYSQL_URL").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn mariadb_conforms() {
    conforms("TEST_MARIADB_URL").await;
}

async fn conforms(variable: &str) {
    let server = sqlx::MySqlPool::connect(&std::env::var(variable).unwrap()).await.unwrap();
    let name = format!("test_{}", txoutbox_core::Uuid::now_v7().simple());
    sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(&server).await.unwrap();
    let options = (*server.connect_options()).clone().database(&name);
    let outbox = MySqlOutbox::default();
    let pool = sqlx::MySqlPool::connect_lazy_with(options);
    let begin = async |messages: Vec<Message>| {
        let mut transaction = pool.begin().await.unwrap();
        outbox.enqueue_all(&mut transaction, messages).await.unwrap();
        transaction
    };
    let enqueue = async |messages| begin(messages).await.commit().await.unwrap();
    outbox.migrate(&pool).await.unwrap();
    check_admin(outbox.store(pool.clone()), enqueue).await;
    sqlx::raw_sql("DELETE FROM outbox; CREATE TABLE jobs (name varchar(50))").execute(&pool).await.unwrap();
    check_late_commit(outbox.store(pool.clone()), begin, async |transaction| {
        transaction.commit().await.unwrap()
    })
    .await;
    check_store(outbox.store(pool.clone()), enqueue).await;
    check_received(|name| outbox.received(pool.clone(), name), outbox.inbox(pool.clone())).await;

    let count = async |name: &str| {
        let count = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM jobs WHERE name = ?").bind(name);
        count.fetch_one(&pool).await.unwrap() as usize
    };
    check_inbox(
        std::sync::Arc::new(outbox.inbox(pool.clone())),
        async |transaction, name| {
            sqlx::query("INSERT INTO jobs VALUES (?)").bind(name).execute(&mut **transaction).await.unwrap();
        },
        count,
    )
    .await;
}
