//! The conformance suite for a [`Publisher`].

use std::collections::HashMap;
use std::sync::Arc;

use futures::{FutureExt, StreamExt};
use tokio::time::{sleep, timeout};
use txoutbox_core::memory::MemoryStore;
use txoutbox_core::publisher::FailureClass;
use txoutbox_core::{Event, Message, PublishError, Publisher, Relay, Uuid, limits};

use crate::eventually;
use crate::helpers::PATIENCE;

fn event(topic: &str) -> Event {
    Event::new(Uuid::now_v7().to_string(), topic)
}

async fn outcomes(publisher: &impl Publisher, events: &[Event]) -> Vec<Result<(), PublishError>> {
    let reported = timeout(PATIENCE, publisher.publish_batch(events.to_vec()).collect::<Vec<_>>()).await;
    let mut reported = reported.expect("a batch ends");
    reported.sort_by_key(|(position, _)| *position);
    assert!(reported.iter().map(|(position, _)| *position).eq(0..events.len()), "each event has one outcome");
    reported.into_iter().map(|(_, outcome)| outcome).collect()
}

/// Checks that whatever `publisher` is given either arrives intact or is rejected with a reason.
///
/// `topic` exists at the broker, and keeps the order of a key. `receive` returns the events that have
/// arrived there since its last call, which may be none.
///
/// # Panics
/// At the first breach.
pub async fn check_publisher(
    publisher: impl Publisher + 'static,
    topic: &str,
    mut receive: impl AsyncFnMut() -> Vec<Event>,
) {
    let publisher = Arc::new(publisher);
    let plain = || event(topic).with_payload("text");
    let must_arrive = vec![
        plain().with_key("order-42").with_event_type("OrderPaid").with_header("content-type", "text/plain"),
        event(topic),
        event(topic).with_payload(""),
        event(topic).with_payload(Vec::from_iter(0..=255)),
        event(topic).with_payload("line\r\nbreaks, \0 and é😀\u{ffff}"),
        event(topic).with_payload("x".repeat(200_000)),
        plain().with_key("k".repeat(limits::TEXT_BYTES)),
        plain().with_key(" é😀%20 \r\n"),
        plain().with_key(""),
        (0..40).fold(plain(), |event, n| event.with_header(format!("h{n}"), n.to_string())),
        plain().with_header("empty", "").with_header("accented", "é"),
    ];
    let awkward_headers = [
        ("x", "a\r\nInjected: 1"),
        ("x", " padded "),
        ("a b:é", "1"),
        ("", "1"),
        ("CC", "elsewhere"),
        ("Nats-Expected-Stream", "other"),
        ("AWS.reserved", "1"),
        ("event-key", "forged"),
        ("outbox-extra", "{"),
    ];
    let mut may_be_rejected: Vec<_> =
        awkward_headers.iter().map(|&(name, value)| plain().with_header(name, value)).collect();
    may_be_rejected.extend([
        plain().with_header("n".repeat(300), "1"),
        plain().with_header("long", "é".repeat(limits::HEADER_BYTES / 2 - 10)),
        plain().with_event_type("two\nlines"),
        event(topic).with_payload(vec![7; limits::PAYLOAD_BYTES]),
    ]);

    // In one batch, so that a bad message has batch mates to harm.
    let batch = [&may_be_rejected[..], &must_arrive[1..]].concat();
    publisher.publish(&must_arrive[0]).await.expect("a plain event is acknowledged");
    let mut expected = vec![must_arrive[0].clone()];
    for (position, (event, outcome)) in batch.iter().zip(outcomes(&publisher, &batch).await).enumerate() {
        match outcome {
            Ok(()) => expected.push(event.clone()),
            Err(error) if position < may_be_rejected.len() && error.class() == FailureClass::Rejected => {
                assert!(!error.to_string().is_empty(), "a rejection has a reason");
            }
            Err(error) => panic!("{event:?} was refused: {error:?}"),
        }
    }
    let mut arrived = HashMap::new();
    eventually("every acknowledged event has arrived", async || {
        arrived.extend(receive().await.into_iter().map(|event| (event.id().to_owned(), event)));
        expected.iter().all(|event| arrived.contains_key(event.id()))
    })
    .await;
    assert_eq!(arrived.len(), expected.len(), "a rejected event does not arrive");
    for sent in &expected {
        let got = &arrived[sent.id()];
        let fields = |event: &'_ Event| {
            (event.topic().to_owned(), event.key().map(str::to_owned), event.event_type().map(str::to_owned))
        };
        assert_eq!(fields(got), fields(sent));
        assert!(got.payload() == sent.payload(), "the payload of {sent:?} arrived changed");
        assert!(
            sent.headers().iter().all(|(name, value)| got.header(name) == Some(value)),
            "{sent:?} arrived as {got:?}"
        );
    }

    // No topic may panic it or hang it, and nor may a cancellation.
    let topics = ["a b", "a.*", ">", "a..b", "a\r\nb", "é", "$JS.API.INFO", &"t".repeat(limits::TEXT_BYTES)];
    for outcome in outcomes(&publisher, &topics.map(|topic| event(topic).with_payload("x"))).await {
        assert!(
            !outcome.as_ref().is_err_and(|error| error.class() == FailureClass::Unavailable),
            "{outcome:?}"
        );
    }
    drop(publisher.publish(&plain()).now_or_never());

    let store = MemoryStore::new();
    for n in 0..600 {
        store
            .enqueue(Message::new(topic, format!("{:03}", n / 30)).key(format!("ordered-{}", n % 30)))
            .unwrap();
    }
    assert!(Relay::new(store, publisher).max_attempts(1).run_until_empty(sleep(PATIENCE)).await.unwrap());
    let mut by_key = HashMap::<_, Vec<_>>::new();
    eventually("the relayed events have arrived", async || {
        for event in
            receive().await.iter().filter(|event| event.key().is_some_and(|key| key.starts_with("ordered-")))
        {
            by_key.entry(event.key().map(str::to_owned)).or_default().push(event.payload().cloned());
        }
        by_key.values().map(Vec::len).sum::<usize>() >= 600
    })
    .await;
    assert!(
        by_key.values().all(|payloads| payloads.len() == 20 && payloads.is_sorted()),
        "keys arrive once and in order"
    );
}

/// Checks the classes of failures. `publisher`'s broker has `topic`, and has no `missing_topic`.
/// Nothing listens where `unreachable` points.
///
/// # Panics
/// At the first breach.
pub async fn check_publisher_failures(
    publisher: impl Publisher,
    topic: &str,
    missing_topic: &str,
    unreachable: impl Publisher,
) {
    let class = |outcome: &Result<(), PublishError>| outcome.as_ref().err().map(PublishError::class);
    let batch: Vec<_> =
        [topic, missing_topic].iter().cycle().take(40).map(|topic| event(topic).with_payload("x")).collect();
    for (event, outcome) in batch.iter().zip(outcomes(&publisher, &batch).await) {
        assert_eq!(
            class(&outcome),
            (event.topic() == missing_topic).then_some(FailureClass::Failed),
            "{outcome:?}"
        );
    }
    for outcome in outcomes(&unreachable, &batch[..4]).await {
        assert_eq!(class(&outcome), Some(FailureClass::Unavailable), "{outcome:?}");
    }
    assert!(publisher.ping().await.is_none_or(|answer| answer.is_ok()));
    assert!(unreachable.ping().await.is_none_or(|answer| answer.is_err()));
}
