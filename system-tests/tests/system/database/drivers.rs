//! Every driver on every database: the conformance suites, and the rules of enqueue.

use std::time::{Duration, UNIX_EPOCH};

use txoutbox::Enqueue;
use txoutbox::consumer::Received;
use txoutbox::inbox::{Marker, Outcome, Transactions, Work};
use txoutbox::mysql::{MySql, MySqlOutbox};
use txoutbox::postgres::diesel_async::pooled_connection::{
    AsyncDieselConnectionManager as Manager, bb8, deadpool,
};
use txoutbox::postgres::diesel_async::{AsyncConnection, AsyncMysqlConnection, AsyncPgConnection};
use txoutbox::postgres::sea_orm::TransactionTrait;
use txoutbox::postgres::{AfterPublish, PgOutbox, Postgres, deadpool_postgres, sea_orm, tokio_postgres};
use txoutbox::{BoxError, ErrorKind, Inbox, Message, Uuid};
use txoutbox_sql::Cancellation;
use txoutbox_sql::Dialect;
use txoutbox_sql::Outbox;
use txoutbox_sql::drivers::{Begin, Pool, Transaction};
use txoutbox_testkit::{check_inbox, check_received, check_store, enqueued};

use crate::support::{Db, Kind, SECOND, begin, texts};

/// What a driver with a store must do. `pool` writes too.
async fn check_store_driver<D: Dialect, P: Pool<D> + Begin<D, Transaction: 'static> + Clone>(
    db: &Db,
    outbox: &Outbox<D>,
    pool: P,
) {
    outbox.migrate(&pool).await.unwrap();
    check_writer(db, outbox, pool.clone()).await;
    check_store(outbox.store(pool.clone()), async |messages| commit(outbox, &pool, messages).await).await;
    let findings = outbox.doctor(&pool).await.unwrap();
    assert!(findings.iter().any(|finding| finding.message.starts_with("2 dead")), "{findings:?}");
    check_received(|name| outbox.received(pool.clone(), name), outbox.inbox(pool.clone())).await;
    if !matches!(db.kind, Kind::Sqlite | Kind::PgBouncer) {
        check_leaves_read_only_connections(db, outbox, pool).await;
    }
}

/// Every idle connection stays read-only for good, as those to a former primary do. New ones can write.
async fn check_leaves_read_only_connections<D: Dialect, P: Pool<D> + Begin<D> + Clone>(
    db: &Db,
    outbox: &Outbox<D>,
    pool: P,
) {
    let inbox = outbox.inbox(pool.clone());
    let received = outbox.received(pool.clone(), "stale");
    received.try_writing().await.unwrap();
    let read_only =
        db.pick(["SET default_transaction_read_only = on", "SET SESSION TRANSACTION READ ONLY", ""]);
    for way in ["once", "work", "insert"] {
        let size = pool.size().unwrap();
        let mut open = Vec::new();
        for _ in 0..size {
            open.push(pool.begin_writing().await.unwrap());
        }
        for mut transaction in open {
            transaction.run_unprepared(read_only).await.unwrap();
            P::commit(transaction).await.unwrap();
        }
        let ids = [way];
        let mut failures = 0;
        let attempt = async || match way {
            "once" => inbox.begin(&Marker::new("stale", way)).await.map(drop),
            "work" => inbox.begin_work(&Work::new("stale", &ids, SECOND), None).await.map(drop),
            _ => received.try_writing().await,
        };
        while let Err(error) = attempt().await {
            failures += 1;
            assert!(
                error.kind() == ErrorKind::Unavailable && failures <= 3 * size,
                "{way}, {failures} times: {error:#}"
            );
        }
        assert!(failures > 0, "{way} met no read-only connection");
    }
}

async fn commit<D: Dialect, P: Begin<D>>(outbox: &Outbox<D>, pool: &P, messages: Vec<Message>) {
    let mut transaction = begin(outbox, pool).await;
    outbox.enqueue_all(&mut transaction, messages).await.unwrap();
    P::commit(transaction).await.unwrap();
}

