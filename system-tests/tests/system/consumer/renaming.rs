//! Renaming and removing consumers.

use txoutbox::memory::MemoryBroker;
use txoutbox::{ErrorKind, Publisher};

use super::handlers::{job, run_it, with_jobs};
use crate::support::Db;

async fn drain(db: &Db, broker: &MemoryBroker, name: &str, former: Option<&str>) -> txoutbox::Result<()> {
    with_pool!(db, |outbox, pool| {
        let consumer = outbox.consumer(pool.clone(), name).from(broker.source()).on(run_it).max_attempts(1);
        former.into_iter().fold(consumer, txoutbox::Consumer::formerly).drain().await
    })
}

async fn names(db: &Db) -> Vec<String> {
    with_pool!(db, |outbox, pool| outbox.consumers(pool).await.unwrap())
}

async fn every_name_of_a_consumer_shares_its_markers(db: Db) {
    let db = with_jobs(db).await;
    let broker = MemoryBroker::from_iter([job("1", "a"), job("refused", "b")]);
    drain(&db, &broker, "first", None).await.unwrap();
    db.run("consumer rename first second").await.ok();
    assert_eq!(names(&db).await, ["second"]);
    for (id, name, former) in
        [("2", "second", None), ("3", "third", Some("second")), ("4", "first", None), ("5", "third", None)]
    {
        broker.publish(&job(id, "a")).await.unwrap();
        broker.publish(&job("1", "a")).await.unwrap();
        drain(&db, &broker, name, former).await.unwrap();
    }
    assert_eq!((db.count("jobs").await, names(&db).await), (5, vec!["third".to_owned()]));
    for name in ["first", "third"] {
        assert_eq!(db.run(&format!("status --consumer {name} --json")).await.json()["dead"], 1);
        assert_eq!(db.run(&format!("show --consumer {name} 2 --json")).await.json()["consumer"], "third");
    }
    db.run("consumer remove first --force").await.fails(2, "an earlier name of \"third\"");
    db.run("consumer rename third first").await.ok();
    assert_eq!(names(&db).await, ["first"]);
    assert!(db.run("audit --consumer first").await.ok().contains("consumer first to second"));
}

async fn a_name_is_taken_until_its_consumer_is_removed(db: Db) {
    let db = with_jobs(db).await;
    let broker = MemoryBroker::from_iter([job("1", "a"), job("refused", "b")]);
    for name in ["old", "new"] {
        drain(&db, &broker, name, None).await.unwrap();
    }
    let stream =
        db.received("new").positions().await.unwrap().into_keys().find(|name| name.starts_with("memory/"));
    assert_eq!(db.received("new").other_readers(&[&stream.unwrap(), "other"]).await.unwrap(), ["old"]);
    db.run("consumer rename old new").await.fails(2, "are two consumers");
    db.run("consumer rename odl newer").await.fails(2, "no consumer named \"odl\"");
    assert_eq!(drain(&db, &broker, "new", Some("old")).await.unwrap_err().kind(), ErrorKind::Config);
    let typo = drain(&db, &broker, "newer", Some("odl")).await.unwrap_err();
    assert!(typo.to_string().contains("correct the name in `formerly`"), "{typo}");

    db.run("consumer remove new").await.fails(2, "add --force");
    db.run("consumer remove new --force").await.ok();
    for table in ["inbox", "received", "streams", "consumers", "consumer_relays"] {
        assert_eq!(db.count(&format!("outbox_{table} WHERE consumer = 'new'")).await, 0, "{table}");
        assert!(db.count(&format!("outbox_{table} WHERE consumer = 'old'")).await > 0, "{table}");
    }
    drain(&db, &broker, "new", Some("old")).await.unwrap();
    assert_eq!(db.count("jobs").await, 2);
}

on_every_database!(
    every_name_of_a_consumer_shares_its_markers,
    a_name_is_taken_until_its_consumer_is_removed
);
