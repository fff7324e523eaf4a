//! What writers can rely on.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;
use txoutbox::memory::MemoryPublisher;
use txoutbox::{Message, Relay, limits};

use crate::support::{Db, Kind, SECOND, begin, commit, eventually, first_arrivals, texts};

async fn the_largest_message_passes(db: Db) {
    let db = db.migrated().await;
    let payload: Vec<u8> = (0..limits::PAYLOAD_BYTES).map(|n| (n % 251) as u8).collect();
    let headers = |message: Message| {
        (0..1000).fold(message, |message, n| message.header(format!("{n:04}"), "\u{1}".repeat(61)))
    };
    let largest = headers(
        Message::new("t".repeat(255), payload).key("é".repeat(127) + "k").event_id(txoutbox::Uuid::max()),
    );
    db.enqueue([Message::new("t", vec![0; 4_000_000]), largest.clone()]).await;
    assert!(db.drain().await.contains(&largest.into_row().unwrap().event));
}

async fn the_key_lock_orders_overlapping_transactions(db: Db) {
    let db = db.migrated().await;
    let publisher = MemoryPublisher::new();
    let commits = std::sync::Mutex::new(Vec::new());
    let writer = async |writer: i64| {
        for n in writer * 100..writer * 100 + 15 {
            with_pool!(db, |outbox, pool| {
                let mut transaction = begin(outbox, pool).await;
                outbox
                    .clone()
                    .with_key_lock()
                    .enqueue(&mut transaction, Message::new("t", n.to_string()).key("k"))
                    .await
                    .unwrap();
                tokio::time::sleep(Duration::from_millis(fastrand::u64(..4))).await;
                commits.lock().unwrap().push(n);
                commit(outbox, pool, transaction).await;
            });
        }
    };
    let writers = async {
        join_all((0..4).map(writer)).await;
        db.drained().await;
    };
    Relay::new(db.store(), publisher.clone()).run_until(writers).await.unwrap();
    assert_eq!(first_arrivals(&publisher.events())["k"], *commits.lock().unwrap());
}

async fn a_delayed_message_waits_by_the_databases_clock(db: Db) {
    let db = db.migrated().await;
    let publisher = MemoryPublisher::new();
    let began = std::time::Instant::now();
    let past = Message::new("t", "past").deliver_at(std::time::UNIX_EPOCH);
    db.enqueue([
        Message::new("t", "soon").key("k").deliver_after(2 * SECOND),
        past,
        Message::new("t", "now").key("k"),
    ])
    .await;
    let far = db.pick(["'infinity'", "'9999-12-31'", "'2999-01-01T00:00:00+02:00'"]);
    db.sql(&format!("INSERT INTO outbox (topic, message_key, deliver_at) VALUES ('t', 'k', {far})")).await;
    let arrived = eventually("three have arrived", async || publisher.events().len() == 3);
    Relay::new(db.store(), publisher.clone()).run_until(arrived).await.unwrap();
    assert!(began.elapsed() >= 2 * SECOND && texts(&publisher.events())[2] == "soon");
    let backlog = db.status().await.backlog;
    assert_eq!((backlog.pending, backlog.scheduled), (0, 1));
}

/// The cancelling transaction stays open until after the message's time.
async fn a_cancelled_message_is_not_sent(db: Db) {
    let db = db.migrated().await;
    let publisher = MemoryPublisher::new();
    let id = db.enqueue([Message::new("t", "cancelled").deliver_after(5 * SECOND)]).await[0];
    let cancel = async {
        eventually("it is parked", async || db.count("outbox WHERE state = 1").await == 1).await;
        with_pool!(db, |outbox, pool| {
            let mut transaction = begin(outbox, pool).await;
            assert!(outbox.cancel(&mut transaction, id).await.unwrap());
            db.backlog_becomes("its time has passed", |backlog| backlog.oldest_pending_seconds > 0.5).await;
            commit(outbox, pool, transaction).await;
        });
        db.enqueue([Message::new("t", "sent").deliver_after(Duration::ZERO)]).await;
        db.drained().await;
    };
    Relay::new(db.store(), publisher.clone()).run_until(cancel).await.unwrap();
    assert_eq!(texts(&publisher.events()), ["sent"]);
}

async fn no_cancelled_begin_leaves_a_transaction_open(db: Db) {
    let db = db.migrated().await;
    for micros in (0..3000).step_by(15) {
        with_pool!(db, |outbox, pool| {
            let inbox = outbox.inbox(pool.clone());
            let id = micros.to_string();
            let once = txoutbox::Inbox::once(&inbox, "c", &id, async |_| {
                std::future::pending::<Result<(), &str>>().await
            });
            let deadline = std::time::Instant::now() + Duration::from_micros(micros);
            let spin = async {
                while std::time::Instant::now() < deadline {
                    tokio::task::yield_now().await
                }
            };
            tokio::select! { _ = once => panic!("it cannot end"), () = spin => {} }
        });
        // On a connection that is still inside a transaction, this would never commit.
        timeout(60 * SECOND, db.sql("INSERT INTO outbox (topic) VALUES ('t')")).await.unwrap();
    }
    assert_eq!(db.run("status --json").await.json()["pending"], 200);
    assert_eq!(db.count("outbox_inbox").await, 0);
}

on_every_database!(
    the_largest_message_passes,
    the_key_lock_orders_overlapping_transactions,
    a_delayed_message_waits_by_the_databases_clock,
    a_cancelled_message_is_not_sent,
    no_cancelled_begin_leaves_a_transaction_open,
);

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_writers_and_a_relay_share_a_file() {
    let db = Db::new(Kind::Sqlite).await;
    let relay = db.spawn("relay --publish stdout: --retention 0s");
    db.fill("t", 0..20_000, 100).await;
    let writer = async |writer: i32| {
        for _ in 0..50 {
            db.enqueue([Message::new("t", "").key(writer.to_string())]).await;
        }
    };
    join_all((0..8).map(writer)).await;
    db.drained().await;
    assert_eq!(relay.stop().await.ok().lines().count(), 20_400);
}
