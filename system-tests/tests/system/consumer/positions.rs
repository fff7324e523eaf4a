//! A consumer's positions and gaps in each database, and the operator's commands for them.

use std::future::pending;
use std::ops::Range;

use serde_json::Value;
use txoutbox::memory::MemoryBroker;
use txoutbox::redis::redis;
use txoutbox::{Event, Publisher, Uuid};

use super::handlers::{job, run_it, with_jobs};
use crate::support::{Db, Endpoint, Kind, SECOND, eventually, unique, variable};

async fn send(broker: &MemoryBroker, numbers: Range<u32>) {
    for number in numbers {
        let event: Event = job(&number.to_string(), "k");
        broker.publish(&event.with_id(Uuid::from_u128(number.into()).to_string())).await.unwrap();
    }
}

async fn drain(db: &Db, broker: &MemoryBroker) -> txoutbox::Result<bool> {
    with_pool!(db, |outbox, pool| {
        outbox.consumer(pool.clone(), "c").from(broker.source()).on(run_it).run_until_empty(pending()).await
    })
}

/// It runs until the test ends.
fn start(db: &Db, broker: &MemoryBroker) {
    with_pool!(db, |outbox, pool| {
        let consumer = outbox.consumer(pool.clone(), "c").from(broker.source()).on(run_it).lease(4 * SECOND);
        drop(tokio::spawn(consumer.run_until(pending())));
    });
}

async fn until_jobs(db: &Db, count: i64) {
    let is_done = async || db.count("jobs").await >= count && db.count("outbox_received").await == 0;
    eventually(&format!("{count} jobs are done"), is_done).await;
    assert_eq!(db.count("jobs").await, count);
}

async fn a_gap_shows_until_an_operator_closes_it(db: Db) {
    let db = with_jobs(db).await;
    let broker = MemoryBroker::new();
    for round in 0..3 {
        send(&broker, round * 10..round * 10 + 10).await;
        broker.trim(7);
        drain(&db, &broker).await.unwrap();
    }
    assert_eq!(db.count("jobs").await, 21);
    let status = db.run("status --consumer c --json").await.json();
    assert_eq!(status["gaps"], 2, "what was dropped before the consumer began is no gap");
    assert_eq!(status["streams"][0]["position"], "30");
    assert_eq!(db.run("status --json").await.json()["gaps"], 2);
    let id = status["open_gaps"][0]["id"].as_str().unwrap();
    let command = format!("close-gap --consumer c {id}");
    let text = db.run("status").await.ok();
    assert!(text.contains("unread messages, about 3,") && text.contains(&command), "{text}");
    assert!(db.run("doctor --consumer c").await.stdout.contains(&command));

    db.run("close-gap --consumer c").await.fails(2, "GAP_ID");
    db.run("close-gap --all").await.fails(2, "--consumer");
    assert_eq!(db.run(&format!("{command} --reason resent")).await.ok(), "1 closed\n");
    db.run(&command).await.fails(1, "no such gap");
    assert_eq!(db.run("close-gap --consumer c --all").await.ok(), "1 closed\n");
    drain(&db, &broker).await.unwrap();
    assert_eq!(db.run("status --consumer c --json").await.json()["gaps"], 0);
    let trail = db.run("audit --consumer c --json").await.json();
    assert_eq!((&trail[1]["action"], &trail[1]["reason"]), (&"close-gap".into(), &"resent".into()));
    assert!(trail[1]["target"].as_str().unwrap().contains("the position was 10"), "{trail}");
}

async fn a_running_consumer_is_rewound_and_applies_only_what_has_no_marker(db: Db) {
    let db = with_jobs(db).await;
    let broker = MemoryBroker::new();
    send(&broker, 0..10).await;
    start(&db, &broker);
    until_jobs(&db, 10).await;
    let [second, seventh] = [2, 7].map(Uuid::from_u128);
    db.sql(&format!("DELETE FROM outbox_inbox WHERE event_id IN ('{second}', '{seventh}')")).await;

    db.run("rewind --consumer c --to 11").await.fails(2, "would pass over messages");
    db.run("rewind --consumer c --to 5-0").await.fails(2, "is no position");
    db.run("rewind --consumer c --to start --stream other").await.fails(2, "no such stream");
    db.run("rewind --consumer c --to yesterday").await.fails(2, "a position");
    db.run("rewind --consumer c --to 2999-01-01T00:00:00Z").await.fails(2, "in the future");
    db.run("rewind --to start").await.fails(2, "--consumer");
    assert!(db.run("rewind --consumer c --to 5").await.ok().ends_with(" is rewound to position 5\n"));
    until_jobs(&db, 11).await;
    db.run("rewind --consumer c --to 1h --stream memory --user ops").await.ok();
    until_jobs(&db, 12).await;
    assert_eq!(db.count("jobs WHERE name IN ('2', '7')").await, 4);
    let trail = db.run("audit --consumer c").await.ok();
    assert!(trail.contains("ops") && trail.contains("all streams, to position 5"), "{trail}");
}

