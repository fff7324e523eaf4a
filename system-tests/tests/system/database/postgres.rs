//! What is particular to PostgreSQL.

use txoutbox::store::{Change, Read, Shards};
use txoutbox::{Message, Store};

use crate::support::{Db, Endpoint, Kind, SECOND, eventually, text, texts, unique, variable};

/// The manual's own statements, for a new role.
async fn role_with_grants(db: &Db, role: &str) -> String {
    let name = unique(role);
    let manual = include_str!("../../../../docs/operations.md")
        .split("-- PostgreSQL")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let grants: String = manual
        .lines()
        .filter(|line| line.contains(&format!("TO {role};")))
        .map(|line| line.replace(&format!("TO {role};"), &format!("TO {name};")) + "\n")
        .collect();
    db.sql(&format!("CREATE ROLE {name} LOGIN PASSWORD 'p@ss'; {grants}")).await;
    let mut url = url::Url::parse(&db.url).unwrap();
    url.set_username(&name).and(url.set_password(Some("p@ss"))).unwrap();
    url.into()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn outbox_enqueue_keeps_text_and_json_as_they_are() {
    let db = Db::new(Kind::Postgres).await;
    db.sql(
        r#"SELECT outbox_enqueue('t', '{"a": "\n é"}', message_key => 'k', event_type => 'T', lock_key => true);
           SELECT outbox_enqueue('t', '{"b":  "\\"}'::json, message_key => 'k');
           SELECT outbox_enqueue('t', '{"c": 1}'::jsonb, 'k', headers => '{"Content-Type": "mine"}');
           SELECT outbox_enqueue('t', '\x41'::bytea, 'k'); SELECT outbox_enqueue('t', NULL, 'k')"#,
    )
    .await;
    let events = db.drain().await;
    assert_eq!(texts(&events[..4]), [r#"{"a": "\n é"}"#, r#"{"b":  "\\"}"#, r#"{"c": 1}"#, "A"]);
    let types: Vec<_> = events.iter().map(|event| event.header("content-type")).collect();
    assert_eq!(
        (&types[..3], events[4].payload()),
        (&[None, Some("application/json"), Some("mine")][..], None)
    );
    let refused = db.try_sql("SELECT outbox_enqueue('t', 'x', repeat('k', 256))").await.unwrap_err();
    assert!(refused.to_string().contains("255 bytes"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_documented_grants_are_enough() {
    let db = Db::new(Kind::Postgres).await;
    let writer = sqlx::PgPool::connect(&role_with_grants(&db, "writer").await).await.unwrap();
    let outbox = txoutbox::postgres::PgOutbox::default().with_key_lock();
    let mut transaction = writer.begin().await.unwrap();
    outbox
        .enqueue_all(
            &mut transaction,
            [Message::new("t", "1").key("k").event_id(txoutbox::Uuid::max()), Message::new("t", "2")],
        )
        .await
        .unwrap();
    sqlx::raw_sql("SELECT outbox_enqueue('t', '3')").execute(&mut *transaction).await.unwrap();
    transaction.commit().await.unwrap();

    let relay = format!("--database {}", role_with_grants(&db, "relay").await);
    let sent =
        db.run(&format!("relay {relay} --publish stdout: --until-empty --after-publish archive")).await.ok();
    assert_eq!(sent.lines().count(), 3);
    db.run(&format!("cleanup {relay} --retention 0s")).await.ok();
    let report = db.run(&format!("doctor {relay}")).await.fails(1, "1 of").stdout;
    assert!(report.contains("enough for a relay") && !report.contains("GRANT"), "{report}");

    let role = url::Url::parse(&relay["--database ".len()..]).unwrap().username().to_owned();
    let _hidden = db.pg().begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await.unwrap();
    db.sql(&format!("REVOKE UPDATE ON outbox FROM {role}; REVOKE INSERT ON outbox_archive FROM {role}; DROP INDEX outbox_held; ALTER TABLE outbox SET (autovacuum_enabled = off)")).await;
    let report = db.run(&format!("doctor {relay}")).await.fails(1, "2 of").stdout;
    let fixes = [
        "GRANT UPDATE ON \"outbox\"",
        "GRANT INSERT ON \"outbox_archive\"",
        "GRANT pg_read_all_stats",
        "outbox_held missing",
        "autovacuum is off",
    ];
    assert!(fixes.iter().all(|fix| report.contains(fix)), "{report}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn polling_reads_no_more_under_an_old_snapshot() {
    let db = Db::new(Kind::Postgres).await;
    let mut report = db.pg().begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await.unwrap();
    sqlx::raw_sql("SELECT count(*) FROM outbox").execute(&mut *report).await.unwrap();
    db.fill("t", 0..20_000, 100).await;
    let pool = sqlx::postgres::PgPoolOptions::new().max_connections(1).connect(&db.url).await.unwrap();
    let store = txoutbox::postgres::PgOutbox::default().store(pool.clone());
    txoutbox_testkit::drain(store.clone()).await;
    let statistic = async |name: &str| {
        sqlx::raw_sql("SELECT pg_stat_force_next_flush()").execute(&pool).await.unwrap();
        sqlx::raw_sql("SELECT 1").execute(&pool).await.unwrap();
        db.int(&format!("SELECT {name} FROM pg_stat_user_indexes WHERE indexrelname = 'outbox_unpublished'"))
            .await
    };
    let poll = async || store.fresh(&Read::new(Shards::ALL, 100)).await.unwrap().len();
    eventually("an idle poll does not look at the table", async || {
        let before = statistic("idx_scan").await;
        assert_eq!(poll().await, 0);
        statistic("idx_scan").await == before
    })
    .await;
    db.fill("t", 0..1, 1).await;
    eventually("a poll passes over the settled rows", async || {
        let before = statistic("idx_tup_read").await;
        assert!(before > 20_000 && poll().await == 1);
        statistic("idx_tup_read").await - before < 100
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_floor_waits_for_a_prepared_transaction_and_follows_a_reset() {
    let db = Db::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    let name = unique("prepared");
    let _relay = db.spawn(&format!("relay --publish {}", endpoint.url));
    db.sql(&format!("BEGIN; SELECT outbox_enqueue('t', 'prepared'); PREPARE TRANSACTION '{name}'")).await;
    let later = async |count| {
        db.enqueue([Message::new("t", "later").deliver_after(2 * SECOND)]).await;
        texts(&endpoint.receives(count).await).pop().unwrap()
    };
    later(1).await;
    db.sql(&format!("COMMIT PREPARED '{name}'")).await;
    assert_eq!(later(2).await, "prepared");
    later(4).await;
    db.drained().await;
    db.sql("TRUNCATE outbox RESTART IDENTITY; SELECT outbox_enqueue('t', n::text, 'k') FROM generate_series(1, 9) n").await;
    assert_eq!(text(&endpoint.receives(13).await[4]), "1");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_reused_id_is_neither_skipped_nor_settled() {
    let db = Db::new(Kind::Postgres).await;
    let mut read = Read::new(Shards::ALL, 10);
    db.enqueue([Message::new("t", "lost in a crash")]).await;
    let old = db.store().fresh(&read).await.unwrap()[0].reference;
    db.sql("TRUNCATE outbox RESTART IDENTITY; SELECT outbox_enqueue('t', 'new')").await;
    db.store().settle(&[(old, Change::Published)]).await.unwrap();
    read.skip.push(old.id);
    assert_eq!(db.store().fresh(&read).await.unwrap().len(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn connections_to_a_server_that_became_read_only_are_replaced() {
    let db = Db::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    let command = format!("relay --publish {} --lease 60s", endpoint.url);
    let relay = db.spawn(&command);
    eventually("it has the shards", async || db.status().await.relays.iter().any(|relay| relay.shards == 64))
        .await;

    // Every connection that it opens now stays read-only for as long as it lives.
    let name = url::Url::parse(&db.url).unwrap().path()[1..].to_owned();
    let mut ours = db.pg().acquire().await.unwrap();
    let mut run =
        async |sql: String| sqlx::raw_sql(sqlx::AssertSqlSafe(sql)).execute(&mut *ours).await.unwrap();
    run(format!("ALTER DATABASE {name} SET default_transaction_read_only = on")).await;
    run("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'txoutbox' AND datname = current_database()".into()).await;
    run("SELECT outbox_enqueue('t', n::text) FROM generate_series(1, 5) n".into()).await;
    endpoint.receives(5).await;
    relay.logs("read-only").await;
    run(format!("ALTER DATABASE {name} RESET default_transaction_read_only")).await;
    db.drained().await;
    assert_eq!(endpoint.events().len(), 5);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn notify_wakes_a_relay_that_hardly_polls() {
    let db = Db::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    db.run("notify on").await.ok();
    let _relay = db.spawn(&format!("relay --publish {} --notify --poll-interval 1h", endpoint.url));
    let mut listener = sqlx::postgres::PgListener::connect_with(db.pg()).await.unwrap();
    listener.listen("txoutbox_outbox").await.unwrap();
    eventually("it listens", async || db.count("pg_stat_activity WHERE query LIKE 'LISTEN%' AND application_name = 'txoutbox' AND datname = current_database()").await == 1).await;
    db.fill("t", 0..1, 1).await;
    listener.recv().await.unwrap();
    endpoint.receives(1).await;
    db.run("notify OFF").await.ok();
    assert_eq!(db.count("pg_trigger WHERE tgrelid = 'outbox'::regclass").await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_archive_is_replayed_erased_and_dropped_by_the_day() {
    let db = Db::new(Kind::Postgres).await;
    let relay = async || {
        db.run("relay --publish stdout: --until-empty --after-publish archive --retention forever")
            .await
            .ok()
            .lines()
            .count()
    };
    db.fill("t", 0..30, 3).await;
    assert_eq!(
        (
            relay().await,
            db.count("outbox").await,
            db.count("pg_inherits WHERE inhparent = 'outbox_archive'::regclass").await
        ),
        (30, 0, 4)
    );
    assert_eq!(db.run("replay --key k0").await.ok(), "10 replayed\n");
    assert_eq!(db.run("discard --key k1 --state all").await.ok(), "10 discarded\n");
    assert_eq!((relay().await, db.run("list --json").await.json().as_array().unwrap().len()), (10, 20));

    db.sql(
        "CREATE TABLE outbox_archive_20200101 PARTITION OF outbox_archive FOR VALUES FROM ('2020-01-01Z') TO ('2020-01-02Z');
         UPDATE outbox_archive SET published_at = '2020-01-01 12:00Z' WHERE message_key = 'k2'",
    )
    .await;
    assert_eq!(db.run("cleanup --json").await.json()["rows"], 10);
    assert_eq!(
        (
            db.count("outbox_archive").await,
            db.count("pg_class WHERE relname = 'outbox_archive_20200101'").await
        ),
        (10, 0)
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn an_archived_row_is_not_taken_for_a_live_one_with_its_id() {
    let db = Db::new(Kind::Postgres).await;
    db.fill("old", 0..3, 1).await;
    db.run("relay --publish stdout: --until-empty --after-publish archive").await.ok();
    db.sql(
        "TRUNCATE outbox RESTART IDENTITY;
         INSERT INTO outbox (topic, event_id) SELECT 'new', event_id FROM outbox_archive WHERE id = 2",
    )
    .await;
    // The first has the live row's id, and the second its event id.
    assert_eq!(db.run("replay --topic old").await.ok(), "1 replayed\n");
    assert_eq!(db.count("outbox_archive").await, 2);
    assert_eq!(db.run("discard --topic old --state all").await.ok(), "3 discarded\n");
    assert_eq!((db.count("outbox_archive").await, db.count("outbox WHERE topic = 'new'").await), (0, 1));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn tls_is_verified_and_a_wrong_password_is_not_shown() {
    let db = Db::new(Kind::Postgres).await;
    let verified = db.url.replace("sslmode=disable", "sslmode=verify-full");
    db.run(&format!("status --database {verified}")).await.fails(1, "certificate");
    db.run(&format!("status --database {verified}&sslrootcert={}/ca.crt", variable("TEST_TLS_DIR")))
        .await
        .ok();
    let mut url = url::Url::parse(&db.url).unwrap();
    url.set_password(Some("hunter2")).unwrap();
    let output = db
        .run(&format!("relay --publish stdout: --database {url}"))
        .await
        .fails(1, "password authentication failed");
    assert!(!output.stderr.contains("hunter2"));
}
