//! The conformance suite for [`Received`], and for what a consumer asks of an [`Inbox`].

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use txoutbox_core::admin::Gap;
use txoutbox_core::consumer::{Arrival, Fingerprint, Received};
use txoutbox_core::inbox::Work;
use txoutbox_core::store::{Change, Lease, Read, Readiness, Scope, Shards};
use txoutbox_core::{Consumer, ErrorKind, Event, Inbox};

use crate::arrivals::{batch, fresh, ids, keyed};
use crate::helpers::PATIENCE;
use crate::{eventually, links, skipped};

const HOUR: Duration = Duration::from_secs(3600);

/// Checks that `received`, which gives the rows of any consumer, keeps the [`Received`] contract, and that
/// `inbox` has their markers. It uses consumers whose names start with `check`.
///
/// # Panics
/// At the first breach.
pub async fn check_received<R: Received + 'static, I: Inbox<Transaction: 'static> + 'static>(
    received: impl Fn(&str) -> R,
    inbox: I,
) {
    rows_come_back_intact(&received("check ' é \\")).await;
    repeats_are_left_out(&received("check"), &received("CHECK "), &inbox).await;
    a_batch_needs_the_position_that_it_expects(&received("check-positions")).await;
    the_first_claim_stays(&received("check-claims"), &received("check-other-claims")).await;
    failures_hold_their_keys(&received("check-failures"), &received("check-beside")).await;
    leases_are_the_consumers_own(&received("check-leases"), &received("check-other-leases")).await;
    overlapping_batches_keep_their_order(&received("check-overlap")).await;
    links::early_events_wait_until_admitted(&received("check-early"), &received("check-other-early")).await;
    links::a_look_finds_what_meets_a_link(&received("check-look"), &received("check-other-look")).await;
    skipped::rows_wait_apart_until_a_copy_comes(&received("check-skipped"), &received("check-other-skipped"))
        .await;
    skipped::a_lease_keeps_its_role(&received("check-roles")).await;
    a_consumer_handles_them(received("check-handling"), inbox).await;
}

async fn rows_come_back_intact(received: &impl Received) {
    let odd = "'\"\\ \n\u{1}é😀%_{}";
    let long = "é".repeat(127);
    let events = [
        Event::new(odd, odd)
            .with_key(odd)
            .with_event_type(odd)
            .with_header(odd, odd)
            .with_payload(Vec::from_iter(0..=255)),
        Event::new(&long, &long).with_key(&long).with_event_type(&long).with_payload(vec![7; 3 << 20]),
        Event::new("null", "null").with_key("").with_event_type("").with_payload(""),
        Event::new("tombstone", "t"),
        Event::new("NULL", " a, b ")
            .with_key("NULL")
            .with_header("after", "a tombstone")
            .with_payload("last"),
    ];
    received.try_writing().await.unwrap();
    received.insert(&batch(events.clone())).await.unwrap();
    received.insert(&batch([Arrival::from(keyed("damaged", "k")).unreadable("the reason")])).await.unwrap();
    let rows = fresh(received).await;
    let expected: Vec<_> = events.iter().cloned().map(Ok).chain([Err("the reason".to_owned())]).collect();
    assert!(rows.iter().map(|row| &row.event).eq(&expected), "rows come back intact and in order: {rows:?}");
    let keys = rows.iter().map(|row| row.order_key.as_ref().map(|key| key.as_bytes().len()));
    assert_eq!(
        Vec::from_iter(keys),
        [Some(odd.len()), Some(254), Some(0), None, Some(4), Some(1)],
        "an empty key is a key"
    );
    for id in [odd, "NULL"] {
        received.mark(&[id]).await.unwrap();
        assert_eq!(received.applied(&[id, "null"]).await.unwrap(), [id]);
    }
}

async fn repeats_are_left_out<I: Inbox>(received: &impl Received, other: &impl Received, inbox: &I) {
    let work = |ids| Work::new(received.consumer(), ids, PATIENCE);
    let transactions = inbox.transactions().expect("the inbox has batches");
    let both = transactions.begin_work(&work(&["done", "too"]), None).await.unwrap().expect("both are new");
    inbox.commit(both).await.unwrap();
    let repeat = transactions.begin_work(&work(&["new", "too"]), None).await.unwrap();
    assert!(repeat.is_none(), "a batch with a repeat does not begin");
    assert!(inbox.once(received.consumer(), "once", async |_| Ok::<_, &str>(())).await.unwrap().is_applied());
    let mut applied = received.applied(&["done", "DONE", "done ", "new", "once"]).await.unwrap();
    applied.sort();
    assert_eq!(applied, ["done", "once"], "ids are bytes, and a batch that did not begin leaves no marker");

    let mut first = batch(["a", "done", "A", "a", "a ", "once"].map(|id| keyed(id, "k")));
    first.set_position("stream", "6");
    received.insert(&first).await.unwrap();
    received.insert(&batch(["a", "b"].map(|id| keyed(id, "k")))).await.unwrap();
    assert_eq!(ids(&fresh(received).await), ["a", "A", "a ", "b"], "what has a row or a marker is left out");
    assert_eq!(received.positions().await.unwrap()["stream"], "6", "a position lasts until the next");

    assert_eq!(
        (other.positions().await.unwrap().len(), fresh(other).await.len()),
        (0, 0),
        "consumers share nothing"
    );
    other.insert(&first).await.unwrap();
    assert_eq!(ids(&fresh(other).await), ["a", "done", "A", "a ", "once"], "nor do they share markers");
}