/// What every driver must do.
async fn check_writer<D: Dialect, P: Begin<D>>(db: &Db, outbox: &Outbox<D>, pool: P) {
    let named = |name: &'static str| Message::new("t", name);
    let with_id = |name, id| named(name).event_id(Uuid::from_u128(id));

    let mut transaction = begin(outbox, &pool).await;
    outbox.enqueue(&mut transaction, named("rolled back")).await.unwrap();
    drop(transaction);

    let mut transaction = begin(outbox, &pool).await;
    assert_eq!(outbox.enqueue(&mut transaction, named("first")).await.unwrap().get_version_num(), 7);
    transaction.run_unprepared("SAVEPOINT mine").await.unwrap();
    outbox.enqueue(&mut transaction, named("undone")).await.unwrap();
    transaction.run_unprepared("ROLLBACK TO SAVEPOINT mine").await.unwrap();
    outbox.enqueue(&mut transaction, with_id("second", 1)).await.unwrap();
    let repeats_late = (0..2500).map(|_| named("in a refused batch")).chain([with_id("repeat", 1)]).collect();
    for batch in [vec![with_id("repeat", 1)], vec![with_id("twin", 2), with_id("twin", 2)], repeats_late] {
        assert_eq!(
            outbox.enqueue_all(&mut transaction, batch).await.unwrap_err().kind(),
            ErrorKind::Duplicate
        );
    }
    let oversized =
        outbox.enqueue_all(&mut transaction, [named("its mate"), named("long").key("k".repeat(256))]).await;
    assert_eq!(oversized.unwrap_err().kind(), ErrorKind::InvalidInput);
    let cancelled = outbox
        .enqueue(&mut transaction, named("cancelled").deliver_after(Duration::from_secs(600)))
        .await
        .unwrap();
    assert!(outbox.cancel(&mut transaction, cancelled).await.unwrap());
    assert!(
        !outbox.cancel(&mut transaction, Uuid::from_u128(1)).await.unwrap(),
        "only a delayed message can be cancelled"
    );
    let reminders =
        ["k", "k", "K", "k "].map(|key| named("reminder").key(key).deliver_after(Duration::from_secs(600)));
    let reminders = Enqueue::enqueue_all(outbox, &mut transaction, reminders.into()).await.unwrap();
    assert_eq!(outbox.cancel_key(&mut transaction, "other", "k").await.unwrap(), 0);
    assert_eq!(outbox.cancel_key(&mut transaction, "t", "k").await.unwrap(), 2);
    for (id, answer) in [
        (reminders[1], Cancellation::Unknown),
        (reminders[2], Cancellation::Cancelled),
        (reminders[3], Cancellation::Cancelled),
        (Uuid::from_u128(1), Cancellation::TooLate),
    ] {
        assert_eq!(outbox.cancel_with_outcome(&mut transaction, id).await.unwrap(), answer);
    }
    outbox
        .clone()
        .with_key_lock()
        .enqueue_all(&mut transaction, [named("third").key("a"), named("fourth").key("'")])
        .await
        .unwrap();
    P::commit(transaction).await.unwrap();
    assert_eq!(texts(&enqueued(&db.store()).await), ["first", "second", "third", "fourth"]);
    db.sql("DELETE FROM outbox").await;

    // The same literal row, whichever driver wrote it.
    let full = with_id("\\x00é", 3).key("k").order_key("o").event_type("T").header("h", "é");
    commit(outbox, &pool, vec![full.deliver_at(UNIX_EPOCH + Duration::from_millis(1_900_000_000_250))]).await;
    let [payload, header, time] = db.pick([
        [r"'\x5c783030c3a9'", "headers ->> 'h'", "'2030-03-17 17:46:40.25+00'"],
        ["X'5c783030c3a9'", "JSON_UNQUOTE(JSON_EXTRACT(headers, '$.h'))", "'2030-03-17 17:46:40.25'"],
        ["X'5c783030c3a9'", "headers ->> 'h'", "'2030-03-17 17:46:40.250'"],
    ]);
    let row = format!(
        "outbox WHERE event_id = '00000000-0000-0000-0000-000000000003' AND topic = 't' AND message_key = 'k' AND order_key = 'o' \
         AND event_type = 'T' AND payload = {payload} AND {header} = 'é' AND deliver_at = {time} AND attempts = 0"
    );
    assert_eq!(db.count(&row).await, 1);
    db.sql("DELETE FROM outbox; CREATE TABLE jobs (name varchar(50))").await;

    let inbox = std::sync::Arc::new(outbox.inbox(pool));
    let work = async |transaction: &mut P::Transaction, name: &str| {
        transaction.run_unprepared(&format!("INSERT INTO jobs VALUES ('{name}')")).await.unwrap();
    };
    check_inbox(inbox.clone(), work, async |name| {
        db.count(&format!("jobs WHERE name = '{name}'")).await as usize
    })
    .await;

    // SQLite has one write lock, so there a handler does hold up the others.
    if db.pick([true, true, false]) {
        let slow = inbox.once_if_newer("c", "slow", "one key", 1, async |_| {
            inbox.once_if_newer("c", "meanwhile", "another", 1, async |_| Ok::<_, BoxError>(())).await
        });
        assert!(matches!(slow.await.unwrap(), Outcome::Applied(Outcome::Applied(()))));
    }

    let doomed = inbox.once("c", "doomed", async |transaction| {
        // PostgreSQL fails the transaction; the others end it, as a deadlock does.
        let _swallowed =
            transaction.run_unprepared(db.pick(["SELECT 1 / 0", "ROLLBACK", "ROLLBACK; BEGIN"])).await;
        Ok::<_, BoxError>(())
    });
    assert!(doomed.await.unwrap_err().to_string().contains("inside the handler"));
    assert!(inbox.once("c", "doomed", async |_| Ok::<_, BoxError>(())).await.unwrap().is_applied());
}

