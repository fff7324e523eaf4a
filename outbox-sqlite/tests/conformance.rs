//! The conformance suites, with sqlx. The system tests run those of a store and an inbox for every driver.

use txoutbox_core::Message;
use txoutbox_sqlite::{SqliteOutbox, connect_options, sqlx};
use txoutbox_testkit::{check_admin, check_inbox, check_received, check_store};

// SQLite has one writer at a time, so no commit is late.
#[tokio::test]
async fn sqlite_conforms() {
    let folder = tempfile::tempdir().unwrap();
    let pool = sqlx::SqlitePool::connect_with(connect_options(folder.path().join("test.db"))).await.unwrap();
    let outbox = SqliteOutbox::default();
    let begin = async |messages: Vec<Message>| {
        let mut transaction = pool.begin().await.unwrap();
        outbox.enqueue_all(&mut transaction, messages).await.unwrap();
        transaction
    };
    let enqueue = async |messages| begin(messages).await.commit().await.unwrap();
    outbox.migrate(&pool).await.unwrap();
    check_admin(outbox.store(pool.clone()), enqueue).await;
    sqlx::raw_sql("DELETE FROM outbox; CREATE TABLE jobs (name varchar(50))").execute(&pool).await.unwrap();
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
