//! A repair takes the rows that matched when it began, and no others.

use std::time::SystemTime;

use tokio::sync::watch;
use txoutbox::admin::{Filter, Repair, State};
use txoutbox::store::{Change, Read, Shards};
use txoutbox::{Event, Message, Store};

use crate::support::{Db, Endpoint, SECOND, texts};

/// More than one batch of a repair.
const KEYS: usize = 1200;

/// Gives each fresh row, and the first row of each due key, this change.
async fn settle_all(store: &dyn Store, change: impl Fn(usize) -> Change) {
    let mut read = Read::new(Shards::ALL, 10 * KEYS);
    read.rows_per_key = 1;
    let rows = [store.fresh(&read).await.unwrap(), store.due(&read).await.unwrap()].concat();
    let changes = rows.iter().enumerate().map(|(place, row)| (row.reference, change(place)));
    store.settle(&Vec::from_iter(changes)).await.unwrap();
}

fn dead() -> Change {
    Change::Dead { hold: true, error: "no".into() }
}

/// Repairs while, after each batch, a relay gives every row that it can read this `change`.
async fn repair_beside_a_relay(store: &dyn Store, repair: Repair, filter: Filter, change: Change) -> usize {
    let relay = |_| {
        let settling = settle_all(store, |_| change.clone());
        tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(settling));
    };
    store.admin().unwrap().repair(repair, &filter, &relay).await.unwrap() as usize
}

/// The outbox and a consumer. In each, every key has a `first` row with two more behind it.
async fn with_held_keys(db: &Db, first: Change) -> [Box<dyn Store>; 2] {
    db.fill("t", 0..3 * KEYS as i64, KEYS as i64).await;
    db.receive("c", (0..3 * KEYS).map(|n| Event::new(n.to_string(), "t").with_key((n % KEYS).to_string())))
        .await;
    let stores = [db.store(), Box::new(db.received("c").store())];
    for store in &stores {
        settle_all(store, |place| if place < KEYS { first.clone() } else { Change::Park { due: false } })
            .await;
    }
    stores
}

async fn a_discard_spares_the_rows_that_die_after_it_has_released_them(db: Db) {
    let db = db.migrated().await;
    for store in with_held_keys(&db, dead()).await {
        assert_eq!(repair_beside_a_relay(&store, Repair::Discard, Filter::default(), dead()).await, KEYS);
        let left = store.admin().unwrap().status().await.unwrap().backlog;
        assert_eq!([left.dead, left.held], [KEYS as u64; 2]);
    }
}

async fn a_retry_takes_each_row_once(db: Db) {
    let db = db.migrated().await;
    let failing = Change::Retry { after: 3600 * SECOND, counted: true, error: "no".into() };
    for store in with_held_keys(&db, failing).await {
        assert_eq!(repair_beside_a_relay(&store, Repair::Retry, Filter::default(), dead()).await, KEYS);
    }
}

async fn a_replay_leaves_out_what_is_published_meanwhile(db: Db) {
    let db = db.migrated().await;
    db.fill("t", 0..KEYS as i64, KEYS as i64).await;
    settle_all(&db.store(), |_| Change::Published).await;
    db.enqueue((0..10).map(|_| Message::new("t", ""))).await;
    assert_eq!(
        repair_beside_a_relay(&db.store(), Repair::Replay, Filter::default(), Change::Published).await,
        KEYS
    );
    assert_eq!(db.count("outbox WHERE replays > 0").await, KEYS as i64);
}

async fn a_replay_leaves_what_has_expired_published(db: Db) {
    let db = db.migrated().await;
    let valid = Message::new("t", "valid").expires_at(SystemTime::now() + 3600 * SECOND);
    let stale = Message::new("t", "stale").header("Outbox-Expires-At", "2020-01-01 01:00:00+01");
    db.enqueue([valid, Message::new("t", "plain")].into_iter().chain(vec![stale; 300])).await;
    settle_all(&db.store(), |_| Change::Published).await;
    assert_eq!(db.run("replay --all --dry-run --json").await.json()["rows"], 2);
    assert_eq!(db.run("replay --all --json").await.json()["rows"], 2);
    assert_eq!(db.count("outbox WHERE published_at IS NOT NULL AND replays = 0").await, 300);
    let mut sent = texts(&db.drain().await);
    sent.sort();
    assert_eq!(sent, ["plain", "valid"]);
}

async fn a_running_relay_does_not_send_what_is_discarded(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let (go_on, is_discarded) = watch::channel(false);
    db.fill("erased", 0..20, 1).await;
    db.fill("kept", 20..21, 1).await;
    let slow = txoutbox::Layered::new(txoutbox::http::HttpPublisher::connect(&endpoint.url).unwrap());
    let (began, mut is_sending) = watch::channel(false);
    let slow = slow.layer(move |event| {
        began.send_replace(true);
        let mut is_discarded = is_discarded.clone();
        async move {
            is_discarded.wait_for(|&is_discarded| is_discarded).await.unwrap();
            Ok(Some(event))
        }
    });
    let relay = tokio::spawn(txoutbox::Relay::new(db.store(), slow).run_until_empty(std::future::pending()));
    is_sending.changed().await.unwrap();
    let erased = Filter::default().topic("erased").states(State::ALL);
    assert_eq!(db.admin().repair(Repair::Discard, &erased, &|_| ()).await.unwrap(), 20);
    go_on.send_replace(true);
    assert!(relay.await.unwrap().unwrap());
    assert_eq!(texts(&endpoint.events()), ["0", "20"], "only the one that was in flight has gone");
}

async fn a_discards_note_goes_with_its_marker(db: Db) {
    let db = db.migrated().await;
    db.receive("c", ["old", "new"].map(|id| Event::new(id, "t"))).await;
    assert_eq!(db.run("discard --consumer c --state all").await.ok(), "2 discarded\n");
    db.sql("UPDATE outbox_inbox SET applied_at = '2020-01-01 00:00:00' WHERE event_id = 'old'").await;
    db.run("cleanup --inbox-retention 1d").await.ok();
    assert_eq!(
        [db.count("outbox_discards").await, db.count("outbox_discards WHERE event_id = 'new'").await],
        [1, 1]
    );
}

on!([postgres, mysql, mariadb, sqlite]:
    a_discard_spares_the_rows_that_die_after_it_has_released_them,
    a_retry_takes_each_row_once,
    a_replay_leaves_out_what_is_published_meanwhile,
    a_replay_leaves_what_has_expired_published,
    a_running_relay_does_not_send_what_is_discarded,
    a_discards_note_goes_with_its_marker,
);