async fn a_database_that_is_restored_under_a_consumer_gets_what_it_lost_in_order(db: Db) {
    let db = with_jobs(db).await;
    let broker = MemoryBroker::new();
    send(&broker, 0..5).await;
    start(&db, &broker);
    until_jobs(&db, 5).await;
    db.sql("CREATE TABLE backup AS SELECT * FROM outbox_streams").await;
    send(&broker, 5..10).await;
    until_jobs(&db, 10).await;

    db.sql(&format!(
        "DELETE FROM jobs WHERE name >= '5'; DELETE FROM outbox_inbox WHERE event_id >= '{}';
         UPDATE outbox_streams SET position = (SELECT max(position) FROM backup) WHERE position IS NOT NULL",
        Uuid::from_u128(5)
    ))
    .await;
    send(&broker, 10..15).await;
    until_jobs(&db, 15).await;
    let overtaken =
        "outbox_inbox a JOIN outbox_inbox b ON a.event_id < b.event_id AND a.applied_at > b.applied_at";
    assert_eq!(db.count(overtaken).await, 0);
}

async fn a_replaced_log_is_stopped_once_cleanup_has_taken_a_marker(db: Db) {
    let db = with_jobs(db).await;
    let broker = MemoryBroker::new();
    send(&broker, 0..5).await;
    drain(&db, &broker).await.unwrap();
    db.run("cleanup --inbox-retention 1h").await.ok();
    broker.restore(0);
    send(&broker, 3..10).await;
    drain(&db, &broker).await.unwrap();
    assert_eq!(db.count("jobs").await, 10, "with all of its markers, it reads the new log by itself");

    db.sql("UPDATE outbox_inbox SET applied_at = '2020-01-01 00:00:00'").await;
    db.run("cleanup --inbox-retention 1h").await.ok();
    broker.restore(0);
    send(&broker, 8..20).await;
    let stream = &db.run("status --consumer c --json").await.json()["streams"][0]["stream"];
    let command = &format!("rewind --consumer c --stream {} --to start", stream.as_str().unwrap());
    let error = drain(&db, &broker).await.unwrap_err().to_string();
    assert!(error.contains(command), "{error}");
    assert!(db.run("status").await.ok().contains(command));
    assert_eq!(db.count("jobs").await, 10);

    assert!(db.run("rewind --consumer c --to 2").await.stderr.contains("markers have expired"));
    drain(&db, &broker).await.unwrap();
    assert_eq!(db.count("jobs").await, 20);
    assert!(!db.run("status").await.ok().contains("problem"));
}

on_every_database!(
    a_gap_shows_until_an_operator_closes_it,
    a_running_consumer_is_rewound_and_applies_only_what_has_no_marker,
    a_database_that_is_restored_under_a_consumer_gets_what_it_lost_in_order,
    a_replaced_log_is_stopped_once_cleanup_has_taken_a_marker,
);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn two_sources_of_one_log_are_refused() {
    let db = with_jobs(Db::empty(Kind::Sqlite).await).await;
    let broker = MemoryBroker::new();
    let [one, other] = [(); 2].map(|()| broker.source());
    let error = with_pool!(db, |outbox, pool| {
        outbox.consumer(pool.clone(), "c").from(one).from(other).on(run_it).run_until(pending()).await
    });
    assert!(error.unwrap_err().to_string().contains("two sources read"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn doctor_sees_a_loss_coming_and_the_dashboard_and_the_metrics_show_the_gap() {
    let db = Db::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    let url = variable("TEST_REDIS_URL");
    let stream = unique("stream");
    let source = format!("--consumer c --from {url} --topic {stream}");
    let consume = format!("consume {source} --publish {}", endpoint.url);
    let send = async |numbers| {
        db.fill(&stream, numbers, 1).await;
        // A link would add a second gap, for the last of the lost events.
        db.run(&format!("relay --publish {url} --links false --until-empty")).await.ok();
    };
    let finding = async || {
        let findings: Vec<Value> =
            serde_json::from_str(&db.run(&format!("doctor {source} --json")).await.stdout).unwrap();
        findings.into_iter().find(|finding| finding["check"] == "source").unwrap()
    };
    send(0..5).await;
    db.run(&format!("{consume} --until-empty")).await.ok();
    send(5..10).await;
    assert_eq!(finding().await["severity"], "ok");

    let mut redis = redis::Client::open(&*url).unwrap().get_connection().unwrap();
    redis::cmd("XTRIM").arg(&stream).arg("MAXLEN").arg(2).exec(&mut redis).unwrap();
    let found = finding().await;
    assert!(
        found["severity"] == "problem" && found["message"].as_str().unwrap().contains("dropped"),
        "{found}"
    );
    assert_eq!((endpoint.events().len(), db.count("outbox_gaps").await), (5, 0), "doctor changes nothing");

    let consumer = db.spawn(&format!("{consume} --listen 127.0.0.1:0"));
    eventually("the metric counts the gap", async || consumer.metric("outbox_gaps").await == 1.0).await;
    eventually("the dashboard names it", async || consumer.get("/").await.1.contains("outbox close-gap"))
        .await;
    assert_eq!(endpoint.receives(7).await.len(), 7);
}