async fn assert_refused_outside_a_transaction<D: Dialect>(
    outbox: &Outbox<D>,
    connection: &mut impl Transaction<D>,
) {
    let error = outbox.enqueue(connection, Message::new("t", "")).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains("not in a transaction"),
        "{error:?}"
    );
}

async fn assert_only_the_outer_one_is_kept(db: &Db) {
    assert_eq!(
        [db.count("outbox WHERE topic = 'kept'").await, db.count("outbox WHERE topic = 'undone'").await],
        [1, 0]
    );
}

async fn check_nested_diesel<D: Dialect, C: AsyncConnection + Transaction<D>>(
    db: &Db,
    outbox: &Outbox<D>,
    connection: &mut C,
) {
    let outer = connection.transaction::<_, anyhow::Error, _>(async |connection| {
        let nested = connection.transaction::<(), anyhow::Error, _>(async |connection| {
            outbox.enqueue(connection, Message::new("undone", "")).await.unwrap();
            anyhow::bail!("undo it")
        });
        nested.await.unwrap_err();
        Ok(outbox.enqueue(connection, Message::new("kept", "")).await?)
    });
    outer.await.unwrap();
    assert_only_the_outer_one_is_kept(db).await;
}

async fn sqlx(db: Db) {
    with_pool!(db, |outbox, pool| {
        check_store_driver(&db, outbox, pool.clone()).await;
        assert_refused_outside_a_transaction(outbox, &mut *pool.acquire().await.unwrap()).await;
        let mut transaction = pool.begin().await.unwrap();
        let mut nested = ::sqlx::Connection::begin(&mut *transaction).await.unwrap();
        outbox.enqueue(&mut nested, Message::new("undone", "")).await.unwrap();
        drop(nested);
        outbox.enqueue(&mut transaction, Message::new("kept", "")).await.unwrap();
        transaction.commit().await.unwrap();
    });
    assert_only_the_outer_one_is_kept(&db).await;
}

async fn deleting_store(db: Db) {
    let db = db.migrated().await;
    with_pool!(db, |outbox, pool| {
        let store = outbox.store(pool.clone()).after_publish(AfterPublish::Delete);
        check_store(store, async |messages| drop(db.enqueue(messages).await)).await;
    });
    assert_eq!(db.count("outbox WHERE published_at IS NOT NULL").await, 0);
}

on_every_database!(sqlx, deleting_store);

