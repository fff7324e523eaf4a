//! Events that a process has no handler for.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde::Deserialize;
use serde_json::json;
use txoutbox::consumer::SkippedLimits;
use txoutbox::memory::MemoryBroker;
use txoutbox::{Consumer, Event, Inbox, Kind, Publisher, State};

use crate::support::{Db, SECOND, eventually};

#[derive(Deserialize, Kind)]
#[kind(topic = "t", unordered)]
struct Old;

#[derive(Deserialize, Kind)]
#[kind(topic = "t", unordered)]
struct New;

type Count = Arc<AtomicUsize>;

async fn count<Tx, K>(_: &mut Tx, State(count): State<Count>, _: K) -> anyhow::Result<()> {
    count.fetch_add(1, SeqCst);
    Ok(())
}

fn counting<K: txoutbox::consumer::Input, I: Inbox<Transaction: 'static> + 'static>(
    consumer: Consumer<I>,
) -> Consumer<I> {
    consumer.on(count::<I::Transaction, K>)
}

fn event(id: usize, event_type: &str) -> Event {
    Event::new(id.to_string(), "t")
        .with_key(format!("k{}", id % 20))
        .with_event_type(event_type)
        .with_payload("null")
}

async fn skipped_events_are_kept_counted_and_can_be_retried(db: Db) {
    let db = db.migrated().await;
    let handled = Count::default();
    let types = ["New", "Old", "New", "Noise", "Other"];
    let broker = MemoryBroker::from_iter(types.iter().zip(0..).map(|(name, n)| event(20 * n, name)));
    let drain = async |is_new: bool| {
        with_pool!(db, |outbox, pool| {
            let consumer =
                outbox.consumer(pool.clone(), "c").from(broker.source()).batch(10).ignore(["Noise"]);
            let consumer = counting::<Old, _>(consumer.with_state(handled.clone()));
            if is_new { counting::<New, _>(consumer) } else { consumer }.drain().await.unwrap();
        });
    };
    drain(false).await;
    assert_eq!(handled.load(SeqCst), 1, "a skipped event holds no key");
    let status = db.run("status --consumer c --json").await.json();
    assert_eq!((&status["pending"], &status["skipped"]), (&json!(0), &json!(3)));
    assert_eq!(status["skipped_types"], json!({ "New": 2, "Other": 1 }));
    assert!(db.run("status").await.ok().contains("run `outbox retry --consumer c --type New`"));
    assert_eq!(db.run("show --consumer c 0 --json").await.json()["state"], "skipped");
    assert_eq!(db.received("c").load().await.unwrap().rows, 0);

    // A copy, as from a replay, offers one again.
    broker.publish(&event(0, "New")).await.unwrap();
    drain(true).await;
    assert_eq!(handled.load(SeqCst), 2);
    assert_eq!(db.run("retry --consumer c --type New").await.ok(), "1 retried\n");
    drain(true).await;
    assert_eq!(handled.load(SeqCst), 3);
    assert_eq!(db.run("retry --consumer c --all").await.ok(), "1 retried\n");
    drain(true).await;
    assert_eq!(db.run("discard --consumer c --state skipped").await.ok(), "1 discarded\n");
    assert_eq!(db.count("outbox_received").await, 0);
}

async fn the_oldest_skipped_events_go_at_each_limit(db: Db) {
    let db = db.migrated().await;
    db.receive("c", (0..6).map(|id| event(id, "New"))).await;
    let received = db.received("c");
    received.keep_skipped(&["0", "1", "2", "3", "4"]).await.unwrap();
    let mut limits = SkippedLimits::default();
    assert_eq!(received.trim_skipped(&limits).await.unwrap(), 0);
    limits.rows = 4;
    assert_eq!(received.trim_skipped(&limits).await.unwrap(), 1);
    limits.bytes = 2 * "null".len() as u64;
    assert_eq!(received.trim_skipped(&limits).await.unwrap(), 2);
    assert_eq!(db.count("outbox_received WHERE event_id IN ('3', '4', '5')").await, 3);

    let consuming = async {
        with_pool!(db, |outbox, pool| {
            let consumer = outbox
                .consumer(pool.clone(), "c")
                .with_state(Count::default())
                .skipped_retention(SECOND / 100);
            let emptied = eventually("all have expired", async || db.count("outbox_received").await == 0);
            counting::<Old, _>(consumer).run_until(emptied).await
        })
    };
    consuming.await.unwrap();
}

/// The first process handles `Old`. The second handles `New`, and `Old` too if it is a `superset`.
async fn side_by_side(db: Db, superset: bool) {
    let db = db.migrated().await;
    let handled = Count::default();
    let broker = MemoryBroker::new();
    let admin = super::handlers::admin(&db);
    let stop = tokio::sync::watch::Sender::new(false);
    let process = async |is_new: bool| {
        with_pool!(db, |outbox, pool| {
            let consumer = outbox
                .consumer(pool.clone(), "c")
                .from(broker.source())
                .concurrency(1)
                .with_state(handled.clone());
            let consumer = if is_new { counting::<New, _>(consumer) } else { consumer.ignore_unhandled() };
            let consumer = if superset || !is_new { counting::<Old, _>(consumer) } else { consumer };
            consumer.run_until(async { drop(stop.subscribe().wait_for(|&stop| stop).await) }).await.unwrap();
        })
    };
    let checking = async {
        let shares =
            async || Vec::from_iter(admin.status().await.unwrap().relays.iter().map(|relay| relay.shards));
        eventually("they share the keys", async || shares().await == [32, 32]).await;
        for id in 0..60 {
            broker.publish(&event(id, if (id + id / 20) % 2 == 0 { "Old" } else { "New" })).await.unwrap();
        }
        eventually("every event is handled", async || db.count("outbox_inbox").await == 60).await;
        stop.send_replace(true);
    };
    tokio::join!(Box::pin(process(false)), Box::pin(process(true)), checking);
    assert_eq!((handled.load(SeqCst), db.count("outbox_skips").await), (60, 0));
}

async fn an_old_process_leaves_a_new_type_to_the_new_one(db: Db) {
    side_by_side(db, true).await;
}

async fn processes_that_each_lack_a_type_take_turns(db: Db) {
    side_by_side(db, false).await;
}

on_every_database!(
    skipped_events_are_kept_counted_and_can_be_retried,
    the_oldest_skipped_events_go_at_each_limit
);
on!([postgres, mysql, sqlite]: an_old_process_leaves_a_new_type_to_the_new_one);
on!([postgres]: processes_that_each_lack_a_type_take_turns);