async fn a_batch_needs_the_position_that_it_expects(received: &impl Received) {
    let long = "'é\\".repeat(256);
    let moving = |id, moves: &[(&str, &str, &str)]| {
        let mut batch = batch([keyed(id, "k")]);
        moves.iter().for_each(|&(stream, from, to)| batch.replace_position(stream, from, to));
        batch
    };
    received.insert(&moving("1", &[("a", "", "1"), ("b", "", &long)])).await.unwrap();
    for stale in [("b", "", "2"), ("b", "another", "2"), ("absent", "1", "2")] {
        let error = received.insert(&moving("stale", &[("a", "1", "2"), stale])).await.unwrap_err();
        assert_ne!(error.kind(), ErrorKind::Unavailable, "a stale batch is no outage");
    }
    received.insert(&moving("2", &[("a", "1", "3"), ("b", &long, "3"), ("c", "", "3")])).await.unwrap();
    assert_eq!(ids(&fresh(received).await), ["1", "2"], "a stale batch stores nothing");
    let positions = received.positions().await.unwrap();
    assert_eq!(positions, ["a", "b", "c"].map(|stream| (stream.to_owned(), "3".to_owned())).into());

    let gap = Gap::new("1".into(), "é'".into(), "é'".into(), SystemTime::now());
    for _ in 0..2 {
        received.record_gap(&gap).await.expect("a gap can be recorded twice");
    }
}

async fn the_first_claim_stays(received: &impl Received, other: &impl Received) {
    let first = Fingerprint { topic: i64::MIN, contents: i64::MAX };
    let second = Fingerprint { topic: 1, contents: -1 };
    assert!(!received.history().await.unwrap().has_had_events);
    received.insert(&batch([keyed("row", "k")])).await.unwrap();
    assert!(received.history().await.unwrap().has_had_events, "a row counts as an event");
    received.mark(&["marker"]).await.unwrap();
    received.claim(&[("a", first), ("marker", first), ("row", first), ("é'", first)]).await.unwrap();
    received.claim(&[("A", second), ("a", second)]).await.unwrap();
    let all = ["A", "a", "marker", "row", "é'", "none"];
    let expected = [("A", second), ("a", first), ("é'", first)].map(|(id, claim)| (id.to_owned(), claim));
    assert_eq!(
        received.claims(&all).await.unwrap(),
        expected.into(),
        "an id with a row or a marker gets none"
    );
    assert!(other.claims(&all).await.unwrap().is_empty(), "consumers share no claims");

    other.mark(&["marker"]).await.unwrap();
    let history = other.history().await.unwrap();
    assert!(history.has_had_events && history.markers_expired_before.is_none());
}

