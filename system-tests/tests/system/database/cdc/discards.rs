//! What is discarded or cancelled is not sent from the log afterwards.

use txoutbox::Store;
use txoutbox::postgres::{CdcStore, PgOutbox};
use txoutbox::store::{Change, Read, Shards};

use super::{database, insert_and_delete, reading};
use crate::support::{eventually, serve, texts};

const ERASE: &str = "discard --key k0 --state all";

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_discard_fails_while_messages_are_unread_and_works_once_they_are_parked() {
    let (db, endpoint, _server) = database().await;
    db.run("create-slot").await.ok();
    db.fill("t", 0..1, 1).await;
    db.run(ERASE).await.fails(1, "unread");
    assert_eq!(db.payloads("--source cdc").await, ["0"]);
    db.sql("SELECT outbox_emit('t', '1', 'k0')").await;
    db.run(ERASE).await.fails(1, "unread");
    assert_eq!(db.payloads("--source cdc").await, ["1"]);
    insert_and_delete(&db, 2..3, 1).await;
    db.run(ERASE).await.fails(1, "unread");

    // This is what the error says to do.
    db.run("pause t").await.ok();
    let relay = reading(&db, &format!("--publish {}", endpoint.url)).await;
    // The row gets a new id as it is parked behind the log-only message, while the discard waits.
    relay.signal("STOP");
    db.sql("SELECT outbox_emit('t', '3', 'k0'), outbox_enqueue('t', '4', 'k0')").await;
    let discard = db.spawn(ERASE);
    discard.logs("waiting for the CDC relay").await;
    relay.signal("CONT");
    assert_eq!(discard.wait().await.ok(), "4 discarded\n");
    db.run("resume t").await.ok();
    db.fill("t", 5..6, 1).await;
    assert_eq!(texts(&endpoint.receives(1).await), ["5"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_dead_row_is_discarded_only_once_the_slot_has_passed_its_message() {
    let (db, _, _server) = database().await;
    db.run("create-slot").await.ok();
    db.fill("t", 0..2, 2).await;
    // The first message is still in flight when the relay dies, so the next relay reads both again.
    let store = CdcStore::new(&PgOutbox::default(), db.pg().clone(), &db.url).unwrap();
    let mut rows = Vec::new();
    eventually("both are read", async || {
        rows = store.fresh(&Read::new(Shards::ALL, 10)).await.unwrap();
        rows.len() == 2
    })
    .await;
    let death = Change::Dead { hold: true, error: "rejected".to_owned() };
    store.settle(&[(rows[1].reference, death)]).await.unwrap();
    db.run("discard --all").await.fails(1, "has not got past");
    drop(store);
    eventually("nothing reads the slot", async || db.count("pg_replication_slots WHERE active").await == 0)
        .await;
    db.run("discard --all").await.fails(1, "unread");

    assert_eq!(db.payloads("--source cdc").await, ["0"]);
    db.fill("t", 2..3, 1).await;
    assert_eq!(db.run("discard --all").await.ok(), "1 discarded\n", "other unread messages do not matter");
    assert_eq!(db.payloads("--source cdc").await, ["2"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_delayed_message_that_is_cancelled_while_unread_is_not_stored_again() {
    let (db, _, _server) = database().await;
    db.run("create-slot").await.ok();
    db.sql("SELECT outbox_emit('t', 'x', 'k', deliver_at => now() + '1 hour'), outbox_enqueue('t', 'y', 'k', deliver_at => now() + '1 hour')").await;
    assert_eq!(db.int("SELECT outbox_cancel('t', 'k')").await, 2);
    assert!(db.payloads("--source cdc").await.is_empty());
    assert_eq!(db.count("outbox").await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_message_in_the_relays_memory_counts_as_deleted_only_once_it_was_parked() {
    let (db, _, _server) = database().await;
    db.run("create-slot").await.ok();
    db.fill("t", 0..3, 3).await;
    let store = CdcStore::new(&PgOutbox::default(), db.pg().clone(), &db.url).unwrap();
    let mut rows = Vec::new();
    eventually("all are read", async || {
        rows = store.fresh(&Read::new(Shards::ALL, 10)).await.unwrap();
        rows.len() == 3
    })
    .await;
    let park = Change::Park { due: false };
    store.settle(&[(rows[0].reference, park.clone()), (rows[1].reference, park)]).await.unwrap();
    db.sql("DELETE FROM outbox WHERE message_key <> 'k0'").await;
    let ids = Vec::from_iter(rows.iter().map(|row| row.reference.id));
    assert_eq!(store.deleted(&ids).await.unwrap(), [ids[1]]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_discard_fails_if_its_messages_are_sent_while_it_waits() {
    let (db, _, _server) = database().await;
    let (open, gate) = tokio::sync::watch::channel(false);
    let answer = async move || drop(gate.clone().wait_for(|&is_open| is_open).await);
    let url = serve(axum::Router::new().fallback(answer)).await;
    let _relay = reading(&db, &format!("--publish {url}")).await;
    db.fill("t", 0..5, 1).await;

    let discard = db.spawn(ERASE);
    discard.logs("waiting for the CDC relay").await;
    open.send_replace(true);
    discard.wait().await.fails(1, "sent 5 of the messages");
}
