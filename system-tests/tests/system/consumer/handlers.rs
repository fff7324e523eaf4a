//! Consumers with handlers, on each database.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use sqlx::AssertSqlSafe;
use tokio::time::sleep;
use txoutbox::admin::{Filter, Repair};
use txoutbox::consumer::Received;
use txoutbox::inbox::{Isolation, Transactions, Work};
use txoutbox::memory::MemoryBroker;
use txoutbox::{Admin, ErrorKind, Event, Inbox, Message, Relay};
use txoutbox_sql::OwnedTransaction;
use txoutbox_testkit::consume;

use crate::support::{Db, SECOND, eventually};

/// Runs the payload as SQL.
pub(super) async fn run_it<DB: sqlx::Database>(
    tx: &mut OwnedTransaction<DB>,
    event: Event,
) -> anyhow::Result<()>
where
    for<'c> &'c mut DB::Connection: sqlx::Executor<'c, Database = DB>,
{
    sqlx::Executor::execute(&mut **tx, AssertSqlSafe(crate::support::text(&event))).await?;
    Ok(())
}

pub(super) fn sql(id: &str, key: &str, sql: impl Into<String>) -> Event {
    Event::new(id, "t").with_key(key).with_payload(sql.into())
}

pub(super) fn job(id: &str, key: &str) -> Event {
    sql(id, key, format!("INSERT INTO jobs VALUES ('{id}')"))
}

pub(super) async fn with_jobs(db: Db) -> Db {
    db.sql("CREATE TABLE jobs (name varchar(20) NOT NULL CHECK (name <> 'refused'))").await;
    db.migrated().await
}

pub(super) async fn drain(db: &Db, events: impl IntoIterator<Item = Event>) {
    let source = MemoryBroker::from_iter(events).source();
    let drained = with_pool!(db, |outbox, pool| {
        outbox
            .consumer(pool.clone(), "c")
            .from(source)
            .on(run_it)
            .batch(10)
            .max_attempts(1)
            .run_until_empty(sleep(120 * SECOND))
            .await
    });
    assert!(drained.unwrap());
}

pub(super) fn admin(db: &Db) -> Box<dyn Admin> {
    with_pool!(db, |outbox, pool| Box::new(outbox.received(pool.clone(), "c").admin()))
}

async fn a_poison_event_holds_its_key_and_copies_stop_at_markers(db: Db) {
    let db = with_jobs(db).await;
    with_pool!(db, |outbox, pool| outbox
        .inbox(pool.clone())
        .once("c", "moved", async |_| anyhow::Ok(()))
        .await
        .unwrap());
    let events = [
        job("a1", "a"),
        job("refused", "a"),
        job("a3", "a"),
        job("b1", "b"),
        job("b1", "b"),
        job("moved", "b"),
    ];
    drain(&db, events.clone()).await;
    let backlog = admin(&db).status().await.unwrap().backlog;
    assert_eq!((db.count("jobs").await, backlog.dead, backlog.held), (2, 1, 1));

    assert_eq!(admin(&db).repair(Repair::Discard, &Filter::default(), &|_| ()).await.unwrap(), 1);
    assert_eq!(
        db.received("c").applied(&["refused", "a3"]).await.unwrap(),
        ["refused"],
        "it marks just what it deletes"
    );
    drain(&db, events).await;
    assert_eq!((db.count("jobs").await, db.count("outbox_received").await), (3, 0));
}

async fn cleanup_spares_the_marker_of_a_received_row_and_gates_expire(db: Db) {
    let db = db.migrated().await;
    let ids: Vec<_> = (0..1500).map(|id| id.to_string()).collect();
    db.receive("c", ids[..1200].iter().map(|id| Event::new(id, "t"))).await;
    for (consumer, ids) in [("c", &ids[..1200]), ("c", &ids[1200..]), ("other", &ids[..1])] {
        db.received(consumer).mark(&Vec::from_iter(ids.iter().map(String::as_str))).await.unwrap();
    }
    eventually("its own are forgotten", async || {
        admin(&db).cleanup_inbox(SECOND / 1000, &|_| ()).await.unwrap();
        db.count("outbox_inbox").await == 1201
    })
    .await;
    assert_eq!(
        (db.admin().cleanup_inbox(SECOND / 1000, &|_| ()).await.unwrap(), db.count("outbox_inbox").await),
        (1, 1200)
    );

    let raise = async |key, version: i64| {
        let id = format!("{key}{version}");
        with_pool!(db, |outbox, pool| outbox
            .inbox(pool.clone())
            .once_if_newer("c", &id, key, version, async |_| anyhow::Ok(()))
            .await)
        .unwrap()
    };
    assert!(raise("idle", 5).await.is_applied() && raise("busy", 5).await.is_applied());
    db.sql("UPDATE outbox_inbox_versions SET raised_at = '2001-01-01 00:00:00'").await;
    assert!(raise("busy", 6).await.is_applied());
    assert_eq!(db.run("cleanup --version-retention 30d --json").await.json()["version_gates"], 1);
    assert!(raise("idle", 1).await.is_applied() && !raise("busy", 1).await.is_applied());
}

