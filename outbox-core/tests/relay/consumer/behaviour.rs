//! The consumer, one situation at a time.

use std::future::pending;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use txoutbox_core::consumer::{Arrival, Received};
use txoutbox_core::inbox::{Capacity, Marker, Transactions, Work};
use txoutbox_core::memory::{MemoryBroker, MemoryInbox, MemoryReceived, MemoryStore};
use txoutbox_core::{
    BoxError, Consumer, Event, HandlerError, Inbox, Intake, Kind, Message, Publisher, Relay, Result,
    async_trait,
};

use crate::behaviour::{NEVER, SECOND, within};

/// A database whose transactions run side by side, and keep what their handlers push.
#[derive(Clone)]
struct Db {
    received: MemoryReceived,
    commits: Arc<Mutex<Vec<Vec<String>>>>,
}

struct Tx(Vec<String>, Vec<String>);

#[async_trait]
impl Inbox for Db {
    type Transaction = Tx;

    async fn begin(&self, marker: &Marker<'_>) -> Result<Option<Tx>> {
        self.begin_work(&Work::new(marker.consumer, &[marker.event_id], NEVER), None).await
    }

    fn transactions(&self) -> Option<&dyn Transactions<Tx>> {
        Some(self)
    }

    async fn commit(&self, Tx(effects, markers): Tx) -> Result<()> {
        self.commits.lock().unwrap().push(effects);
        self.received.mark(&Vec::from_iter(markers.iter().map(String::as_str))).await
    }
}

#[async_trait]
impl Transactions<Tx> for Db {
    async fn begin_work(&self, work: &Work<'_>, _: Option<Tx>) -> Result<Option<Tx>> {
        let is_new = self.received.applied(work.event_ids).await?.is_empty();
        Ok(is_new.then(|| Tx(Vec::new(), work.event_ids.iter().map(|&id| id.to_owned()).collect())))
    }

    async fn commit_work(&self, transaction: Tx) -> Result<Option<Tx>> {
        self.commit(transaction).await.map(|()| None)
    }

    async fn release(&self, _: Tx) {}

    fn capacity(&self) -> Capacity {
        Capacity::Connections(11)
    }
}

impl Db {
    fn new() -> Self {
        Self { received: MemoryInbox::<()>::new().received("c"), commits: Arc::default() }
    }

    fn consumer(&self, broker: &MemoryBroker) -> Consumer<Self> {
        Consumer::new(self.received.clone(), self.clone()).from(broker.source())
    }

    fn effects(&self) -> Vec<String> {
        self.commits.lock().unwrap().concat()
    }

    fn dead(&self) -> Vec<String> {
        self.received.dead().iter().map(|event| event.id().to_owned()).collect()
    }
}

fn event(id: impl ToString, key: impl ToString) -> Event {
    Event::new(id.to_string(), "t").with_key(key.to_string())
}

fn numbered(count: usize, keys: usize) -> MemoryBroker {
    (0..count).map(|id| event(id, id % keys)).collect()
}

