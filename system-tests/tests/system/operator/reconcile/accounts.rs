//! Each published event is counted once, under what became of it.

use std::time::SystemTime;

use serde_json::json;
use txoutbox::reconcile::Reconciliation;
use txoutbox::store::{Change, Read, Shards};
use txoutbox::{Message, Uuid};

use super::{CONSUMER, consume, deliver, ids, missing_ids, publish, relay, skip_all, with_losses};
use crate::support::{Db, Kind, SECOND, accounts, assert_reconciled, eventually, reconcile};

async fn every_event_is_accounted_for(writer: &Db, inbox: &Db) {
    let events = publish(writer, "orders", 15).await;
    publish(writer, "invoices", 2).await;
    deliver(inbox, &events[..5]).await;
    consume(inbox).await;
    deliver(inbox, &events[5..8]).await;
    skip_all(inbox).await;
    deliver(inbox, &events[8..13]).await;
    inbox.run(&format!("discard --consumer {CONSUMER} {}", events[8].id())).await.ok();
    let store = inbox.received(CONSUMER).store();
    let first = store.fresh(&Read::new(Shards::ALL, 1)).await.unwrap()[0].reference;
    store.settle(&[(first, Change::Dead { hold: true, error: "no".to_owned() })]).await.unwrap();
    // To give up on an event is not to have it, and nor is another consumer's marker.
    inbox.received(CONSUMER).early().note_missing(&[events[13].id()]).await.unwrap();
    inbox.received("billing").mark(&[events[14].id()]).await.unwrap();

    let result = with_losses(reconcile(writer, inbox, CONSUMER, "--json").await);
    assert_eq!(accounts(&result), [5, 4, 3, 1, 2]);
    assert_eq!(missing_ids(&result), ids(&events[13..]));
    assert_eq!((&result["topics"], &result["not_covered"]["other_topics"]), (&json!(["orders"]), &json!(2)));
    let text = reconcile(writer, inbox, CONSUMER, "").await.fails(1, "add --repair").stdout;
    for wanted in
        [events[13].id(), "discarded  1", r#"other topics, such as {"invoices"}"#, "rows were deleted"]
    {
        assert!(text.contains(wanted), "{wanted}: {text}");
    }
    assert!(relay(writer).await.is_empty(), "only --repair sends anything");

    let result =
        with_losses(reconcile(writer, inbox, CONSUMER, "--repair --user ops --reason lost --json").await);
    assert_eq!(result["replayed"], 2);
    let record = &writer.run("audit --json").await.json()[0];
    let summary = json!([record["action"], record["user"], record["reason"], record["count"]]);
    assert_eq!(summary, json!(["replay", "ops", "lost", 2]));
    let meanwhile = reconcile(writer, inbox, CONSUMER, "--repair --json").await.json();
    assert_eq!(meanwhile["not_covered"]["unpublished"], 2);

    let again = relay(writer).await;
    assert_eq!(ids(&again), ids(&events[13..]));
    deliver(inbox, &again).await;
    inbox.run(&format!("retry --consumer {CONSUMER} --all")).await.ok();
    assert_eq!(consume(inbox).await.len(), 6);
    assert_eq!(accounts(&reconcile(writer, inbox, CONSUMER, "--json").await.json()), [11, 0, 3, 1, 0]);
}

async fn with_a_consumer_in_another_kind_of_database(db: Db) {
    every_event_is_accounted_for(&db.migrated().await, &Db::new(Kind::Sqlite).await).await;
}

async fn with_a_writer_in_another_kind_of_database(db: Db) {
    every_event_is_accounted_for(&Db::new(Kind::Sqlite).await, &db.migrated().await).await;
}

async fn only_what_was_published_in_the_period_counts(db: Db) {
    let db = db.migrated().await;
    let events = publish(&db, "orders", 4).await;
    deliver(&db, &events[..1]).await;
    db.sql("INSERT INTO outbox (topic, headers) VALUES ('orders', '1')").await;
    db.enqueue([Message::new("orders", "5").deliver_after(3600 * SECOND)]).await;
    assert!(relay(&db).await.is_empty());
    assert_eq!(db.status().await.backlog.dead, 1);
    // This comes after the relay has run, since its cleanup would delete them.
    for (event, year) in events[1..].iter().zip([2001, 2002]) {
        let id = event.id();
        db.sql(&format!("UPDATE outbox SET published_at = '{year}-06-01 00:00:00' WHERE event_id = '{id}'"))
            .await;
    }
    // All were enqueued long ago, which says nothing of whether they are on their way.
    db.sql("UPDATE outbox SET created_at = '2000-01-01 00:00:00'").await;

    let run =
        async |options: &str| db.run(&format!("reconcile --consumer {CONSUMER} --json {options}")).await;
    let result = with_losses(run("").await);
    assert_eq!(missing_ids(&result), ids(&events[1..3]));
    assert_eq!([&result["not_covered"]["recent"], &result["not_covered"]["unpublished"]], [2, 2]);
    assert_eq!(missing_ids(&with_losses(run("--since 2002-01-01T00:00:00Z").await)), [events[2].id()]);
    assert_eq!(missing_ids(&with_losses(run("--until 2002-01-01T00:00:00Z").await)), [events[1].id()]);
    assert_eq!(accounts(&with_losses(run("--since 1h --until 0s").await)), [0, 1, 0, 0, 1]);
    assert!(run("--since 1h").await.json()["notes"][0].as_str().unwrap().contains("proves nothing"));
    run("--since 10s").await.fails(2, "a minute ago by default");
}

async fn thousands_are_repaired_once_each(db: Db) {
    let db = db.migrated().await;
    db.fill("orders", 0..8200, 50).await;
    db.sql("UPDATE outbox SET published_at = created_at").await;
    let id = db.pick(["event_id::text", "event_id", "event_id"]);
    db.sql(&format!(
        "INSERT INTO outbox_inbox (consumer, event_id) SELECT '{CONSUMER}', {id} FROM outbox WHERE message_key NOT LIKE 'k1%'"
    ))
    .await;
    let result = with_losses(reconcile(&db, &db, CONSUMER, "--topic orders --repair --json").await);
    assert_eq!(accounts(&result), [6396, 0, 0, 0, 1804]);
    assert_eq!((missing_ids(&result).len(), &result["replayed"]), (1804, &json!(1804)));
    assert_eq!(db.count("outbox WHERE replays = 1 AND message_key LIKE 'k1%'").await, 1804);
    assert_eq!(db.int("SELECT count(*) FROM outbox WHERE replays > 0").await, 1804);
}

async fn an_event_that_is_being_handled_is_never_missing(db: Db) {
    let db = db.migrated().await;
    let events = publish(&db, "orders", 600).await;
    deliver(&db, &events).await;
    let _consumer = db.spawn(&format!("consume --consumer {CONSUMER} --publish stdout: --window 16"));
    let received = db.received(CONSUMER);
    with_pool!(db, |outbox, pool| {
        let store = outbox.store(pool.clone());
        eventually("all are applied", async || {
            let reconciliation = Reconciliation::new(&store, &received).until(SystemTime::now());
            let summary = reconciliation.run(|_| Ok(()), &|_| ()).await.unwrap();
            assert_eq!(summary.applied + summary.waiting, 600, "{summary:?}");
            summary.waiting == 0
        })
        .await;
    });
}

async fn an_id_matches_however_its_writer_spelt_it(db: Db) {
    let db = db.migrated().await;
    for (n, id) in [Uuid::now_v7().simple().to_string(), Uuid::now_v7().to_string()].iter().enumerate() {
        let id = id.to_uppercase();
        db.sql(&format!("INSERT INTO outbox (event_id, topic, payload) VALUES ('{id}', 'orders', '{n}')"))
            .await;
    }
    let events = relay(&db).await;
    deliver(&db, &events[1..]).await;
    assert_eq!(with_losses(reconcile(&db, &db, CONSUMER, "--repair --json").await)["replayed"], 1);
    deliver(&db, &relay(&db).await).await;
    consume(&db).await;
    assert_reconciled(&db, &db, CONSUMER, 2).await;
}

async fn the_archive_is_covered_and_repaired(db: Db) {
    let db = db.migrated().await;
    db.fill("orders", 0..3, 3).await;
    let archived = db.relayed("--after-publish archive").await;
    let live = publish(&db, "orders", 2).await;
    assert_eq!(db.count("outbox_archive").await, 3);
    let id = |place: usize| archived[place]["event_id"].as_str().unwrap();
    db.received(CONSUMER).mark(&[id(0), id(2), live[0].id()]).await.unwrap();

    let result =
        with_losses(reconcile(&db, &db, CONSUMER, "--topic orders --since 1h --repair --json").await);
    assert_eq!((accounts(&result), missing_ids(&result)), ([3, 0, 0, 0, 2], vec![id(1), live[1].id()]));
    assert_eq!(relay(&db).await.len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_side_has_its_own_table_and_may_come_from_the_config_file() {
    let (writer, inbox) = (Db::empty(Kind::Sqlite).await, Db::empty(Kind::Sqlite).await);
    writer.run("migrate --table sent").await.ok();
    inbox.run("migrate --table got").await.ok();
    writer.sql("INSERT INTO sent (topic, published_at) VALUES ('orders', '2001-01-01 00:00:00')").await;
    inbox.sql("INSERT INTO got_inbox (consumer, event_id) VALUES ('shipping', 'another')").await;

    let options = "--table sent --topic orders --json";
    reconcile(&writer, &inbox, CONSUMER, options).await.fails(1, "--consumer-table");
    let result =
        with_losses(reconcile(&writer, &inbox, CONSUMER, &format!("{options} --consumer-table got")).await);
    let config = format!(
        "table = 'sent'\n[[consumers]]\nname = 'shipping'\npublish = 'stdout:'\ndatabase = '{}'\ntable = 'got'",
        inbox.url
    );
    let config = writer.file("outbox.toml", &config);
    let of_the_file = format!("reconcile --consumer shipping --topic orders --json --config {config}");
    assert_eq!(with_losses(writer.run(&of_the_file).await), result);
    assert_eq!(result["missing"], 1);
}

on_every_database!(with_a_consumer_in_another_kind_of_database, only_what_was_published_in_the_period_counts);
on!([postgres, mysql, mariadb]: with_a_writer_in_another_kind_of_database);
on!([postgres, mysql, sqlite]:
    thousands_are_repaired_once_each,
    an_event_that_is_being_handled_is_never_missing,
    an_id_matches_however_its_writer_spelt_it,
);
on!([postgres]: the_archive_is_covered_and_repaired);