/// `anyhow` hides the type of the error that it holds.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn each_drivers_own_errors_are_classified_inside_anyhow() {
    use txoutbox::postgres::diesel_async::SimpleAsyncConnection;
    use txoutbox::postgres::sea_orm::ConnectionTrait;
    let db = Db::new(Kind::Postgres).await;
    let outbox = PgOutbox::default();
    let manager = deadpool_postgres::Manager::new(db.url.parse().unwrap(), tokio_postgres::NoTls);
    let plain = outbox.inbox(deadpool_postgres::Pool::builder(manager).build().unwrap());
    let diesel =
        outbox.inbox(deadpool::Pool::builder(Manager::<AsyncPgConnection>::new(&db.url)).build().unwrap());
    let sea = outbox.inbox(sea_orm::DatabaseConnection::from(db.pg().clone()));
    for (sql, kind) in [
        (
            "DO $$ BEGIN RAISE serialization_failure USING MESSAGE = 'could not serialize access'; END $$",
            ErrorKind::Conflict,
        ),
        ("SELECT pg_terminate_backend(pg_backend_pid())", ErrorKind::Unavailable),
        ("SELECT 1 / 0", ErrorKind::Handler),
    ] {
        let errors = [
            plain.once("c", "e", async |tx| anyhow::Ok(tx.batch_execute(sql).await?)).await.unwrap_err(),
            diesel.once("c", "e", async |tx| anyhow::Ok(tx.batch_execute(sql).await?)).await.unwrap_err(),
            sea.once("c", "e", async |tx| anyhow::Ok(tx.execute_unprepared(sql).await?)).await.unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.kind() == kind), "{sql}: {errors:?}");
    }
}

async fn diesel_on_mysql(kind: Kind) {
    let outbox = MySqlOutbox::default();
    let manager = |db: &Db| Manager::<AsyncMysqlConnection>::new(&db.url);
    let db = Db::empty(kind).await;
    let pool = deadpool::Pool::builder(manager(&db)).max_size(8).build().unwrap();
    check_store_driver::<MySql, _>(&db, &outbox, pool.clone()).await;
    assert_refused_outside_a_transaction(&outbox, &mut pool.get().await.unwrap()).await;
    check_nested_diesel(&db, &outbox, &mut *pool.get().await.unwrap()).await;
    let db = Db::empty(kind).await;
    check_store_driver::<MySql, _>(&db, &outbox, bb8::Pool::builder().build_unchecked(manager(&db))).await;
}

async fn sea_orm_on(kind: Kind) {
    let db = Db::new(kind).await;
    with_pool!(db, |outbox, pool| {
        let connection = sea_orm::DatabaseConnection::from(pool.clone());
        check_store_driver(&db, outbox, connection.clone()).await;
        let mut transaction = connection.begin().await.unwrap();
        outbox.enqueue(&mut transaction.begin().await.unwrap(), Message::new("undone", "")).await.unwrap();
        outbox.enqueue(&mut transaction, Message::new("kept", "")).await.unwrap();
        transaction.commit().await.unwrap();
    });
    assert_only_the_outer_one_is_kept(&db).await;
}

