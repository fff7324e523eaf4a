//! What is particular to MySQL and MariaDB.

use futures::future::join_all;
use sqlx::mysql::MySqlPoolOptions;
use sqlx::{Executor, MySqlPool};
use txoutbox::Message;
use txoutbox::mysql::MySqlOutbox;

use crate::support::{Db, Endpoint, Kind, PrivateServer, steadily, unique};

async fn writers_never_wait(kind: Kind) {
    for history in [0, 100_000] {
        let db = Db::new(kind).await;
        let endpoint = Endpoint::start().await;
        let outbox = MySqlOutbox::default();
        let old = format!(
            "INSERT INTO outbox (topic, published_at) SELECT 't', UTC_TIMESTAMP() FROM {}",
            Db::numbers(0..history)
        );
        db.sql(&old).await;
        // Some fail, so that parking and unblocking run too.
        endpoint.answer(|_| if fastrand::u8(..20) == 0 { 500 } else { 200 });
        let relays = [(); 3].map(|()| {
            db.spawn(&format!("relay --publish {} --retention 0s --inbox-retention 0s", endpoint.url))
        });

        // Any wait for a lock is an error at once, or on MySQL after its least time of a second.
        let impatient = MySqlPoolOptions::new().max_connections(17).after_connect(|connection, _| {
            Box::pin(async { connection.execute("SET innodb_lock_wait_timeout = 0").await.map(drop) })
        });
        let pool = impatient.connect(&db.url).await.unwrap();
        // A relay that waited behind this insert would never get its rows marked.
        let mut open = pool.begin().await.unwrap();
        outbox.enqueue(&mut open, Message::new("t", "open").key("0")).await.unwrap();
        let writer = async |writer: i32| {
            for _ in 0..40 {
                let mut transaction = pool.begin().await.unwrap();
                for key in [writer, 15 - writer] {
                    outbox
                        .enqueue(&mut transaction, Message::new("t", "").key(key.to_string()))
                        .await
                        .unwrap();
                }
                transaction.commit().await.unwrap();
            }
        };
        join_all((0..16).map(writer)).await;
        endpoint.answer(|_| 200);
        endpoint.receives(16 * 80).await;
        steadily("cleanup has removed everything", async || {
            Some(db.count("outbox").await).filter(|&left| left > 0)
        })
        .await;
        assert!(
            relays.iter().all(|relay| !relay.log().contains("database is unavailable")),
            "{}",
            relays[0].log()
        );
    }
}

async fn the_session_is_left_as_it_was_and_does_not_matter(kind: Kind) {
    let db = Db::new(kind).await;
    let outbox = MySqlOutbox::default();
    const ODD: &str =
        "SET time_zone = '+09:00', sql_mode = 'ANSI_QUOTES,NO_BACKSLASH_ESCAPES,ONLY_FULL_GROUP_BY'";
    let pool = MySqlPoolOptions::new()
        .max_connections(1)
        .after_connect(|connection, _| Box::pin(async { connection.execute(ODD).await.map(drop) }));
    let pool = pool.connect(&db.url).await.unwrap();
    let session = async || {
        let sql = "SELECT CAST(concat_ws(' ', connection_id(), @@time_zone, @@sql_mode, @@autocommit, @@lock_wait_timeout) AS CHAR)";
        sqlx::query_scalar::<_, String>(sql).fetch_one(&pool).await.unwrap()
    };
    let before = session().await;
    pool.execute(
        "INSERT INTO outbox (topic, deliver_at) VALUES ('t', NULL), ('t', UTC_TIMESTAMP() + INTERVAL 1 HOUR)",
    )
    .await
    .unwrap();
    let store = outbox.store(pool.clone());
    let backlog = txoutbox::Admin::status(&store).await.unwrap().backlog;
    assert!(
        backlog.oldest_pending_seconds < 600.0 && (backlog.pending, backlog.scheduled) == (1, 1),
        "{backlog:?}"
    );
    let rows = txoutbox::Store::fresh(&store, &txoutbox::store::Read::new(txoutbox::store::Shards::ALL, 1))
        .await
        .unwrap();
    txoutbox::Store::settle(&store, &[(rows[0].reference, txoutbox::store::Change::Published)])
        .await
        .unwrap();
    assert_eq!(session().await, before);

    // Its next transaction is REPEATABLE READ again.
    let mut transaction = pool.begin().await.unwrap();
    let mut count = async || {
        sqlx::query_scalar::<_, i64>("SELECT count(*) FROM outbox")
            .fetch_one(&mut *transaction)
            .await
            .unwrap()
    };
    let seen = count().await;
    db.fill("t", 0..1, 1).await;
    assert_eq!(count().await, seen);
}

async fn the_documented_grants_are_enough(kind: Kind) {
    let db = Db::new(kind).await;
    let manual = include_str!("../../../../docs/operations.md")
        .split("-- MySQL")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let user = async |role: &str| {
        let name = unique(role);
        let grants = manual.lines().filter_map(|line| Some(line.split_once(&format!("TO {role};"))?.0));
        let grants: String = grants.map(|grant| format!("{grant} TO '{name}'@'127.0.0.1';")).collect();
        db.sql(&format!("CREATE USER '{name}'@'127.0.0.1' IDENTIFIED BY 'secret'; {grants}")).await;
        let mut url = url::Url::parse(&db.url).unwrap();
        url.set_username(&name).and(url.set_password(Some("secret"))).unwrap();
        String::from(url)
    };
    let mut transaction = MySqlPool::connect(&user("writer").await).await.unwrap().begin().await.unwrap();
    MySqlOutbox::default()
        .with_key_lock()
        .enqueue(&mut transaction, Message::new("t", "").key("k"))
        .await
        .unwrap();
    transaction.commit().await.unwrap();
    let relay = format!("--database {}", user("relay").await);
    assert_eq!(
        db.run(&format!("relay {relay} --publish stdout: --until-empty")).await.ok().lines().count(),
        1
    );
    assert_eq!(db.run(&format!("cleanup {relay} --retention 0s --json")).await.json()["rows"], 1);
    assert!(db.run(&format!("doctor {relay}")).await.stdout.contains("enough for a relay"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_read_only_mysql_is_waited_for() {
    let server = PrivateServer::new("mysql");
    let endpoint = Endpoint::start().await;
    let db = Db::on_server(Kind::MySql, &server.variable("TEST_MYSQL_URL")).await.migrated().await;
    db.fill("t", 0..5, 1).await;
    db.sql("SET GLOBAL super_read_only = ON").await;
    let relay = db.spawn(&format!("relay --publish {}", endpoint.url));
    relay.logs("read-only").await;
    db.sql("SET GLOBAL read_only = OFF").await;
    db.drained().await;
    assert_eq!(endpoint.events().len(), 5);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn writers_never_wait_on_mysql() {
    writers_never_wait(Kind::MySql).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn writers_never_wait_on_mariadb() {
    writers_never_wait(Kind::MariaDb).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_session_on_mysql() {
    the_session_is_left_as_it_was_and_does_not_matter(Kind::MySql).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_session_on_mariadb() {
    the_session_is_left_as_it_was_and_does_not_matter(Kind::MariaDb).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_grants_on_mysql() {
    the_documented_grants_are_enough(Kind::MySql).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_grants_on_mariadb() {
    the_documented_grants_are_enough(Kind::MariaDb).await
}
