//! Replacing a dead event's payload, at either end.

use txoutbox::Message;

use super::handlers::{drain, job, sql, with_jobs};
use crate::support::{Db, Endpoint, texts};

async fn an_amended_message_keeps_its_place_in_the_outbox(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    endpoint.refuse("wrong", 422);
    let ids = db
        .enqueue(["wrong", "next"].map(|payload| Message::new("t", payload).key("k").event_type(payload)))
        .await;
    let relay = format!("relay --until-empty --publish {}", endpoint.url);
    db.run(&relay).await;
    endpoint.take();
    assert_eq!(db.run("list --type next --json").await.json()[0]["event_id"], ids[1].to_string());

    let amend = async |id, contents: &str| {
        db.run(&format!("amend {id} --payload-file {}", db.file("payload", contents))).await
    };
    amend(ids[1], "{}").await.fails(1, "no such event is dead");
    amend(ids[0], "").await.fails(2, "the file is empty");
    amend(ids[0], &"x".repeat((10 << 20) + 1)).await.fails(2, "over the limit");
    amend(ids[0], "\u{feff}{\"card\": \"it's a \\\\ secret\"}").await.ok();
    db.run(&relay).await.ok();
    let sent = endpoint.take();
    assert_eq!(texts(&sent), ["{\"card\": \"it's a \\\\ secret\"}", "next"]);
    assert_eq!(sent[0].id(), ids[0].to_string());
    let trail = db.run("audit").await.ok();
    assert!(
        trail.contains("amend") && trail.contains(&ids[0].to_string()) && !trail.contains("secret"),
        "{trail}"
    );
}

async fn an_amended_event_keeps_its_place_in_a_consumer(db: Db) {
    let db = with_jobs(db).await;
    let events =
        [job("refused", "k"), sql("2", "k", "UPDATE jobs SET name = 'in order' WHERE name = 'mended'")];
    drain(&db, events.clone()).await;
    let file = db.file("payload", "INSERT INTO jobs VALUES ('mended')");
    db.run(&format!("amend --consumer c refused --payload-file {file}")).await.ok();
    drain(&db, events).await;
    assert_eq!([db.count("jobs WHERE name = 'in order'").await, db.count("outbox_received").await], [1, 0]);
}

on_every_database!(
    an_amended_message_keeps_its_place_in_the_outbox,
    an_amended_event_keeps_its_place_in_a_consumer
);