async fn an_outbox_reaches_consumers_with_no_broker_and_a_handler_can_enqueue(db: Db) {
    let db = with_jobs(db).await;
    db.enqueue(
        ["a", "b"].map(|name| Message::new("t", format!("INSERT INTO jobs VALUES ('{name}')")).key("k")),
    )
    .await;
    with_pool!(db, |outbox, pool| {
        let relay = Relay::new(outbox.store(pool.clone()), outbox.intake(pool.clone(), ["c", "later"]));
        assert!(relay.run_until_empty(pending()).await.unwrap());
        consume(
            outbox.consumer(pool.clone(), "c").on(run_it),
            [Message::new("t", "INSERT INTO outbox (topic) VALUES ('next')")],
        )
        .await;
        assert_eq!(outbox.consumers(pool).await.unwrap(), ["c", "later"]);
    });
    assert_eq!(
        [db.count("jobs").await, db.count("outbox_received").await, db.drain().await.len() as i64],
        [2, 2, 1]
    );
}

on_every_database!(
    a_poison_event_holds_its_key_and_copies_stop_at_markers,
    cleanup_spares_the_marker_of_a_received_row_and_gates_expire,
    an_outbox_reaches_consumers_with_no_broker_and_a_handler_can_enqueue,
);

async fn the_databases_faults_are_told_from_the_handlers(db: Db) {
    let db = with_jobs(db).await;
    db.sql("CREATE TABLE locked (n int PRIMARY KEY); INSERT INTO locked VALUES (1)").await;
    with_pool!(db, |outbox, pool| {
        let inbox = outbox.inbox(pool.clone());
        let mut holder = pool.begin().await.unwrap();
        sqlx::raw_sql("UPDATE locked SET n = 1").execute(&mut *holder).await.unwrap();
        for (statement, kind) in [
            (
                db.pick(["SELECT pg_terminate_backend(pg_backend_pid())", "KILL CONNECTION_ID()", ""]),
                ErrorKind::Unavailable,
            ),
            ("SELECT * FROM locked FOR UPDATE NOWAIT", ErrorKind::Conflict),
            ("INSERT INTO jobs VALUES ('refused')", ErrorKind::Handler),
            ("INSERT INTO jobs VALUES (DEFAULT)", ErrorKind::Handler),
        ] {
            let error =
                inbox.once("c", "e", async |tx| run_it(tx, sql("", "", statement)).await).await.unwrap_err();
            assert_eq!(error.kind(), kind, "{error:?}");
        }
    });
}

async fn conflicts_and_lost_connections_count_no_attempt(db: Db) {
    let db = with_jobs(db).await;
    let tries = Arc::new(AtomicUsize::new(0));
    db.sql("CREATE TABLE total (n int); INSERT INTO total VALUES (0)").await;
    let add = "SELECT n FROM total; UPDATE total SET n = n + 1";
    let kill = db.pick(["SELECT pg_terminate_backend(pg_backend_pid())", "KILL CONNECTION_ID()", ""]);
    let source =
        MemoryBroker::from_iter((0..60).map(|id| sql(&id.to_string(), &id.to_string(), add))).source();
    with_pool!(db, |outbox, pool| {
        let tries = Arc::clone(&tries);
        let consumer =
            outbox.consumer(pool.clone(), "c").from(source).concurrency(4).isolation(Isolation::Serializable);
        let consumer = consumer.on(async move |tx: &mut OwnedTransaction<_>, event: Event| {
            let dies = tries.fetch_add(1, SeqCst) % 20 == 5;
            run_it(tx, if dies { event.with_payload(kill) } else { event }).await
        });
        assert!(
            consumer
                .max_attempts(1)
                .backoff(SECOND / 100, SECOND)
                .run_until_empty(sleep(120 * SECOND))
                .await
                .unwrap()
        );
    });
    assert_eq!((db.int("SELECT n FROM total").await, db.count("outbox_received").await), (60, 0));
    assert!(tries.load(SeqCst) > 66, "some did conflict");
}

