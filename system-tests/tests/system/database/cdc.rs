//! Change data capture, and taking over from Debezium.

mod discards;

use txoutbox::postgres::{CdcStore, PgOutbox};
use txoutbox::store::{Change, Lease, Read, Shards};
use txoutbox::{Message, Store, Uuid};

use crate::support::brokers::{KafkaTopic, Topic};
use crate::support::{
    Db, Endpoint, Kind, PrivateServer, Process, SECOND, assert_complete_and_ordered, eventually, text, texts,
    unique, variable,
};

/// Slots belong to the server, so these tests leave the shared one alone.
pub(crate) async fn database() -> (Db, Endpoint, PrivateServer) {
    let server = PrivateServer::new("postgres");
    (
        Db::on_server(Kind::Postgres, &server.variable("TEST_POSTGRES_URL")).await.migrated().await,
        Endpoint::start().await,
        server,
    )
}

pub(crate) async fn reading(db: &Db, options: &str) -> Process {
    let relay = db.spawn(&format!("relay --source cdc {options}"));
    eventually("the slot is being read", async || {
        db.count("pg_stat_replication WHERE state = 'streaming' AND application_name = 'txoutbox'").await == 1
    })
    .await;
    relay
}

/// A relay that ends with an error does not wait for the server to let go of the slot.
async fn remove_slot(db: &Db) {
    eventually("nothing reads the slot", async || db.count("pg_replication_slots WHERE active").await == 0)
        .await;
    db.run("remove-slot").await.ok();
}

