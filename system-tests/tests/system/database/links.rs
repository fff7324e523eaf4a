//! Links at both ends, on each database and with each way of settling.

use std::future::pending;
use std::time::Duration;

use txoutbox::memory::MemoryPublisher;
use txoutbox::postgres::AfterPublish;
use txoutbox::{Event, Message, Publisher, Relay};

use crate::support::{Db, Endpoint, eventually, http_client, text};

/// Enqueues one key's events on these topics.
async fn enqueue(db: &Db, topics: &[&str]) {
    db.enqueue(topics.iter().enumerate().map(|(n, topic)| Message::new(*topic, n.to_string()).key("k")))
        .await;
}

/// What a new relay sends.
async fn relay(db: &Db, after_publish: AfterPublish) -> Vec<Event> {
    let broker = MemoryPublisher::new();
    let relay = with_pool!(db, |outbox, pool| {
        Relay::new(outbox.store(pool.clone()).after_publish(after_publish), broker.clone())
    });
    relay.run_until_empty(pending()).await.unwrap();
    broker.events()
}

fn predecessors(event: &Event) -> Vec<&str> {
    event.link().unwrap().split(',').skip(1).map(|entry| entry.split(' ').next().unwrap()).collect()
}

async fn a_chain_outlasts_its_relay_and_its_rows(db: &Db, after_publish: AfterPublish) -> Vec<Event> {
    enqueue(db, &["a", "b", "a"]).await;
    let mut events = relay(db, after_publish).await;
    enqueue(db, &["c"]).await;
    events.extend(relay(db, after_publish).await);
    let id = |place: usize| events[place].id();
    assert_eq!(
        Vec::from_iter(events.iter().map(predecessors)),
        [vec![], vec![id(0)], vec![id(1), id(0)], vec![id(2), id(1)]]
    );
    events
}

async fn a_replay_has_its_first_link_and_moves_no_tail(db: &Db, after_publish: AfterPublish) {
    let events = a_chain_outlasts_its_relay_and_its_rows(db, after_publish).await;
    db.run(&format!("replay {}", events[1].id())).await.ok();
    assert_eq!(predecessors(&relay(db, after_publish).await[0]), [events[0].id()]);
    enqueue(db, &["c"]).await;
    assert_eq!(predecessors(&relay(db, after_publish).await[0]), [3, 2, 1].map(|place| events[place].id()));
}

async fn marked_rows(db: Db) {
    a_replay_has_its_first_link_and_moves_no_tail(&db.migrated().await, AfterPublish::Mark).await;
}

async fn archived_rows(db: Db) {
    a_replay_has_its_first_link_and_moves_no_tail(&db.migrated().await, AfterPublish::Archive).await;
}

async fn deleted_rows(db: Db) {
    let db = db.migrated().await;
    a_chain_outlasts_its_relay_and_its_rows(&db, AfterPublish::Delete).await;
    assert_eq!(db.count("outbox_links").await, 0, "nothing can be replayed");
}

async fn erasure_and_cleanup_delete_tails(db: Db) {
    let db = db.migrated().await;
    db.enqueue(["k", "other"].map(|key| Message::new("a", "").key(key))).await;
    relay(&db, AfterPublish::Mark).await;
    assert_eq!(db.count("outbox_tails").await, 2);
    db.run("discard --key k --state all").await.ok();
    assert_eq!(db.count("outbox_tails").await, 1);

    db.admin().cleanup(Duration::from_secs(3600), &|_| ()).await.unwrap();
    assert_eq!([db.count("outbox_tails").await, db.count("outbox_links").await], [1, 1]);
    eventually("they are cleaned up", async || {
        db.admin().cleanup(Duration::ZERO, &|_| ()).await.unwrap();
        db.count("outbox_tails").await + db.count("outbox_links").await == 0
    })
    .await;
}

async fn an_operator_sees_a_held_event_and_lets_it_go_by_its_id(db: Db) {
    let db = db.migrated().await;
    enqueue(&db, &["a"; 4]).await;
    let events = relay(&db, AfterPublish::Mark).await;
    let intake = with_pool!(db, |outbox, pool| outbox.consumer(pool.clone(), "c").intake());
    for place in [0, 3, 2] {
        let event = &events[place];
        let headers = event.wire_headers().map(|(name, value)| (name.to_owned(), value.to_owned()));
        let sent = Event::from_wire("a", headers, None).unwrap().with_key("k").with_payload(text(event));
        intake.publish(&sent).await.unwrap();
    }
    let endpoint = Endpoint::start().await;
    let options = "--on-gap hold --gap-grace 100ms --on-dead skip --listen 127.0.0.1:0 --dashboard-token t";
    let consumer = db.spawn(&format!("consume --consumer c --publish {} {options}", endpoint.url));
    let url = consumer.url().await;
    let page = async |path: &str| {
        let request = http_client().get(format!("{url}/{path}")).bearer_auth("t");
        request.send().await.unwrap().text().await.unwrap()
    };
    let remedy = format!("outbox replay {}", events[1].id());
    eventually("the dashboard has the gap", async || page("").await.contains(&remedy)).await;
    eventually("the metrics have it", async || {
        let metrics = page("metrics").await;
        let has = |name, value| metrics.lines().any(|line| line.starts_with(name) && line.ends_with(value));
        has("outbox_gaps{", " 1") && has("outbox_early{", " 2")
    })
    .await;
    let listed = page("?view=messages&state=early").await;
    assert!(listed.contains(events[2].id()) && listed.contains(r#"value="retry""#), "{listed}");

    assert!(db.run("retry --consumer c --all").await.ok().starts_with("0 "));
    assert!(db.run(&format!("retry --consumer c {}", events[2].id())).await.ok().starts_with("1 "));
    endpoint.receives(3).await;
    assert_eq!(Vec::from_iter(endpoint.take().iter().map(text)), ["0", "2", "3"]);
}

on!([postgres, pgbouncer, mysql, mariadb, sqlite]: marked_rows, deleted_rows);
on!([postgres]: archived_rows);
on!([postgres, mysql, mariadb, sqlite]: erasure_and_cleanup_delete_tails, an_operator_sees_a_held_event_and_lets_it_go_by_its_id);