/// The open transaction stands for a process that has frozen in a handler.
async fn a_locked_marker_holds_only_its_key_and_the_intake_does_not_wait_for_it(db: Db) {
    let db = with_jobs(db).await;
    with_pool!(db, |outbox, pool| {
        let inbox = outbox.inbox(pool.clone());
        let frozen = inbox.begin_work(&Work::new("c", &["a1"], 3600 * SECOND), None).await.unwrap();
        db.receive("c", [job("a1", "a"), job("a2", "a"), job("b1", "b")]).await;
        let consumer = outbox
            .consumer(pool.clone(), "c")
            .on(run_it)
            .concurrency(1)
            .max_attempts(1)
            .publish_timeout(3600 * SECOND);
        let running = tokio::spawn(consumer.backoff(SECOND / 10, SECOND).run_until_empty(pending()));
        eventually("the other key goes on", async || {
            db.count("jobs").await == 1 && db.count("outbox_received WHERE version > 0").await == 1
        })
        .await;
        drop(frozen);
        assert!(running.await.unwrap().unwrap());
    });
    assert_eq!(db.count("jobs").await, 3);
}

/// The lease has a connection even though each handler's statement goes on after its timeout.
async fn handlers_that_hang_in_the_database_leave_the_lease_a_connection(db: Db) {
    let db = db.migrated().await;
    let slow = db.pick(["SELECT pg_sleep(60)", "SELECT SLEEP(60)", ""]);
    db.receive("c", (0..30).map(|id| sql(&id.to_string(), &id.to_string(), slow))).await;
    with_pool!(db, |outbox, pool| {
        let pool = pool.options().clone().max_connections(5).connect_lazy(&db.url).unwrap();
        let consumer =
            outbox.consumer(pool, "c").on(run_it).lease(SECOND).publish_timeout(SECOND / 5).max_attempts(1);
        let handle = consumer.handle();
        let running = tokio::spawn(consumer.run_until(pending()));
        eventually("they time out", async || db.count("outbox_received WHERE version > 0").await >= 2).await;
        for _ in 0..8 {
            let renewed = db.count("outbox_consumer_relays").await == 1;
            db.sql("DELETE FROM outbox_consumer_relays").await;
            eventually("the lease is renewed", async || {
                db.count("outbox_consumer_relays").await == 1 && handle.health().store_available
            })
            .await;
            assert!(renewed);
        }
        running.abort();
    });
    assert_eq!(db.count("outbox_received WHERE attempts > 0").await, 0);
}

on!([postgres, mysql, mariadb]:
    the_databases_faults_are_told_from_the_handlers,
    conflicts_and_lost_connections_count_no_attempt,
    a_locked_marker_holds_only_its_key_and_the_intake_does_not_wait_for_it,
    handlers_that_hang_in_the_database_leave_the_lease_a_connection,
);

async fn the_server_ends_the_transaction_of_a_frozen_handler(db: Db) {
    let db = with_jobs(db).await;
    let inbox = txoutbox::postgres::PgOutbox::default().inbox(db.pg().clone());
    let frozen = inbox.begin_work(&Work::new("c", &["a"], SECOND / 2), None).await.unwrap().unwrap();
    drain(&db, [job("a", "a")]).await;
    assert!(inbox.commit(frozen).await.is_err() && db.count("jobs").await == 1);
}
on!([postgres]: the_server_ends_the_transaction_of_a_frozen_handler);

/// The markers' procedure must not take another outbox's inbox from its caller's search path.
async fn markers_go_to_the_consumers_own_schema_under_its_timeouts(db: Db) {
    let db = with_jobs(db).await;
    db.sql("CREATE SCHEMA other; ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON ROUTINES FROM PUBLIC").await;
    db.run(&format!("migrate --database {}&options=-csearch_path%3Dother", db.url)).await.ok();
    let (role, url) = db.role().await;
    db.sql(&format!("GRANT USAGE ON SCHEMA other TO {role}; GRANT INSERT ON other.outbox_inbox TO {role}"))
        .await;
    let outbox = txoutbox::postgres::PgOutbox::new("other.outbox").unwrap();
    let inbox = outbox.inbox(sqlx::PgPool::connect(&url).await.unwrap());

    let mut work = inbox.begin_work(&Work::new("c", &["a", "b"], 60 * SECOND), None).await.unwrap().unwrap();
    let timeouts =
        "SELECT concat_ws(' ', current_setting('statement_timeout'), current_setting('lock_timeout'))";
    let timeouts: String = sqlx::query_scalar(timeouts).fetch_one(&mut *work).await.unwrap();
    inbox.commit(work).await.unwrap();
    assert_eq!(timeouts, "60250ms 0");
    assert_eq!((db.count("other.outbox_inbox").await, db.count("public.outbox_inbox").await), (2, 0));
}
on!([postgres]: markers_go_to_the_consumers_own_schema_under_its_timeouts);

