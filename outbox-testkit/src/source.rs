//! The conformance suite for a [`Source`].

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use txoutbox_core::consumer::{Feed, Received, Subscription};
use txoutbox_core::memory::MemoryInbox;
use txoutbox_core::{Event, Publisher, Source, Uuid};

use crate::eventually;

const KEYS: usize = 5;
const EVENTS: usize = 150;

/// Checks that the sources that `open` makes keep the [`Source`] contract. They read `topic`, which is empty,
/// keeps each key in order, and is what `publisher` writes to.
///
/// # Panics
/// At the first breach.
pub async fn check_source<S: Source + 'static>(
    open: impl AsyncFn() -> S,
    publisher: impl Publisher,
    topic: &str,
) {
    let received = MemoryInbox::<()>::new().received(&format!("check-{}", Uuid::now_v7()));
    let subscription = Subscription::new(Arc::new(received.clone()), Duration::from_secs(3));
    let open = async || Feed::new(open().await, subscription.clone());
    let mut sent = Vec::new();
    let mut send = async |count| {
        for _ in 0..count {
            let number = sent.len();
            let event = Event::new(Uuid::now_v7().to_string(), topic);
            let event = event
                .with_key(format!("key é {}", number % KEYS))
                .with_event_type("Type")
                .with_header("number", number.to_string());
            let event = match number % 10 {
                1 => event,
                2 => event.with_payload(""),
                3 => event.with_payload(vec![0, 0xff, b'\r']).with_header("odd name:", " é\n"),
                _ => event.with_payload("payload"),
            };
            publisher.publish(&event).await.unwrap();
            sent.push(event);
        }
    };
    let take = async |source: &mut Feed, stores: bool| {
        let batch = source.receive().await.unwrap();
        if stores {
            received.insert(&batch).await.unwrap();
            source.acknowledge().await.unwrap();
        }
        batch.arrivals().len()
    };

    // Each of these leaves with a batch that it has not acknowledged, the second after some that it has.
    send(EVENTS / 3).await;
    for stores_first in [false, true] {
        let mut source = open().await;
        assert!(!source.is_drained().await.unwrap(), "a source with messages waiting is not drained");
        if stores_first {
            eventually("what was sent before the source began arrives", async || {
                take(&mut source, true).await > 0
            })
            .await;
            send(EVENTS / 3).await;
        }
        eventually("a batch arrives", async || take(&mut source, false).await > 0).await;
        source.keep_alive().await;
        source.close().await;
    }

    let mut source = open().await;
    send(EVENTS / 3).await;
    eventually("the source is drained", async || {
        source.keep_alive().await;
        take(&mut source, true).await == 0 && source.is_drained().await.unwrap()
    })
    .await;
    let stored = received.waiting();
    let ids: HashSet<_> = stored.iter().map(Event::id).collect();
    assert!(sent.iter().all(|event| ids.contains(event.id())), "what is not acknowledged comes again");
    assert!(by_key(&stored) == by_key(&sent), "each key's messages arrive intact, and first in their order");

    source.close().await;
    eventually("it is drained after it has joined again", async || {
        assert_eq!(take(&mut source, true).await, 0, "what is acknowledged does not come again");
        source.is_drained().await.unwrap()
    })
    .await;
    source.close().await;
}

fn by_key(events: &[Event]) -> BTreeMap<Option<&str>, Vec<&Event>> {
    let mut keys = BTreeMap::<_, Vec<_>>::new();
    events.iter().for_each(|event| keys.entry(event.key()).or_default().push(event));
    keys
}
