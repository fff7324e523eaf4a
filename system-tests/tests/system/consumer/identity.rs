//! Which messages are the same event, on each database.

use futures::future::join_all;
use txoutbox::{Event, Intake, Publisher, Uuid};

use super::handlers::{drain, job, with_jobs};
use crate::support::Db;

fn message(topic: &str, id: &str, name: &str) -> Event {
    job(name, name).with_id(id).with_topic(topic)
}

async fn names(db: &Db) -> Vec<String> {
    let records = db.records("SELECT name FROM jobs ORDER BY name").await;
    records.into_iter().map(|mut record| record.first().unwrap()).collect()
}

async fn a_repeat_has_the_same_contents_too(db: Db) {
    let db = with_jobs(db).await;
    db.sql("INSERT INTO outbox_inbox (consumer, event_id) VALUES ('c', 'old')").await;
    let ours = Uuid::now_v7().to_string();
    let messages = [
        message("orders", "1", "a"),
        message("refunds", "1", "b"),
        message("orders", "1", "c"),
        // A copy on another topic, a copy that a layer has encrypted anew, and one whose marker has no claim.
        message("mirror", "1", "a"),
        message("orders", &ours, "d"),
        message("orders", &ours, "not d"),
        message("orders", "old", "not applied"),
    ];
    for _ in 0..2 {
        drain(&db, messages.clone()).await;
        assert_eq!(names(&db).await, ["a", "b", "d"]);
    }
    let dead = db.run("list --consumer c --json").await.json();
    assert_eq!(dead.as_array().unwrap().len(), 1);
    assert!(dead[0]["last_error"].as_str().unwrap().contains("the same id and other contents"), "{dead}");
    db.run("retry --consumer c --all").await.ok();
    drain(&db, messages.clone()).await;
    assert_eq!(names(&db).await, ["a", "b", "c", "d"]);

    // The first event's marker and claim expire. The others keep the ids that they were given.
    db.sql("UPDATE outbox_inbox SET applied_at = '2020-01-01 00:00:00' WHERE event_id = '1'").await;
    db.sql("UPDATE outbox_claims SET claimed_at = '2020-01-01 00:00:00'").await;
    db.run("cleanup --inbox-retention 1h").await.ok();
    assert_eq!(db.count("outbox_claims").await, 2);
    drain(&db, messages[1..3].to_vec()).await;
    assert_eq!(names(&db).await, ["a", "b", "c", "d"]);
}

async fn receivers_that_race_for_an_id_lose_nothing(db: Db) {
    let db = with_jobs(db).await;
    let store = async |topic: &str| {
        let intake = Intake::new([db.received("c")]);
        for round in 0..5 {
            let ids = (round * 20..round * 20 + 20).map(|id| id.to_string());
            let run = Vec::from_iter(ids.map(|id| message(topic, &id, &format!("{topic}{id}"))));
            intake.publish_run(&run).await.unwrap();
        }
    };
    join_all(["a", "b", "c", "a"].map(store)).await;
    drain(&db, []).await;
    assert_eq!((db.count("jobs").await, db.count("outbox_received").await), (300, 0));
}

on_every_database!(a_repeat_has_the_same_contents_too, receivers_that_race_for_an_id_lose_nothing);
