//! A key's order while its messages are copied from the log to the table, step by step.

use tempfile::TempDir;
use txoutbox::postgres::{CdcStore, PgOutbox};
use txoutbox::store::{Change, Lease, Read, Readiness, Row, RowId, Shards};
use txoutbox::{ErrorKind, Store};

use crate::database::cdc::database;
use crate::support::{Db, SECOND, eventually, text};

const PARK: Change = Change::Park { due: false };

fn failure() -> Change {
    Change::Retry { after: SECOND / 100, counted: true, error: "failed".to_owned() }
}

fn store(db: &Db) -> CdcStore {
    CdcStore::new(&PgOutbox::default(), db.pg().clone(), &db.url).unwrap()
}

/// Reads until the message with the payload `last` is among the rows.
async fn read_to(store: &CdcStore, last: &str, skip: &[RowId]) -> Vec<Row> {
    let mut read = Read::new(Shards::ALL, 10);
    read.skip = skip.to_vec();
    let mut rows = Vec::new();
    eventually("the message is read", async || {
        match store.fresh(&read).await {
            Ok(found) => rows = found,
            // Another relay has taken the slot, and the next read takes it back.
            Err(error) => assert_eq!(error.kind(), ErrorKind::Unavailable, "{error:#}"),
        }
        rows.iter().any(|row| text(row.event.as_ref().unwrap()) == last)
    })
    .await;
    rows
}

async fn lose_the_lease(store: &CdcStore) {
    store.lease(Some(&Lease::new("relay", Shards::NONE, SECOND))).await.unwrap();
}

/// The payloads of the key `k` that the next relay sends, in the order of their first arrival.
async fn first_arrivals(db: &Db) -> Vec<String> {
    let mut payloads = Vec::new();
    for event in db.relayed("--source cdc").await.iter().filter(|event| event["key"] == "k") {
        let payload = event["payload"].as_str().unwrap().to_owned();
        if !payloads.contains(&payload) {
            payloads.push(payload);
        }
    }
    payloads
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_row_that_was_read_before_the_lease_lapsed_stays_behind_a_log_only_message() {
    let (db, _, _server) = database().await;
    db.run("create-slot").await.ok();
    db.sql("SELECT outbox_emit('t', '0', 'k'); SELECT outbox_enqueue('t', '1', 'k')").await;
    let store = store(&db);
    let rows = read_to(&store, "1", &[]).await;
    lose_the_lease(&store).await;
    db.sql("SELECT outbox_emit('t', 'other')").await;
    read_to(&store, "other", &[rows[0].reference.id, rows[1].reference.id]).await;
    store.settle(&[(rows[0].reference, failure()), (rows[1].reference, PARK)]).await.unwrap();
    drop(store);
    assert_eq!(first_arrivals(&db).await, ["0", "1"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_lapse_between_two_settles_does_not_park_the_later_message_first() {
    let (db, _, _server) = database().await;
    db.run("create-slot").await.ok();
    db.sql("SELECT outbox_emit('t', '0', 'k'); SELECT outbox_emit('t', '1', 'k')").await;
    let store = store(&db);
    let rows = read_to(&store, "1", &[]).await;
    lose_the_lease(&store).await;
    store.settle(&[(rows[0].reference, failure())]).await.unwrap();
    db.sql("SELECT outbox_emit('t', 'other')").await;
    let again = read_to(&store, "other", &[rows[1].reference.id]).await;
    store.settle(&[(rows[1].reference, PARK)]).await.unwrap();
    store.settle(&[(again[0].reference, PARK)]).await.unwrap();
    drop(store);
    assert_eq!(first_arrivals(&db).await, ["0", "1"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_relay_that_starts_takes_no_message_from_one_that_is_parking_it() {
    let (db, _, _server) = database().await;
    db.run("create-slot").await.ok();
    db.sql("SELECT outbox_emit('t', '0', 'k'); SELECT outbox_emit('t', '1', 'k')").await;
    let first = store(&db);
    let rows = read_to(&first, "1", &[]).await;
    db.sql(
        "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE lock_not_available; END';
         CREATE TRIGGER fail BEFORE UPDATE ON outbox EXECUTE FUNCTION fail()",
    )
    .await;
    let changes = [(rows[0].reference, failure())];
    first.settle(&changes).await.unwrap_err();
    db.sql("DROP FUNCTION fail CASCADE").await;

    read_to(&store(&db), "1", &[]).await;
    first.settle(&changes).await.unwrap();
    assert_eq!(db.status().await.backlog.pending, 1, "the message that failed has a row");
    assert_eq!(read_to(&first, "1", &[]).await[0].readiness, Readiness::Held);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_row_that_another_relay_parks_during_a_read_holds_its_key() {
    let (db, _, _server) = database().await;
    db.run("create-slot").await.ok();
    db.fill("t", 0..2, 1).await;
    // The read's first statement waits here, after it has taken its snapshot.
    db.sql(&format!(
        "CREATE FUNCTION public.pg_current_snapshot() RETURNS pg_snapshot LANGUAGE sql SET lock_timeout = 0
         AS 'SELECT pg_advisory_xact_lock(1); SELECT pg_catalog.pg_current_snapshot()';
         ALTER DATABASE {} SET search_path = public, pg_catalog",
        db.name()
    ))
    .await;
    let lock = db.pg().begin_with("BEGIN; SELECT pg_advisory_xact_lock(1)").await.unwrap();
    let reader = store(&Db::connect(db.kind, &db.url, TempDir::new().unwrap()));
    let park = async {
        eventually("the read waits", async || db.count("pg_locks WHERE NOT granted").await == 1).await;
        let polled = db.store();
        let rows = polled.fresh(&Read::new(Shards::ALL, 1)).await.unwrap();
        polled.settle(&[(rows[0].reference, failure())]).await.unwrap();
        lock.commit().await.unwrap();
    };
    let (rows, ()) = tokio::join!(read_to(&reader, "1", &[]), park);
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.readiness)), [Readiness::Held]);
}