async fn tokio_postgres_on(kind: Kind) {
    let db = Db::empty(kind).await;
    let outbox = PgOutbox::default();
    let manager = deadpool_postgres::Manager::new(db.url.parse().unwrap(), tokio_postgres::NoTls);
    let pool = deadpool_postgres::Pool::builder(manager).max_size(8).build().unwrap();
    check_store_driver(&db, &outbox, pool.clone()).await;

    let mut client = pool.get().await.unwrap();
    let mut transaction = tokio_postgres::Client::transaction(&mut client).await.unwrap();
    outbox.enqueue(&mut transaction, Message::new("t", "kept")).await.unwrap();
    outbox
        .enqueue(&mut transaction.savepoint("nested").await.unwrap(), Message::new("t", "undone"))
        .await
        .unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(texts(&db.drain().await), ["kept"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn diesel_async_on_postgres() {
    let outbox = PgOutbox::default();
    let manager = |db: &Db| Manager::<AsyncPgConnection>::new(&db.url);
    let db = Db::empty(Kind::Postgres).await;
    let pool = deadpool::Pool::builder(manager(&db)).max_size(8).build().unwrap();
    check_store_driver::<Postgres, _>(&db, &outbox, pool.clone()).await;
    assert_refused_outside_a_transaction(&outbox, &mut pool.get().await.unwrap()).await;
    check_nested_diesel(&db, &outbox, &mut *pool.get().await.unwrap()).await;
    let db = Db::empty(Kind::Postgres).await;
    check_store_driver::<Postgres, _>(&db, &outbox, bb8::Pool::builder().build_unchecked(manager(&db))).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn diesel_async_on_mysql() {
    diesel_on_mysql(Kind::MySql).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn diesel_async_on_mariadb() {
    diesel_on_mysql(Kind::MariaDb).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sea_orm_on_postgres() {
    sea_orm_on(Kind::Postgres).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sea_orm_on_mysql() {
    sea_orm_on(Kind::MySql).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sea_orm_on_mariadb() {
    sea_orm_on(Kind::MariaDb).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn tokio_postgres_direct() {
    tokio_postgres_on(Kind::Postgres).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn tokio_postgres_through_pgbouncer() {
    tokio_postgres_on(Kind::PgBouncer).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_archiving_store_conforms() {
    let db = Db::new(Kind::Postgres).await;
    let store = PgOutbox::default().store(db.pg().clone()).after_publish(AfterPublish::Archive);
    check_store(store, async |messages| drop(db.enqueue(messages).await)).await;
    assert!(db.count("outbox_archive").await > 2500);
}

#[tokio::test(flavor = "multi_thread")]
async fn sea_orm_on_sqlite() {
    sea_orm_on(Kind::Sqlite).await;
}

/// Services enqueue and consume in spawned tasks, so with every driver these futures must be `Send`.
#[expect(dead_code, reason = "it only has to compile")]
mod futures_are_send {
    use super::*;

    macro_rules! spawns {
        ($($name:ident: $outbox:ty, $pool:ty, $transaction:ty;)*) => {$(
            fn $name(outbox: $outbox, pool: $pool, event: txoutbox::Event) {
                tokio::spawn(async move {
                    let consumer = outbox.consumer(pool.clone(), "c");
                    let writer = outbox.clone();
                    let handler = async move |tx: &mut $transaction, _: txoutbox::Event| {
                        writer.enqueue(tx, Message::new("t", "")).await.map(drop)
                    };
                    consumer.on(handler).run_until(std::future::pending()).await?;
                    let inbox = outbox.inbox(pool);
                    let event = &event;
                    inbox.once("c", event.id(), async |tx| outbox.enqueue(tx, Message::new(event.topic(), "")).await).await?;
                    inbox.once_if_newer("c", event.id(), "k", 1, async |tx| outbox.cancel(tx, Uuid::max()).await).await
                });
            }
        )*};
    }
    spawns! {
        with_sqlx: PgOutbox, ::sqlx::PgPool, txoutbox::postgres::PgTx;
        with_deadpool: MySqlOutbox, deadpool::Pool<AsyncMysqlConnection>, txoutbox::mysql::DieselTransaction<AsyncMysqlConnection>;
        with_bb8: PgOutbox, bb8::Pool<AsyncPgConnection>, txoutbox::postgres::DieselTransaction<AsyncPgConnection>;
        with_sea_orm: PgOutbox, sea_orm::DatabaseConnection, sea_orm::DatabaseTransaction;
        with_tokio_postgres: PgOutbox, deadpool_postgres::Pool, txoutbox::postgres::PooledTransaction;
    }

    fn with_borrowed_transactions(
        outbox: PgOutbox,
        pool: ::sqlx::PgPool,
        mut client: tokio_postgres::Client,
    ) {
        tokio::spawn(async move {
            outbox.migrate(&pool).await?;
            outbox.enqueue(&mut pool.begin().await?, Message::new("t", "")).await?;
            outbox
                .enqueue_all(
                    &mut client.transaction().await?,
                    ["a"].iter().map(|topic| Message::new(*topic, "")),
                )
                .await?;
            outbox.adopt(&pool, &txoutbox::postgres::Adoption::new("old")).await?;
            outbox.doctor(&pool).await?;
            anyhow::Ok(())
        });
    }
}