/// What the event's type says.
async fn obey(tx: &mut Tx, event: Event) -> anyhow::Result<()> {
    sleep(SECOND / 100).await;
    match event.event_type() {
        Some("hang") => pending().await,
        Some("fail") => anyhow::bail!("no"),
        Some("panic") => std::panic::resume_unwind(Box::new(())),
        Some("reject") => Err(HandlerError::rejected("never")).context("in a context")?,
        Some("down") => Err(HandlerError::unavailable("down").with_retry_after(20 * SECOND))?,
        _ => tx.0.push(event.id().to_owned()),
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
struct Paid(u32);

impl Kind for Paid {
    const TOPIC: &str = "orders";
    const TYPE: &str = "Paid";

    fn key(&self) -> Option<String> {
        Some("order".to_owned())
    }
}

#[tokio::test(start_paused = true)]
async fn types_choose_handlers_and_stay_in_order() {
    let paid = |n| Message::of(&Paid(n)).unwrap().into_row().unwrap().event;
    let other = event("other", "order").with_event_type("Other");
    let broker =
        MemoryBroker::from_iter([paid(1), other, paid(2), paid(3).with_id("bad").with_payload("x"), paid(4)]);
    let on_paid = async |tx: &mut Tx, (Paid(n), event): (Paid, Event)| {
        tx.0.push(format!("{n} on {} at attempt {}", event.topic(), event.attempt()));
        if n == 2 && event.attempt() < 3 { Err("again") } else { Ok(()) }
    };
    let [skipping, raw, strict] = [Db::new(), Db::new(), Db::new()];
    let broker = || MemoryBroker::from_iter(broker.events());
    for consumer in [
        skipping.consumer(&broker()),
        raw.consumer(&broker()).on(obey),
        strict.consumer(&broker()).reject_unhandled(),
    ] {
        assert!(consumer.on(on_paid).run_until_empty(sleep(NEVER)).await.unwrap());
    }
    let [first, second] = ["1 on orders at attempt 1", "2 on orders at attempt 3"];
    assert_eq!(
        (skipping.effects(), skipping.dead()),
        (vec![first.into(), second.into()], vec!["bad".into()])
    );
    assert_eq!(raw.effects(), [first, "other", second]);
    assert_eq!((strict.effects(), strict.dead()), (vec![first.into()], vec!["other".into()]));
}

#[tokio::test(start_paused = true)]
async fn only_failures_panics_and_rejections_move_toward_dead() {
    let (db, kinds) = (Db::new(), ["fail", "panic", "reject", "down", "hang", "fine"]);
    let broker =
        kinds.map(|kind| event(kind, kind).with_event_type(kind).with_topic(kind)).into_iter().collect();
    let tries = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&tries);
    let handler = async move |tx: &mut Tx, event: Event| {
        seen.lock().unwrap().push(event.id().to_owned());
        obey(tx, event).await
    };
    db.consumer(&broker)
        .on(handler)
        .max_attempts(2)
        .publish_timeout(SECOND)
        .run_until(sleep(50 * SECOND))
        .await
        .unwrap();
    let count = |kind| tries.lock().unwrap().iter().filter(|id| *id == kind).count();
    assert_eq!(
        (db.dead(), kinds.map(count)),
        (vec!["fail".into(), "panic".into(), "reject".into()], [2, 2, 1, 3, 7, 1])
    );
}

#[tokio::test(start_paused = true)]
async fn keys_that_hang_get_half_of_the_transactions_and_pause_nothing() {
    let (db, broker) = (
        Db::new(),
        (0..40).map(|n| event(format!("h{n}"), format!("h{n}")).with_event_type("hang")).collect(),
    );
    let consumer =
        db.consumer(&broker).on(obey).publish_timeout(5 * SECOND).backoff(SECOND / 10, SECOND / 10);
    let handle = consumer.handle();
    let _running = tokio::spawn(consumer.run_until(pending()));
    sleep(60 * SECOND).await;
    for id in 0..100 {
        broker.publish(&event(id, id)).await.unwrap();
    }
    within(SECOND / 2, || db.effects().len() == 100).await;
    assert!(handle.health().is_ready());
}

#[tokio::test(start_paused = true)]
async fn concurrency_is_what_the_pool_can_spare() {
    let (db, began) = (Db::new(), Instant::now());
    db.consumer(&numbered(8000, 100)).on(obey).run_until_empty(pending()).await.unwrap();
    assert_eq!(began.elapsed().as_secs(), 10, "8 at a time, of 10 ms each");
    let error = db.consumer(&numbered(1, 1)).on(obey).concurrency(11).run_until(pending()).await.unwrap_err();
    assert!(error.to_string().contains("starve the lease"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_split_until_one_event_fails_alone() {
    for keys in [1, 400] {
        let (db, mut events) = (Db::new(), numbered(2000, keys).events());
        events[1234] = events[1234].clone().with_event_type("fail");
        let together = async |tx: &mut Tx, events: Vec<Event>| {
            tx.0.extend(events.iter().map(|event| event.id().to_owned()));
            if events.iter().any(|event| event.event_type().is_some()) { Err("one is bad") } else { Ok(()) }
        };
        let consumer =
            db.consumer(&events.into_iter().collect()).on_batch(together).batch(100).max_attempts(1);
        assert!(consumer.run_until_empty(sleep(NEVER)).await.unwrap());
        let mut done: Vec<usize> = db.effects().iter().map(|id| id.parse().unwrap()).collect();
        done.sort_by_key(|id| id % keys);
        let mut expected: Vec<_> = (0..2000).filter(|id| *id < 1234 || id % keys != 1234 % keys).collect();
        expected.sort_by_key(|id| id % keys);
        assert!(done == expected && db.dead() == ["1234"], "{:?}", db.dead());
        assert!(db.commits.lock().unwrap().len() < 60, "{} commits", db.commits.lock().unwrap().len());
    }
}

#[tokio::test(start_paused = true)]
async fn the_mates_of_an_event_that_hangs_go_on_alone() {
    let (db, mut events) = (Db::new(), numbered(50, 50).events());
    events[20] = events[20].clone().with_event_type("hang");
    let consumer = db
        .consumer(&events.into_iter().collect())
        .on(obey)
        .batch(100)
        .publish_timeout(SECOND)
        .max_attempts(1);
    consumer.run_until(sleep(3 * SECOND)).await.unwrap();
    assert_eq!((db.effects().len(), db.dead().len()), (49, 0));
}

#[tokio::test(start_paused = true)]
async fn an_event_that_ends_each_process_is_found_and_no_other_is_blamed() {
    let (db, broker, mut crashes) = (Db::new(), numbered(300, 100), 0);
    loop {
        let abort = Arc::new(Notify::new());
        let aborted = Arc::clone(&abort);
        let handler = async move |tx: &mut Tx, event: Event| {
            if event.id() == "250" {
                abort.notify_one();
                pending::<()>().await;
            }
            obey(tx, event).await
        };
        tokio::select! {
            () = aborted.notified() => crashes += 1,
            drained = db.consumer(&broker).on(handler).batch(10).max_attempts(2).run_until_empty(pending()) => break assert!(drained.unwrap()),
        }
        assert!(crashes < 10, "it ends every process");
    }
    assert_eq!((crashes, db.effects().len(), db.dead()), (6, 299, vec!["250".into()]));
}

#[tokio::test(start_paused = true)]
async fn an_event_that_two_kills_in_a_row_have_interrupted_is_not_blamed() {
    let (db, broker) = (Db::new(), numbered(1, 1));
    let hang = async |_: &mut Tx, _: Event| pending::<anyhow::Result<()>>().await;
    assert!(tokio::time::timeout(SECOND, db.consumer(&broker).on(hang).run_until(pending())).await.is_err());
    for runs in [1, 2] {
        db.received.record_runs(&["0"], runs).await.unwrap();
    }
    db.consumer(&broker).on(obey).max_attempts(1).run_until_empty(pending()).await.unwrap();
    assert_eq!((db.effects(), db.dead()), (vec!["0".into()], vec![]));
}

#[tokio::test(start_paused = true)]
async fn runs_that_their_process_outlived_are_never_held_against_an_event() {
    let (db, broker) = (Db::new(), numbered(1, 1));
    for _ in 0..6 {
        let ran = Arc::new(Notify::new());
        let running = Arc::clone(&ran);
        let outage = async move |_: &mut Tx, _: Event| {
            running.notify_one();
            Err::<(), _>(HandlerError::unavailable("down"))
        };
        // The lease lapses before the outcome is written.
        let consumer = db.consumer(&broker).on(outage).max_attempts(1).run_until(pending());
        let mut consumer = std::pin::pin!(consumer);
        tokio::select! {
            biased;
            () = ran.notified() => sleep(SECOND).await,
            ended = &mut consumer => panic!("{ended:?}"),
            () = sleep(60 * SECOND) => panic!("it no longer runs: {:?} are dead", db.dead()),
        }
    }
    db.consumer(&broker).on(obey).max_attempts(1).run_until_empty(pending()).await.unwrap();
    assert_eq!((db.effects(), db.dead()), (vec!["0".into()], vec![]));
}

#[tokio::test(start_paused = true)]
async fn the_backlog_stays_in_the_broker_and_held_rows_count_only_toward_the_hard_bound() {
    let rows = async |db: &Db| db.received.load().await.unwrap().rows;
    let (slow, failing) = (Db::new(), Db::new());
    let broker =
        |kind| numbered(20_000, 50).events().into_iter().map(|event| event.with_event_type(kind)).collect();
    for (db, kind) in [(&slow, "fine"), (&failing, "reject")] {
        let consumer =
            db.consumer(&broker(kind)).on(obey).backlog(2000).hard_backlog(9000).hard_backlog_bytes(1 << 20);
        consumer.run_until(sleep(5 * SECOND)).await.unwrap();
    }
    assert!(
        (1000..=3000).contains(&rows(&slow).await) && slow.effects().len() > 3000,
        "{}",
        rows(&slow).await
    );
    assert_eq!(rows(&failing).await, 9000);
}

#[tokio::test(start_paused = true)]
async fn a_message_with_no_id_is_dead_until_it_is_retried() {
    let db = Db::new();
    let named = |id| event(Arrival::no_id(), id).with_header("Their-Id", id);
    let broker = MemoryBroker::from_iter([named("a"), named("a"), event("", "b")]);
    let run = async || {
        db.consumer(&broker).id_header("their-id").on(obey).run_until_empty(pending()).await.unwrap()
    };
    assert!(run().await && db.effects() == ["a"] && db.dead().len() == 1);
    assert!(db.received.retry(&db.dead()[0]) && run().await && db.effects().len() == 2);
}

#[tokio::test(start_paused = true)]
async fn delivery_with_no_broker_keeps_the_order_key_and_one_consumer_does_not_stop_another() {
    let (store, [quick, stuck]) = (MemoryStore::new(), [Db::new(), Db::new()]);
    let message = |n: usize| {
        Message::new("t", "").key(n.to_string()).order_key("one").event_type(if n == 1 {
            "fail"
        } else {
            "fine"
        })
    };
    let ids: Vec<_> = (0..3).map(|n| store.enqueue(message(n)).unwrap().to_string()).collect();
    Relay::new(store, Intake::new([&quick, &stuck].map(|db| db.received.clone())))
        .run_until_empty(pending())
        .await
        .unwrap();
    let consumer = |db: &Db| Consumer::new(db.received.clone(), db.clone()).max_attempts(1);
    let anything = async |tx: &mut Tx, event: Event| obey(tx, event.with_event_type("fine")).await;
    consumer(&stuck).on(obey).run_until_empty(pending()).await.unwrap();
    consumer(&quick).on(anything).run_until_empty(pending()).await.unwrap();
    assert_eq!((quick.effects(), &stuck.effects()[..]), (ids.clone(), &ids[..1]));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_handler_that_blocks_does_not_stop_the_lease() {
    let (db, broker, (release, released)) =
        (Db::new(), MemoryBroker::new(), std::sync::mpsc::channel::<()>());
    let (released, started) = (Arc::new(Mutex::new(released)), Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&started);
    let handler = async move |_: &mut Tx, _: Event| {
        sleep(SECOND / 20).await;
        counter.fetch_add(1, SeqCst);
        released.lock().unwrap().recv().map_err(BoxError::from)
    };
    let _running = tokio::spawn(db.consumer(&broker).on(handler).lease(SECOND / 2).run_until(pending()));
    broker.publish(&event(1, 1)).await.unwrap();
    // This thread is no worker, and uses none of the runtime's timers.
    let (store, began, mut renewals, mut last) = (db.received.store(), Instant::now(), 0, Duration::ZERO);
    while renewals < 5 {
        assert!(began.elapsed() < 60 * SECOND, "the lease is not renewed");
        let left = store.lease(None).await.unwrap().live.first().map_or(Duration::ZERO, |lease| lease.ttl);
        renewals += usize::from(started.load(SeqCst) > 0 && left > last);
        last = left;
        std::thread::sleep(SECOND / 100);
    }
    release.send(()).unwrap();
}

#[test]
fn an_inbox_without_batches_refuses_those_settings_at_once() {
    struct Plain(Db);

    #[async_trait]
    impl Inbox for Plain {
        type Transaction = Tx;

        async fn begin(&self, marker: &Marker<'_>) -> Result<Option<Tx>> {
            self.0.begin(marker).await
        }

        async fn commit(&self, transaction: Tx) -> Result<()> {
            self.0.commit(transaction).await
        }
    }

    let consumer = || Consumer::new(Db::new().received, Plain(Db::new())).on(obey);
    consumer().check().unwrap();
    for refused in [consumer().batch(2), consumer().isolation(txoutbox_core::inbox::Isolation::Serializable)]
    {
        assert!(refused.check().unwrap_err().to_string().contains("no batches"));
    }
}