/// Rows like those of [`Db::fill`], which exist only in the log.
pub(crate) async fn insert_and_delete(db: &Db, range: std::ops::Range<i64>, keys: i64) {
    db.sql(&format!(
        "INSERT INTO outbox (topic, message_key, payload) SELECT 't', 'k' || n % {keys}, n::text::bytea FROM generate_series({}, {}) n;
         DELETE FROM outbox WHERE xmin = pg_current_xact_id()::xid",
        range.start,
        range.end - 1
    ))
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_cdc_store_conforms_over_tls() {
    let (db, _, _server) = database().await;
    let url = db.url.replace(
        "sslmode=disable",
        &format!("sslmode=verify-full&sslrootcert={}/ca.crt", variable("TEST_TLS_DIR")),
    );
    let store = CdcStore::new(&PgOutbox::default(), db.pg().clone(), &url).unwrap();
    txoutbox_testkit::check_store(store, async |messages| drop(db.enqueue(messages).await)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn switching_to_cdc_and_back_loses_nothing() {
    let (db, endpoint, _server) = database().await;
    let publish = format!("--publish {}", endpoint.url);
    db.fill("t", 0..500, 10).await;
    let relay = reading(&db, &format!("{publish} --listen 127.0.0.1:0")).await;
    insert_and_delete(&db, 500..1000, 10).await;
    db.fill("t", 1000..1500, 10).await;
    endpoint.receives(1500).await;
    eventually("the slot is in the metrics", async || relay.metric("outbox_slot_retained_bytes").await > 0.0)
        .await;
    assert!(relay.get("/metrics").await.1.contains("outbox_slot_lag_bytes{"));
    eventually("it counts as read", async || relay.metric("outbox_slot_unread").await == 0.0).await;
    assert!(relay.get("/").await.1.contains("being read") && db.run("doctor").await.ok().contains("retains"));
    assert_eq!(db.run("status --json").await.json()["slot"]["active"], true);
    db.run("remove-slot").await.fails(1, "stop it first");
    relay.stop().await.ok();

    insert_and_delete(&db, 1500..1510, 10).await;
    db.run("remove-slot").await.fails(1, "10 messages exist only in the log");
    db.run(&format!("relay --source cdc {publish} --until-empty")).await.ok();
    db.fill("t", 1510..2000, 10).await;
    db.run("remove-slot").await.ok();
    db.run(&format!("relay {publish} --until-empty")).await.ok();
    assert_complete_and_ordered(&endpoint.events(), 2000, 10);
    assert_eq!(
        (endpoint.events().len(), db.count("pg_replication_slots").await, db.count("pg_publication").await),
        (2000, 0, 0)
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn making_the_slot_sends_nothing_and_polling_beside_it_is_refused() {
    let (db, endpoint, _server) = database().await;
    db.fill("t", 0..5, 1).await;
    for _ in 0..2 {
        db.run("create-slot").await.ok();
    }
    assert_eq!(db.status().await.backlog.pending, 5);
    assert!(db.run("doctor").await.stdout.contains("nothing reads it"));
    assert_eq!(db.run("discard --key other --state all").await.ok(), "0 discarded\n");
    let relay = format!("relay --publish {} --until-empty", endpoint.url);
    insert_and_delete(&db, 5..10, 1).await;
    db.fill("t", 10..11, 1).await;
    db.run(&relay).await.fails(1, "--source cdc");
    db.run(&format!("{relay} --source cdc")).await.ok();
    assert_complete_and_ordered(&endpoint.events(), 11, 1);
    insert_and_delete(&db, 11..12, 1).await;
    db.run("remove-slot --force").await.ok();
    assert_eq!(db.count("pg_replication_slots").await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_restarted_sequence_loses_no_message_and_fails_no_writer() {
    let (db, endpoint, _server) = database().await;
    db.run("create-slot").await.ok();
    // Each read takes a message or two, and the old ones have to wait.
    let relay = format!("relay --source cdc --publish {} --until-empty --window 2", endpoint.url);
    endpoint.refuse("1", 422);
    insert_and_delete(&db, 0..8, 1).await;
    db.sql("TRUNCATE outbox RESTART IDENTITY; SELECT outbox_enqueue('t', 'new') FROM generate_series(1, 3)")
        .await;
    db.run(&relay).await.ok();
    db.sql("SELECT outbox_enqueue('t', 'new') FROM generate_series(1, 9)").await;
    endpoint.answer(|_| 200);
    db.run("retry --all").await.ok();
    db.run(&relay).await.ok();
    let (old, new): (Vec<_>, Vec<_>) = endpoint.events().into_iter().partition(|event| event.key().is_some());
    assert_complete_and_ordered(&old, 8, 1);
    assert_eq!(crate::support::distinct(&new), 12);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_poison_message_from_the_log_holds_only_its_key_across_a_takeover() {
    let (db, endpoint, _server) = database().await;
    endpoint.refuse("10", 422);
    let options = format!("--publish {} --lease 2s", endpoint.url);
    let first = reading(&db, &options).await;
    let _standby = db.spawn(&format!("relay --source cdc {options}"));
    insert_and_delete(&db, 0..100, 10).await;
    db.backlog_becomes("its key is parked", |backlog| (backlog.dead, backlog.held) == (1, 8)).await;
    first.signal("STOP");
    insert_and_delete(&db, 100..200, 10).await;
    db.sql("SELECT outbox_enqueue('t', 'cancelled', deliver_at => now()); DELETE FROM outbox WHERE deliver_at IS NOT NULL").await;
    endpoint.receives(181).await;
    db.backlog_becomes("the rest of its key is parked", |backlog| backlog.held == 18).await;
    first.signal("CONT");
    endpoint.answer(|_| 200);
    db.run("retry --all").await.ok();
    assert_complete_and_ordered(&endpoint.receives(200).await, 200, 10);

    db.sql("INSERT INTO outbox (topic, payload) VALUES ('t', repeat('x', 30000000)::bytea); INSERT INTO outbox (topic, headers) VALUES ('t', '[1]')").await;
    db.enqueue([Message::new("t", "delayed").deliver_after(SECOND)]).await;
    assert_eq!(text(endpoint.receives(201).await.last().unwrap()), "delayed");
    assert_eq!(
        db.count("outbox WHERE last_error LIKE '%over the limit%' OR last_error LIKE '%object of strings%'")
            .await,
        2
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_lost_slot_is_an_error_and_the_recovery_loses_no_stored_row() {
    let (db, endpoint, _server) = database().await;
    let relay = format!("relay --source cdc --publish {} --until-empty", endpoint.url);
    let invalidate = [
        "ALTER SYSTEM SET max_slot_wal_keep_size = 0",
        "SELECT pg_reload_conf()",
        "SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal()",
        "CHECKPOINT",
    ];
    for (round, statements) in
        [&["SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots"][..], &invalidate]
            .into_iter()
            .enumerate()
    {
        db.run(&relay).await.ok();
        db.fill("t", round as i64 * 10..round as i64 * 10 + 10, 2).await;
        eventually("the slot is gone", async || {
            for statement in statements {
                db.sql(statement).await;
            }
            db.status().await.slot.is_some_and(|slot| slot.lost)
        })
        .await;
        db.sql("ALTER SYSTEM RESET max_slot_wal_keep_size").await;
        db.sql("SELECT pg_reload_conf()").await;
        db.run(&relay).await.fails(1, "outbox remove-slot");
        assert!(db.run("doctor").await.stdout.contains("is lost"));
        db.run("remove-slot").await.ok();
    }
    db.run(&relay).await.ok();
    assert_complete_and_ordered(&endpoint.events(), 20, 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_forgotten_slot_shows_until_it_is_removed() {
    let (db, _, _server) = database().await;
    let polling = db.spawn("relay --publish stdout:");
    polling.logs("relay started").await;
    db.run("create-slot").await.ok();
    polling.wait().await.fails(1, "outbox remove-slot");
    // The table is empty, but the log may not be.
    db.run("relay --publish stdout: --until-empty").await.fails(1, "outbox remove-slot");
    // It stands by, for a relay that holds the lease and reads nothing.
    db.sql("DELETE FROM outbox_relays; INSERT INTO outbox_relays VALUES ('', 1, 'infinity')").await;
    let relay = db.spawn("relay --source cdc --publish stdout: --listen 127.0.0.1:0");
    eventually("it shows", async || relay.metric("outbox_slot_unread").await == 1.0).await;
    assert!(relay.get("/").await.1.contains("Nothing reads the replication slot"));
    db.run("remove-slot").await.ok();
    for gauge in ["outbox_slot_unread", "outbox_slot_lag_bytes", "outbox_slot_retained_bytes"] {
        eventually(gauge, async || relay.metric(gauge).await == 0.0).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_dropped_publication_is_an_error_once_the_log_before_it_is_sent() {
    let (db, endpoint, _server) = database().await;
    let options = format!("--publish {}", endpoint.url);
    let drop_publication =
        "DO $$ BEGIN EXECUTE (SELECT 'DROP PUBLICATION ' || pubname FROM pg_publication); END $$";
    let running = reading(&db, &options).await;
    insert_and_delete(&db, 0..10, 2).await;
    db.sql(drop_publication).await;
    db.fill("t", 10..20, 2).await;
    running.wait().await.fails(1, "outbox remove-slot");
    assert!(db.run("doctor").await.stdout.contains("is lost"));
    remove_slot(&db).await;

    let relay = format!("relay --source cdc {options} --until-empty");
    db.run(&relay).await.ok();
    insert_and_delete(&db, 20..30, 2).await;
    db.sql(drop_publication).await;
    db.run("create-slot").await.fails(1, "outbox remove-slot");
    db.run(&relay).await.fails(1, "outbox remove-slot");
    assert_complete_and_ordered(&endpoint.events(), 30, 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_source_table_that_is_made_anew_is_an_error_until_it_is_added_again() {
    let (db, endpoint, _server) = database().await;
    let create = "CREATE TABLE old (id serial, topic text, payload text)";
    let source = "--source-table old --skip-existing";
    let relay = format!("relay --source cdc {source} --publish {} --until-empty", endpoint.url);
    db.sql(create).await;
    db.run(&relay).await.ok();
    db.sql(&format!("DROP TABLE old; {create}")).await;
    db.run(&relay).await.fails(1, "the log lacks its messages");
    assert!(db.run(&format!("create-slot {source}")).await.stderr.contains("earlier rows are not sent"));
    db.sql("INSERT INTO old (topic, payload) VALUES ('t', 'captured')").await;
    db.run(&relay).await.ok();
    assert_eq!(texts(&endpoint.events()), ["captured"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_mapping_that_cannot_be_recorded_is_an_error() {
    let (db, _, _server) = database().await;
    db.sql("CREATE TABLE old (id serial, topic text, payload text, body text)").await;
    db.run("create-slot --source-table old").await.ok();
    let (role, url) = db.role().await;
    db.sql(&format!("ALTER ROLE {role} REPLICATION")).await;
    let options = "--source-table old --map payload=body";
    let relay = format!("relay --source cdc {options} --publish stdout: --until-empty --database {url}");
    db.run(&relay).await.fails(1, "publication's owner");
    db.run(&format!("create-slot {options}")).await.ok();
    db.run(&relay).await.ok();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_message_that_is_in_flight_while_the_lease_lapses_still_gets_its_row_settled() {
    let (db, _, _server) = database().await;
    db.run("create-slot").await.ok();
    let store = CdcStore::new(&PgOutbox::default(), db.pg().clone(), &db.url).unwrap();
    let next = async |skip| {
        let mut read = Read::new(Shards::ALL, 10);
        let mut rows = Vec::new();
        read.skip = skip;
        eventually("a message is read", async || {
            rows = store.fresh(&read).await.unwrap();
            !rows.is_empty()
        })
        .await;
        rows[0].reference
    };
    db.fill("t", 0..1, 1).await;
    let in_flight = next(Vec::new()).await;
    store.lease(Some(&Lease::new("relay", Shards::NONE, SECOND))).await.unwrap();
    db.fill("t", 1..2, 1).await;
    let later = next(vec![in_flight.id]).await;
    store.settle(&[(in_flight, Change::Published), (later, Change::Published)]).await.unwrap();
    store.settle(&[(next(Vec::new()).await, Change::Published)]).await.unwrap();
    assert_eq!(db.status().await.backlog.pending, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_slot_advances_while_only_other_tables_are_busy() {
    let (db, _, _server) = database().await;
    let _relay = reading(&db, "--publish stdout:").await;
    db.sql("CREATE TABLE busy AS SELECT generate_series(1, 100000)").await;
    let written = db.int("SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint").await;
    eventually("it has caught up", async || {
        db.count(&format!("pg_replication_slots WHERE confirmed_flush_lsn - '0/0' >= {written}")).await == 1
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_broker_that_stalls_past_wal_sender_timeout_loses_nothing() {
    let (db, endpoint, _server) = database().await;
    db.sql("ALTER ROLE postgres SET wal_sender_timeout = '3s'").await;
    endpoint.answer(|_| Endpoint::HANG);
    let relay = reading(&db, &format!("--publish {} --publish-timeout 8s --window 64", endpoint.url)).await;
    let sender = db.int("SELECT pid FROM pg_stat_replication").await;
    insert_and_delete(&db, 0..12_000, 500).await;
    // More than the relay may hold waits in the log behind them.
    db.sql("INSERT INTO outbox (topic, payload, deliver_at) SELECT 't', repeat('x', 1000000)::bytea, now() FROM generate_series(1, 150); DELETE FROM outbox WHERE deliver_at IS NOT NULL").await;
    eventually("a publish has timed out", async || db.count("outbox WHERE last_error IS NOT NULL").await > 0)
        .await;
    endpoint.answer(|_| 200);
    assert_complete_and_ordered(&endpoint.receives(12_000).await, 12_000, 500);
    assert_eq!(db.int("SELECT pid FROM pg_stat_replication").await, sender);
    assert!(relay.memory("VmHWM") < 96, "{} MiB", relay.memory("VmHWM"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_source_tables_row_has_one_id_whether_it_is_copied_or_logged() {
    let (db, endpoint, _server) = database().await;
    db.sql("CREATE TABLE old (id serial PRIMARY KEY, destination text, message_key text, payload text)")
        .await;
    let insert = async |n| {
        db.sql(&format!("INSERT INTO old (destination, message_key, payload) VALUES ('t', 'k', '{n}')")).await
    };
    let own = format!("relay --source cdc --publish {} --until-empty --after-publish delete", endpoint.url);
    let relay = format!("{own} --source-table old --map topic=destination");
    insert(0).await;
    db.run(&own).await.ok();
    db.run(&relay).await.fails(1, "made without \"old\"");
    remove_slot(&db).await;
    db.run(&relay).await.ok();
    insert(1).await;
    db.run(&relay).await.ok();
    assert_eq!(texts(&endpoint.events()), ["0", "1"]);

    db.run("remove-slot").await.ok();
    db.run(&format!("{relay} --skip-existing")).await.ok();
    db.run("remove-slot").await.ok();
    db.run(&relay).await.ok();
    let events = endpoint.events();
    assert_eq!(events[..2], events[2..]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn two_waiting_messages_under_one_id_are_both_kept() {
    let (db, endpoint, _server) = database().await;
    db.sql(
        "CREATE TABLE old (id serial PRIMARY KEY, event_id uuid, topic text, message_key text, payload text)",
    )
    .await;
    endpoint.refuse("0", 422);
    let _relay =
        reading(&db, &format!("--source-table old --publish {} --after-publish archive", endpoint.url)).await;
    for numbers in ["0, 2", "3, 5"] {
        db.sql(&format!("INSERT INTO old SELECT n, md5((n % 2)::text)::uuid, 't', 'k0', n FROM generate_series({numbers}) n")).await;
    }
    db.backlog_becomes("all are parked", |backlog| (backlog.dead, backlog.held) == (1, 5)).await;
    endpoint.answer(|_| 200);
    db.run("retry --all").await.ok();
    assert_complete_and_ordered(&endpoint.receives(6).await, 6, 1);
    eventually("they are archived", async || db.count("outbox_archive").await == 6).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn an_event_in_the_log_before_it_is_visible_is_still_settled() {
    let (db, endpoint, _server) = database().await;
    endpoint.refuse("poison", 422);
    // A commit that waits for a standby is in the log, and not yet visible.
    db.sql("ALTER ROLE postgres SET synchronous_commit = local").await;
    let _relay = reading(&db, &format!("--publish {}", endpoint.url)).await;
    db.sql("ALTER SYSTEM SET synchronous_standby_names = 'absent'").await;
    db.sql("SELECT pg_reload_conf()").await;
    eventually("the setting is in force", async || {
        db.count("pg_settings WHERE name = 'synchronous_standby_names' AND setting = 'absent'").await == 1
    })
    .await;
    let writer = db.sql("SET LOCAL synchronous_commit = on; SELECT outbox_enqueue('t', 'fine'), outbox_enqueue('t', 'poison')");
    let release = async {
        eventually("the commit waits", async || {
            db.count("pg_stat_activity WHERE wait_event = 'SyncRep'").await == 1
        })
        .await;
        let written = db.int("SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint").await;
        let past = format!(
            "pg_stat_replication WHERE sent_lsn - '0/0' >= {written} AND now() > (SELECT min(xact_start) + '1s' FROM pg_stat_activity WHERE wait_event = 'SyncRep')"
        );
        eventually("the relay has had it for a while", async || db.count(&past).await == 1).await;
        assert_eq!(endpoint.events(), []);
        db.sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'").await;
    };
    tokio::join!(writer, release);
    db.backlog_becomes("both are settled", |backlog| (backlog.pending, backlog.dead) == (0, 1)).await;
    assert_eq!(texts(&endpoint.events()), ["fine"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_transaction_of_a_million_rows_passes_in_bounded_memory() {
    let (db, _, _server) = database().await;
    db.sql("CREATE TABLE old (id bigint, topic text, aggregate_id int, event_id text, payload text)").await;
    let publish = "relay --source cdc --source-table old --publish stdout: --listen 127.0.0.1:0";
    let variables = [("DATABASE_URL", &db.url)];
    let relay = Process::spawn(crate::support::outbox(publish).envs(variables));
    eventually("it reads", async || db.count("pg_stat_replication").await == 1).await;
    db.sql("INSERT INTO old SELECT n, 't', n % 1000, NULL, 'payload' FROM generate_series(1, 1000000) n")
        .await;
    for passed in (50_000..=1_000_000).step_by(50_000) {
        eventually("they pass", async || relay.metric("outbox_published_total").await >= f64::from(passed))
            .await;
    }
    assert!(relay.memory("VmHWM") < 96, "{} MiB", relay.memory("VmHWM"));
}

// The expected bytes are those that `dev/bench debezium` compares with real Debezium's.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn debeziums_consumers_see_the_same_by_either_way_in() {
    let (db, _, _server) = database().await;
    let brokers = variable("TEST_KAFKA_BROKERS");
    db.sql("CREATE TABLE outboxevent (id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL, type varchar(255) NOT NULL, payload jsonb)").await;
    let converters = [
        ("string", "42", r#"{"a": 1}"#),
        ("json", r#""42""#, r#""{\"a\": 1}""#),
        (
            "json-with-schemas",
            r#"{"schema":{"type":"string","optional":false},"payload":"42"}"#,
            r#"{"schema":{"type":"string","optional":true,"name":"io.debezium.data.Json","version":1},"payload":"{\"a\": 1}"}"#,
        ),
    ];
    let aggregate = unique("Order");
    let mut topic = KafkaTopic::named(&brokers, &format!("outbox.event.{aggregate}"), &[]).await;
    for (source, set_up) in [
        ("--source cdc --source-table outboxevent", "create-slot --source-table outboxevent"),
        ("", "adopt outboxevent --preset debezium"),
    ] {
        db.run(set_up).await.ok();
        for (converter, key, value) in converters {
            let id = Uuid::now_v7().to_string();
            db.sql(&format!(r#"INSERT INTO outboxevent VALUES ('{id}', '{aggregate}', '42', 'Paid', '{{"a":1}}'); DELETE FROM outboxevent"#)).await;
            db.run(&format!("relay {source} --publish kafka://{brokers} --preset debezium --converter {converter} --until-empty")).await.ok();
            let event = topic.receives(1).await.remove(0);
            assert_eq!((event.key(), &*text(&event), event.header("id")), (Some(key), value, Some(&*id)));
        }
        db.run("remove-slot").await.ok();
    }
}
