//! The conformance suite for an [`Admin`].

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use txoutbox_core::admin::{Filter, Repair, State};
use txoutbox_core::store::{Change, Lease, Read, Shards};
use txoutbox_core::{Admin, Message, Store, Uuid};

use crate::{drain, eventually};

const HOUR: Duration = Duration::from_secs(3600);

/// The rows, whose event ids are their places here.
const ROWS: [(&str, &str, State); 7] = [
    ("a", "sent", State::Published),
    ("a", "dead", State::Dead),
    ("a", "dead", State::Held),
    ("b", "failing", State::Failing),
    ("b", "delayed", State::Scheduled),
    ("b", "fresh", State::Pending),
    ("b", "erased", State::Pending),
];

fn id(place: usize) -> Uuid {
    Uuid::from_u128(place as u128)
}

/// Checks that the [`Store::admin`] of `store`, which is empty and keeps published rows, keeps the [`Admin`]
/// contract. `enqueue` commits messages to it in one transaction.
///
/// # Panics
/// At the first breach.
pub async fn check_admin(store: impl Store + 'static, enqueue: impl AsyncFn(Vec<Message>)) {
    let store = Arc::new(store);
    let admin = store.admin().expect("the store has an admin");
    let message = |(place, (topic, key, state)): (usize, (&str, &str, _))| {
        let message = Message::new(topic, place.to_string()).key(key).event_id(id(place));
        if state == State::Scheduled { message.deliver_after(HOUR) } else { message }
    };
    enqueue(ROWS.into_iter().enumerate().map(message).collect()).await;
    let read = Read::new(Shards::ALL, 100);
    eventually("the rows are visible", async || store.fresh(&read).await.unwrap().len() == ROWS.len()).await;
    let changes = [
        Change::Published,
        Change::Dead { hold: true, error: "refused".to_owned() },
        Change::Park { due: false },
        Change::Retry { after: HOUR, counted: true, error: "busy".to_owned() },
        Change::Park { due: true },
    ];
    let rows = store.fresh(&read).await.unwrap();
    store.settle(&rows.iter().map(|row| row.reference).zip(changes).collect::<Vec<_>>()).await.unwrap();

    status_counts_every_state(&*store, admin).await;
    lists_filter_and_page(admin).await;
    repairs_touch_only_their_rows(admin, async || {
        let mut places: Vec<_> =
            drain(Arc::clone(&store)).await.iter().map(|event| place(event.id())).collect();
        places.sort_by_key(|&place| ROWS[place].1);
        places
    })
    .await;
}

fn place(event_id: &str) -> usize {
    event_id.parse::<Uuid>().expect("the event id is kept").as_u128() as usize
}

async fn listed(admin: &dyn Admin, filter: Filter) -> Vec<usize> {
    admin.list(&filter, None, 100).await.unwrap().iter().map(|entry| place(&entry.event_id)).collect()
}

async fn status_counts_every_state(store: &impl Store, admin: &dyn Admin) {
    store.lease(Some(&Lease::new("relay", Shards::from_bits(1), HOUR))).await.unwrap();
    for _ in 0..2 {
        admin.set_paused("idle", true).await.unwrap();
    }
    let status = admin.status().await.unwrap();
    let all = status.backlog;
    assert_eq!(
        (all.pending, all.held, all.scheduled, all.dead),
        (4, 1, 1, 1),
        "pending, held, scheduled and dead"
    );
    let mut topics: Vec<_> =
        status.topics.iter().map(|one| (&*one.topic, one.backlog.pending, one.paused)).collect();
    topics.sort_unstable();
    assert_eq!(topics, [("a", 1, false), ("b", 3, false), ("idle", 0, true)]);
    assert_eq!(Vec::from_iter(status.relays.iter().map(|relay| (&*relay.id, relay.shards))), [("relay", 1)]);
    assert_eq!(store.lease(None).await.unwrap().paused_topics, ["idle"], "relays hear of a pause");
    admin.set_paused("idle", false).await.unwrap();
    assert!(
        store
            .lease(Some(&Lease::new("relay", Shards::NONE, Duration::ZERO)))
            .await
            .unwrap()
            .paused_topics
            .is_empty()
    );
}

async fn lists_filter_and_page(admin: &dyn Admin) {
    let all = Filter::default;
    let soon = SystemTime::now() + HOUR / 2;
    let entries = admin.list(&all(), None, 100).await.unwrap();
    assert_eq!(
        Vec::from_iter(entries.iter().rev().map(|entry| entry.state)),
        ROWS.map(|row| row.2),
        "newest first"
    );
    assert_eq!(
        (entries[5].held, entries[5].attempts, entries[5].last_error.as_deref()),
        (1, 1, Some("refused"))
    );
    let page = admin.list(&all(), Some(entries[1].id), 2).await.unwrap();
    assert_eq!(
        Vec::from_iter(page.iter().map(|entry| place(&entry.event_id))),
        [4, 3],
        "a page starts below `before`"
    );
    for (filter, expected) in [
        (all().topic("a"), &[2, 1, 0][..]),
        (all().key("dead").states(&[State::Held, State::Published]), &[2]),
        (all().states(&[State::Pending]), &[6, 5, 3, 2]),
        (all().topic("a").until(soon), &[2, 1, 0]),
        (all().since(soon), &[]),
        (all().key("DEAD"), &[]),
        (Filter::events([id(0), id(4)]), &[4, 0]),
        (Filter::events([]), &[]),
    ] {
        assert_eq!(
            listed(admin, filter.clone()).await,
            expected,
            "a filter selects exactly its rows: {filter:?}"
        );
    }
    assert_eq!(admin.event(id(3)).await.unwrap().unwrap().payload().unwrap(), "3");
    assert_eq!(admin.event(Uuid::max()).await.unwrap(), None);
}

async fn repairs_touch_only_their_rows(admin: &dyn Admin, drain: impl AsyncFn() -> Vec<usize>) {
    let all = Filter::default;
    for (repair, filter, rows) in [
        (Repair::Discard, all().topic("b"), 0),
        (Repair::Discard, all().key("erased").states(State::ALL), 1),
        (Repair::Replay, all().topic("b"), 0),
        (Repair::Retry, all(), 2),
        (Repair::Replay, all(), 1),
    ] {
        assert_eq!(
            admin.preview(repair, &filter).await.unwrap(),
            rows,
            "a preview of {repair:?} counts its rows"
        );
        assert_eq!(
            admin.repair(repair, &filter, &|_| ()).await.unwrap(),
            rows,
            "{repair:?} changes only its rows"
        );
    }
    assert_eq!(drain().await, [1, 2, 3, 5, 0], "repaired rows are sent, each key in order");
    assert_eq!(admin.cleanup(HOUR, &|_| ()).await.unwrap(), 0, "cleanup spares what has not expired");
    eventually("cleanup has deleted the published rows", async || {
        admin.cleanup(Duration::ZERO, &|_| ()).await.unwrap();
        listed(admin, all().states(&[State::Published])).await.is_empty()
    })
    .await;
    assert_eq!(listed(admin, all()).await, [4], "cleanup spares what is not published");
}
