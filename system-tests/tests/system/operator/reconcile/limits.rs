//! What cannot be covered is said, and is never taken for missing.

use std::time::SystemTime;

use txoutbox::Inbox;
use txoutbox::Message;

use super::{CONSUMER, consume, deliver, missing_ids, publish, relay, with_losses};
use crate::support::brokers::{KafkaTopic, Topic};
use crate::support::{Db, Kind, SECOND, accounts, eventually, reconcile, unique, variable};

async fn an_event_whose_marker_has_expired_is_not_replayed(db: Db) {
    let db = db.migrated().await;
    let old = publish(&db, "orders", 3).await;
    deliver(&db, &old).await;
    consume(&db).await;
    db.run("cleanup --inbox-retention 0s").await.ok();
    // Its replay makes it newly published, and still it was applied long ago.
    db.run(&format!("replay {}", old[0].id())).await.ok();
    relay(&db).await;
    let lost = publish(&db, "orders", 1).await;

    // The time between two readings of the clocks counts as skew, and on a busy machine that can be long.
    let mut result = serde_json::Value::Null;
    eventually("the new event is missing", async || {
        result =
            serde_json::from_str(&reconcile(&db, &db, CONSUMER, "--repair --json").await.stdout).unwrap();
        result["missing"] != 0
    })
    .await;
    assert_eq!((accounts(&result), missing_ids(&result)), ([0, 0, 0, 0, 1], vec![lost[0].id()]));
    assert_eq!(result["not_covered"]["expired_markers"], 3);
    assert!(result["notes"].to_string().contains("markers may have expired"));
    assert_eq!(super::ids(&relay(&db).await), [lost[0].id()]);

    let list = db.file("ids.txt", old[1].id());
    let result = reconcile(&db, &db, CONSUMER, &format!("--ids {list} --json")).await.json();
    assert_eq!(result["not_covered"]["expired_markers"], 1);
}

async fn a_consumer_with_only_an_inbox_must_be_given_its_topics(db: Db) {
    let db = db.migrated().await;
    let events = publish(&db, "orders", 1).await;
    publish(&db, "invoices", 1).await;
    with_pool!(db, |outbox, pool| {
        outbox.inbox(pool.clone()).once(CONSUMER, events[0].id(), async |_| Ok::<_, &str>(())).await.unwrap();
    });
    let refused = reconcile(&db, &db, CONSUMER, "--repair --json").await.fails(2, "name each with --topic");
    assert_eq!(refused.stdout, "");
    assert_eq!(
        accounts(&reconcile(&db, &db, CONSUMER, "--topic orders --json").await.json()),
        [1, 0, 0, 0, 0]
    );
    let text = reconcile(&db, &db, CONSUMER, "--topic orders --topic invoces").await.ok();
    assert!(text.contains(r#"no row of the topics ["invoces"]"#), "{text}");
    reconcile(&db, &db, "shiping", "--topic orders --repair").await.fails(1, "no consumer named");
    db.run("reconcile").await.fails(2, "--consumer NAME");
    assert_eq!(db.count("outbox WHERE replays > 0").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_event_that_has_expired_is_missing_and_is_not_sent() {
    let db = Db::new(Kind::Sqlite).await;
    deliver(&db, &publish(&db, "orders", 1).await).await;
    db.enqueue([Message::new("orders", "0").expires_at(SystemTime::now() - SECOND)]).await;
    db.sql("UPDATE outbox SET published_at = '2001-01-01 00:00:00'").await;
    reconcile(&db, &db, CONSUMER, "--repair")
        .await
        .fails(1, "1 missing, and 0 replayed; the others have expired");
    assert_eq!(db.status().await.backlog.pending, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn events_from_before_a_start_at_latest_are_not_missing() {
    let (writer, inbox) = (Db::new(Kind::Postgres).await, Db::new(Kind::Sqlite).await);
    let brokers = variable("TEST_KAFKA_BROKERS");
    let topic = KafkaTopic::new(&brokers).await;
    let send = async |numbers| {
        writer.fill(topic.name(), numbers, 100).await;
        writer.run(&format!("relay --publish kafka://{brokers} --until-empty")).await.ok();
    };
    let name = unique("late");
    let source = format!("--from kafka://{brokers} --topic {} --start latest", topic.name());
    let consume = format!("consume --consumer {name} {source} --publish stdout: --until-empty");
    send(0..3).await;
    inbox.run(&consume).await.ok();
    send(3..5).await;
    assert_eq!(inbox.run(&consume).await.ok().lines().count(), 2);
    let lost = publish(&writer, topic.name(), 1).await;

    let result = with_losses(reconcile(&writer, &inbox, &name, "--repair --json").await);
    assert_eq!((accounts(&result), missing_ids(&result)), ([2, 0, 0, 0, 1], vec![lost[0].id()]));
    assert_eq!([&result["not_covered"]["before_start"], &result["replayed"]], [3, 1]);
}

async fn the_documented_rights_are_enough(db: Db) {
    let db = db.migrated().await;
    let events = publish(&db, "orders", 2).await;
    deliver(&db, &events[..1]).await;
    let (role, url) = db.role().await;
    let account = db.pick([role.clone(), format!("{role}@'127.0.0.1'"), String::new()]);
    let all = db.pick(["ALL TABLES IN SCHEMA public".to_owned(), format!("{}.*", db.name()), String::new()]);
    db.sql(&format!("REVOKE ALL ON {all} FROM {account}")).await;
    let manual = include_str!("../../../../../docs/operations.md");
    let rights = manual.lines().filter(|line| line.starts_with("| Reconcile"));
    for table in rights.flat_map(|line| line.split('`')).filter(|word| word.starts_with("outbox")) {
        if table != "outbox_archive" || db.kind == Kind::Postgres {
            db.sql(&format!("GRANT SELECT ON {table} TO {account}")).await;
        }
    }
    let command = format!("reconcile --database {url} --consumer {CONSUMER} --since 1h --until 0s --json");
    assert_eq!(accounts(&with_losses(db.run(&command).await)), [0, 1, 0, 0, 1]);
}

on!([postgres, mysql, sqlite]:
    an_event_whose_marker_has_expired_is_not_replayed,
    a_consumer_with_only_an_inbox_must_be_given_its_topics,
);
on!([postgres, mysql]: the_documented_rights_are_enough);
