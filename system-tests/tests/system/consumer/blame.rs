//! Whether a handler or the database is at fault is the driver's word, and never a text's.

use txoutbox::mysql::MySqlOutbox;
use txoutbox::postgres::PgOutbox;
use txoutbox::postgres::diesel_async::pooled_connection::{
    AsyncDieselConnectionManager as Manager, deadpool,
};
use txoutbox::postgres::diesel_async::{AsyncMysqlConnection, AsyncPgConnection};
use txoutbox::{ErrorKind, Inbox};

use crate::support::{Db, Kind};

const ALARMING: [&str; 6] = [
    "course 'x' is full",
    "The table '5' is full",
    "deadlock detected",
    "Lock wait timeout exceeded; try restarting transaction",
    "cannot execute INSERT in a read-only transaction",
    "database is locked",
];

async fn a_handlers_words_never_blame_the_database(db: Db) {
    let db = db.migrated().await;
    for words in ALARMING {
        let failed = with_pool!(db, |outbox, pool| outbox
            .inbox(pool.clone())
            .once("c", "e", async |_| Err::<(), _>(words))
            .await);
        assert_eq!(failed.unwrap_err().kind(), ErrorKind::Handler, "{words}");
    }
}
on!([postgres, mysql, mariadb, sqlite]: a_handlers_words_never_blame_the_database);

/// `anyhow` hides the type of diesel's errors.
async fn diesels_errors_are_told_apart_inside_anyhow(db: Db) {
    use txoutbox::postgres::diesel_async::SimpleAsyncConnection;

    let db = db.migrated().await;
    db.sql("CREATE TABLE locked (n int PRIMARY KEY); INSERT INTO locked VALUES (1)").await;
    let quoting = |words: &str| {
        let text = words.replace('\'', "''");
        db.pick([
            format!("SELECT '{text}'::int"),
            format!("SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = '{text}'"),
            text,
        ])
    };
    let mut cases = vec![("SELECT * FROM locked FOR UPDATE NOWAIT".to_owned(), ErrorKind::Conflict)];
    cases.extend(ALARMING.map(|words| (quoting(words), ErrorKind::Handler)));
    macro_rules! check {
        ($outbox:ty, $connection:ty) => {{
            let pool = deadpool::Pool::builder(Manager::<$connection>::new(&db.url)).build().unwrap();
            let inbox = <$outbox>::default().inbox(pool);
            for (sql, kind) in &cases {
                let failed = inbox.once("c", "e", async |tx| anyhow::Ok(tx.batch_execute(sql).await?)).await;
                assert_eq!(failed.unwrap_err().kind(), *kind, "{sql}");
                let failed = inbox.once("c", "e", async |_| Err::<(), _>("its own")).await;
                assert_eq!(failed.unwrap_err().kind(), ErrorKind::Handler, "after {sql}");
            }
        }};
    }
    with_pool!(db, |_, pool| {
        let mut holder = pool.begin().await.unwrap();
        sqlx::raw_sql("UPDATE locked SET n = 1").execute(&mut *holder).await.unwrap();
        match db.kind {
            Kind::Postgres => check!(PgOutbox, AsyncPgConnection),
            _ => check!(MySqlOutbox, AsyncMysqlConnection),
        }
    });
}
on!([postgres, mysql, mariadb]: diesels_errors_are_told_apart_inside_anyhow);

async fn a_constraint_with_a_misleading_name_is_an_ordinary_failure(db: Db) {
    let db = db.migrated().await;
    db.sql("CREATE TABLE savepoints (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)").await;
    let save = async |tx: &mut txoutbox::postgres::PgTx, _: txoutbox::Event| {
        sqlx::query("INSERT INTO savepoints VALUES (1), (1)").execute(&mut **tx).await.map(drop)
    };
    let consumer = PgOutbox::default().consumer(db.pg().clone(), "c").on(save);
    let dead = txoutbox_testkit::consume(consumer, [txoutbox::Message::new("t", "")]).await;
    assert!(dead[0].1.to_string().contains("already exists"), "{dead:?}");
}
on!([postgres]: a_constraint_with_a_misleading_name_is_an_ordinary_failure);