async fn failures_hold_their_keys(received: &impl Received, other: &impl Received) {
    let store = received.store();
    let read = Read::new(Shards::ALL, 100);
    received.insert(&batch(["a1", "a2", "b1", "b2", "c1"].map(|id| keyed(id, &id[..1])))).await.unwrap();
    let all = &["a1", "b1", "b2", "c1"][..];
    let some = &["b2", "c1"][..];
    for (ids, runs) in [(all, 2), (all, 2), (all, 2), (some, 0), (&["b2"], 3)] {
        received.record_runs(ids, runs).await.unwrap();
    }
    let rows = fresh(received).await;
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.unfinished_runs)), [2, 0, 2, 1, 0]);
    let retry = |after, counted| Change::Retry { after, counted, error: "é".to_owned() };
    let park = Change::Park { due: false };
    let dead = Change::Dead { hold: true, error: "no".to_owned() };
    let changes = [retry(Duration::from_millis(1), true), park.clone(), dead];
    store.settle(&Vec::from_iter(rows.iter().map(|row| row.reference).zip(changes))).await.unwrap();
    store.settle(&[(rows[0].reference, Change::Published)]).await.unwrap();
    let load = received.load().await.unwrap();
    assert_eq!(
        [load.rows, load.bytes, load.runnable_rows, load.runnable_bytes],
        [5, 25, 1, 5],
        "held rows cannot run"
    );
    assert_eq!(
        Vec::from_iter(fresh(received).await.iter().map(|row| row.readiness)),
        [Readiness::Held, Readiness::Ready]
    );

    other.insert(&batch([keyed("b9", "b")])).await.unwrap();
    assert_eq!(fresh(other).await[0].readiness, Readiness::Ready, "a key is held for its own consumer");
    let mut due = Vec::new();
    eventually("the retry is due", async || {
        assert!(other.store().due(&read).await.unwrap().is_empty());
        due = store.due(&read).await.unwrap();
        !due.is_empty()
    })
    .await;
    assert_eq!(
        (ids(&due), due[0].attempts, due[0].unfinished_runs),
        (vec!["a1", "a2"], 1, 1),
        "a counted failure leaves a suspect"
    );
    store.settle(&[(due[0].reference, retry(Duration::ZERO, false))]).await.unwrap();
    let due = store.due(&read).await.unwrap();
    assert_eq!((due[0].attempts, due[0].unfinished_runs), (1, 0), "an outage clears it");

    store
        .settle(&[
            (due[0].reference, Change::Published),
            (rows[4].reference, Change::Published),
            (rows[3].reference, park),
        ])
        .await
        .unwrap();
    store.unblock(&Scope::Shards(Shards::ALL)).await.unwrap();
    let due = store.due(&read).await.unwrap();
    assert_eq!(
        (ids(&due), store.is_drained().await.unwrap()),
        (vec!["a2"], false),
        "a sweep releases the next row"
    );
    store.settle(&[(due[0].reference, Change::Published)]).await.unwrap();
    assert_eq!(
        (received.load().await.unwrap().rows, store.is_drained().await.unwrap()),
        (2, true),
        "a handled row is deleted"
    );
}

async fn leases_are_the_consumers_own(received: &impl Received, other: &impl Received) {
    let store = received.store();
    let some = Shards::from_bits(1 << 63 | 1);
    store.lease(Some(&Lease::new("left", Shards::NONE, Duration::ZERO))).await.unwrap();
    assert_eq!(store.lease(Some(&Lease::new("dies", some, HOUR))).await.unwrap().abandoned, Shards::NONE);
    assert!(other.store().lease(None).await.unwrap().live.is_empty(), "a lease is its consumer's own");
    store.lease(Some(&Lease::new("dies", some, Duration::from_millis(1)))).await.unwrap();
    eventually("the lease expires", async || store.lease(None).await.unwrap().live.is_empty()).await;
    assert_eq!(
        store.lease(None).await.unwrap().abandoned,
        some,
        "a lease that expires with shards is abandoned"
    );
}

/// As an old and a new receiver do after a rebalance.
async fn overlapping_batches_keep_their_order(received: &impl Received) {
    for start in (0..2000).step_by(200) {
        let runs = [200, 100, 150].map(|length| batch((start..start + length).map(|id| keyed(id, "k"))));
        join_all(runs.iter().map(|run| received.insert(run))).await.into_iter().for_each(Result::unwrap);
    }
    let rows = fresh(received).await;
    assert!(
        ids(&rows).into_iter().eq((0..2000).map(|id| id.to_string())),
        "batches of one stream take turns"
    );
}

async fn a_consumer_handles_them<I: Inbox<Transaction: 'static> + 'static>(
    received: impl Received + 'static,
    inbox: I,
) {
    let received = Arc::new(received);
    let handled = Arc::new(Mutex::new(Vec::new()));
    received.insert(&batch((0..60).map(|id| keyed(id, &(id % 3).to_string())))).await.unwrap();
    let seen = Arc::clone(&handled);
    let consumer =
        Consumer::new(Arc::clone(&received), inbox).backoff(Duration::from_millis(1), HOUR).batch(4);
    let consumer = consumer.on(async move |_: &mut I::Transaction, event: Event| {
        if event.id() == "7" && event.attempt() < 3 {
            return Err("not yet");
        }
        seen.lock().unwrap().push(event.id().parse::<usize>().unwrap());
        Ok(())
    });
    assert!(consumer.run_until_empty(tokio::time::sleep(PATIENCE)).await.unwrap(), "a consumer drains it");
    // An event runs again if another of its batch fails, and its last run is the one that commits.
    let runs = handled.lock().unwrap().clone();
    let last_runs = runs.iter().enumerate().filter(|&(at, id)| !runs[at + 1..].contains(id));
    let mut handled: Vec<_> = last_runs.map(|(_, &id)| id).collect();
    handled.sort_by_key(|id| id % 3);
    assert!(
        handled.into_iter().eq((0..3).flat_map(|key| (key..60).step_by(3))),
        "each key is handled in order"
    );
    let ids: Vec<_> = (0..60).map(|id| id.to_string()).collect();
    assert_eq!(received.applied(&Vec::from_iter(ids.iter().map(String::as_str))).await.unwrap().len(), 60);
}