async fn a_busy_consumer_lets_other_writers_in(db: Db) {
    let db = with_jobs(db).await;
    db.receive("c", (0..10_000).map(|id| job(&id.to_string(), "k"))).await;
    with_pool!(db, |outbox, pool| {
        let slowly = async |tx: &mut OwnedTransaction<_>, event: Event| {
            (sleep(SECOND / 20).await, run_it(tx, event).await).1
        };
        let error =
            outbox.consumer(pool.clone(), "c").on(slowly).publish_timeout(30 * SECOND).check().unwrap_err();
        assert!(error.to_string().contains("half the lease"));
        let _running = tokio::spawn(outbox.consumer(pool.clone(), "c").on(slowly).run_until(pending()));
    });
    for round in 1..5 {
        eventually("it is at work", async || db.count("jobs").await >= 3 * round).await;
        db.sql("INSERT INTO outbox (topic) VALUES ('t')").await;
    }
}
on!([sqlite]: a_busy_consumer_lets_other_writers_in);

/// One worker takes these one after another, on the connection that it keeps.
async fn a_kept_connection_gives_each_handler_a_transaction_of_its_own(db: Db) {
    let db = with_jobs(db).await;
    db.sql(
        "CREATE TABLE seen (place serial, began timestamptz, ran timestamptz, lock_timeout text, own text);
         CREATE TABLE deferred (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)",
    )
    .await;
    let good = "INSERT INTO seen (began, ran, lock_timeout, own)
                VALUES (now(), clock_timestamp(), current_setting('lock_timeout'), current_setting('my.own', true));
                SET LOCAL my.own = 'left'";
    let bad = ["INSERT INTO jobs VALUES ('refused')", "ROLLBACK", "INSERT INTO deferred VALUES (1), (1)"];
    let events = (0..40).map(|n| {
        sql(&n.to_string(), &n.to_string(), *bad.get(n / 10).filter(|_| n % 10 == 5).unwrap_or(&good))
    });
    let pool = sqlx::postgres::PgPoolOptions::new().after_connect(|connection, _| {
        Box::pin(async { sqlx::Executor::execute(connection, "SET lock_timeout = '7s'").await.map(drop) })
    });
    let consumer =
        txoutbox::postgres::PgOutbox::default().consumer(pool.connect(&db.url).await.unwrap(), "c");
    let swallows_errors =
        async |tx: &mut OwnedTransaction<_>, event: Event| run_it(tx, event).await.or(anyhow::Ok(()));
    let consumer = consumer.from(MemoryBroker::from_iter(events).source()).concurrency(1).max_attempts(1);
    assert!(consumer.on(swallows_errors).run_until_empty(sleep(120 * SECOND)).await.unwrap());

    assert_eq!((db.count("outbox_inbox").await, db.count("outbox_received WHERE state = 2").await), (37, 3));
    assert_eq!(db.count("seen WHERE lock_timeout = '7s' AND own IS DISTINCT FROM 'left'").await, 37);
    assert_eq!(db.count("seen a JOIN seen b ON a.place < b.place AND b.began < a.ran").await, 0);
    eventually("no connection is kept", async || {
        db.count("pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction'")
            .await
            == 0
    })
    .await;
}
on!([postgres]: a_kept_connection_gives_each_handler_a_transaction_of_its_own);

async fn a_transaction_that_ends_inside_a_handler_is_left_to_an_operator(db: Db) {
    let db = with_jobs(db).await;
    let commits = db.pick(["COMMIT", "CREATE TABLE made (n int)", "COMMIT"]);
    for (key, ending, advice) in [
        ("a", format!("{commits}; INSERT INTO jobs VALUES ('refused')"), "markers committed"),
        ("b", "ROLLBACK".to_owned(), "with no marker"),
    ] {
        let id = |n| format!("{key}{n}");
        db.receive("c", [job(&id(1), key), sql(&id(2), key, ending), job(&id(3), key)]).await;
        drain(&db, []).await;
        let dead = format!("outbox_received WHERE state = 2 AND last_error LIKE '%ended inside%{advice}%'");
        assert_eq!(db.count(&dead).await, 1, "{key}");
    }
    assert_eq!(db.count("outbox_received").await, 6, "none has vanished");
    assert_eq!(db.int("SELECT count(*) - count(DISTINCT name) FROM jobs").await, 0, "none ran twice");
}
on!([postgres, mysql, mariadb, sqlite]: a_transaction_that_ends_inside_a_handler_is_left_to_an_operator);

async fn a_rollback_that_the_handler_reports_is_an_ordinary_failure(db: Db) {
    let db = with_jobs(db).await;
    drain(
        &db,
        [job("1", "a"), sql("2", "b", "INSERT OR ROLLBACK INTO jobs VALUES ('refused')"), job("3", "c")],
    )
    .await;
    assert_eq!(
        (db.count("jobs").await, db.count("outbox_received WHERE last_error LIKE '%CHECK%'").await),
        (2, 1)
    );
}
on!([sqlite]: a_rollback_that_the_handler_reports_is_an_ordinary_failure);
