//! `outbox reconcile`, and what `show` says of a handled event.

mod accounts;
mod files;
mod limits;
mod receipts;

use std::future::pending;

use serde_json::Value;
use txoutbox::memory::MemoryPublisher;
use txoutbox::{Event, Message, Publisher, Relay};

use crate::support::{Db, Output, eventually};

const CONSUMER: &str = "shipping";

/// Enqueues and publishes `count` events, which reach nobody until the test delivers them.
async fn publish(writer: &Db, topic: &str, count: usize) -> Vec<Event> {
    writer.enqueue((0..count).map(|n| Message::new(topic, n.to_string()).key(format!("k{n}")))).await;
    relay(writer).await
}

/// What the outbox sends now, in the order of the payloads' numbers.
async fn relay(writer: &Db) -> Vec<Event> {
    let broker = MemoryPublisher::new();
    Relay::new(writer.store(), broker.clone()).run_until_empty(pending()).await.unwrap();
    let mut events = broker.events();
    events.sort_by_key(|event| event.json::<i64>().unwrap());
    // SQLite keeps milliseconds, and these must be in the past for whatever the test does next.
    let done = std::time::Instant::now();
    eventually("a millisecond has passed", async || done.elapsed().as_millis() > 1).await;
    events
}

/// Stores the events as a broker's would be, so that the consumer learns their topics.
async fn deliver(inbox: &Db, events: &[Event]) {
    let intake = with_pool!(inbox, |outbox, pool| outbox.intake(pool.clone(), [CONSUMER]));
    intake.publish_run(events).await.unwrap();
}

/// Runs the consumer until it is idle, and returns the ids that took effect.
async fn consume(inbox: &Db) -> Vec<String> {
    let lines =
        inbox.run(&format!("consume --consumer {CONSUMER} --publish stdout: --until-empty")).await.ok();
    let id = |line| serde_json::from_str::<Value>(line).unwrap()["event_id"].as_str().unwrap().to_owned();
    lines.lines().map(id).collect()
}

/// Runs a consumer whose only layer drops every event.
async fn skip_all(inbox: &Db) {
    with_pool!(inbox, |outbox, pool| {
        let consumer = outbox.consumer(pool.clone(), CONSUMER).layer(async |_: Event| Ok(None));
        consumer.forward(MemoryPublisher::new()).run_until_empty(pending()).await.unwrap();
    });
}

fn ids(events: &[Event]) -> Vec<&str> {
    events.iter().map(Event::id).collect()
}

/// The JSON of a run that has found something missing.
#[track_caller]
fn with_losses(output: Output) -> Value {
    serde_json::from_str(&output.fails(1, "missing").stdout).unwrap()
}

fn missing_ids(result: &Value) -> Vec<&str> {
    result["missing_events"]
        .as_array()
        .unwrap()
        .iter()
        .map(|event| event["event_id"].as_str().unwrap())
        .collect()
}
