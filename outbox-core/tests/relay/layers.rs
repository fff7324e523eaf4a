//! Layers, before a publisher and before a handler.

use std::sync::{Arc, Mutex};

use tokio::time::sleep;
use txoutbox_core::layer::{CloudEvents, time_header};
use txoutbox_core::memory::{MemoryBroker, MemoryInbox, MemoryPublisher, MemoryStore, MemoryTransaction};
use txoutbox_core::publisher::Limits;
use txoutbox_core::publisher::Outcomes;
use txoutbox_core::{BoxError, Event, Layered, Message, PublishError, Publisher, Relay, async_trait};

use crate::behaviour::{NEVER, SECOND, fill};

fn number(event: &Event) -> usize {
    event.json().unwrap()
}

/// Takes at most three of a run, and notes the size of each call.
#[derive(Default)]
struct Sizes {
    accepted: MemoryPublisher,
    batches: Mutex<Vec<usize>>,
    runs: Mutex<Vec<usize>>,
}

#[async_trait]
impl Publisher for Sizes {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        self.accepted.publish(event).await
    }

    fn publish_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        self.batches.lock().unwrap().push(events.len());
        self.accepted.publish_batch(events)
    }

    fn limits(&self, _topic: &str) -> Limits {
        Limits::default().with_run(100)
    }

    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        assert!(events.iter().all(|event| event.topic() == events[0].topic()));
        self.runs.lock().unwrap().push(events.len());
        for event in events.iter().take(3) {
            self.publish(event).await?;
        }
        Ok(events.len().min(3))
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_stays_one_and_a_slow_event_holds_up_no_other() {
    let store = MemoryStore::new();
    let broker = Arc::new(Sizes::default());
    fill(&store, "t", 200, 200);
    let slow_for_one = async |event: Event| {
        if number(&event) == 7 {
            sleep(NEVER).await;
        }
        Ok(Some(event))
    };
    let publisher = Layered::new(Arc::clone(&broker)).layer(slow_for_one).layer(time_header);
    Relay::new(store.clone(), publisher).run_until(sleep(SECOND)).await.unwrap();
    assert_eq!(*broker.batches.lock().unwrap(), [199]);
    assert_eq!(Vec::from_iter(store.unsent().iter().map(number)), [7]);
    assert!(broker.accepted.events().iter().all(|event| event.header(Event::TIME_HEADER).is_some()));
}

#[tokio::test(start_paused = true)]
async fn runs_keep_their_order_through_drops_failures_and_new_topics() {
    for seed in 0..40 {
        let store = MemoryStore::new();
        let broker = Arc::new(Sizes::default());
        fill(&store, "t", 300, 1);
        let fate = move |n: usize| fastrand::Rng::with_seed(seed * 1000 + n as u64).u8(..20);
        let layer = move |event: Event| async move {
            match fate(number(&event)) {
                0..4 => Ok(None),
                4 => Ok(Some(event.with_topic("other"))),
                5 if event.attempt() == 1 => Err(PublishError::failed("not yet")),
                _ => Ok(Some(event)),
            }
        };
        let relay = Relay::new(store, Layered::new(Arc::clone(&broker)).layer(layer)).window(64);
        assert!(relay.run_until_empty(sleep(NEVER)).await.unwrap());
        let sent = Vec::from_iter(broker.accepted.events().iter().map(number));
        assert_eq!(sent, Vec::from_iter((0..300).filter(|&n| fate(n) >= 4)), "seed {seed}");
        assert!(broker.runs.lock().unwrap().iter().any(|&length| length > 3), "seed {seed} had no run");
    }
}

#[tokio::test(start_paused = true)]
async fn a_layer_that_panics_or_changes_the_id_fails_only_its_event() {
    let store = MemoryStore::new();
    let broker = MemoryPublisher::new();
    fill(&store, "t", 3, 3);
    let faulty = async |event: Event| match number(&event) {
        0 => std::panic::resume_unwind(Box::new("a bug")),
        1 => Ok(Some(event.with_id("another"))),
        _ => Ok(Some(event)),
    };
    let relay = Relay::new(store.clone(), Layered::new(broker.clone()).layer(faulty)).max_attempts(1);
    relay.run_until_empty(sleep(NEVER)).await.unwrap();
    assert_eq!((store.dead().len(), broker.events().len()), (2, 1));
}

type Seen = MemoryTransaction<Vec<Event>>;

async fn keep(seen: &mut Seen, events: Vec<Event>) -> Result<(), BoxError> {
    seen.extend(events);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_consumers_layer_changes_drops_and_waits_out_an_outage() {
    let events = (0..60)
        .map(|n| Event::new(n.to_string(), "t").with_key((n % 3).to_string()).with_payload(n.to_string()));
    let inbox = MemoryInbox::new();
    let up_at = tokio::time::Instant::now() + 100 * SECOND;
    let layer = move |event: Event| async move {
        match number(&event) {
            30 if tokio::time::Instant::now() < up_at => {
                Err(PublishError::unavailable("the key service is down"))
            }
            n if n % 10 == 9 => Ok(None),
            _ => Ok(Some(event.with_header("opened", "yes"))),
        }
    };
    let consumer =
        inbox.consumer("c").from(MemoryBroker::from_iter(events).source()).layer(layer).on_batch(keep);
    assert!(consumer.batch(10).max_attempts(1).run_until_empty(sleep(NEVER)).await.unwrap());
    let seen = inbox.state().await;
    assert!(seen.iter().all(|event| event.header("opened").is_some()));
    for key in 0..3 {
        let of_key = seen.iter().map(number).filter(|n| n % 3 == key);
        assert!(of_key.eq((key..60).step_by(3).filter(|n| n % 10 != 9)));
    }
}

#[tokio::test(start_paused = true)]
async fn cloudevents_are_known_by_their_source_and_id() {
    let foreign = |place: &str, source: &str| {
        let attributes = [
            ("specversion", "1.0"),
            ("id", "1"),
            ("source", source),
            ("type", "a%20b"),
            ("partitionkey", "k"),
        ];
        Event::from_wire(
            "t",
            attributes.map(|(name, value)| (format!("Ce-{name}"), value.to_owned())),
            Some(place),
        )
        .unwrap()
    };
    // The last two have their `id` as the broker's own message id too.
    let places = [("p0", "/a"), ("p1", "/a"), ("1", "/b"), ("1", "/c")];
    let broker = MemoryBroker::from_iter(places.map(|(place, source)| foreign(place, source)));
    let store = MemoryStore::new();
    let ours = store.enqueue(Message::new("t", "").key("k")).unwrap().to_string();
    let publisher = Layered::new(broker.clone()).layer(CloudEvents::kafka("/shop").unwrap());
    Relay::new(store, publisher).run_until_empty(sleep(NEVER)).await.unwrap();

    let inbox = MemoryInbox::new();
    inbox.consumer("c").from(broker.source()).on_batch(keep).run_until_empty(sleep(NEVER)).await.unwrap();
    let seen = inbox.state().await;
    let seen = Vec::from_iter(
        seen.iter().map(|event| (event.id(), event.event_type().unwrap(), event.key().unwrap())),
    );
    assert_eq!(seen, [("/a 1", "a b", "k"), ("/b 1", "a b", "k"), ("/c 1", "a b", "k"), (&*ours, "t", "k")]);
    assert!(CloudEvents::http("my shop").is_err());
}

#[tokio::test(start_paused = true)]
async fn structured_cloudevents_are_known_by_their_source_and_id_too() {
    let structured = |source: &str| {
        let headers = [("Content-Type".to_owned(), "application/cloudevents+json; charset=utf-8".to_owned())];
        Event::from_wire("t", headers, Some("1"))
            .unwrap()
            .with_key("k")
            .with_payload(format!(r#"{{"id": "1", "source": "{source}"}}"#))
    };
    let broker = MemoryBroker::from_iter(["/a", "/b", "/a"].map(structured));
    let inbox = MemoryInbox::new();
    inbox.consumer("c").from(broker.source()).on_batch(keep).run_until_empty(sleep(NEVER)).await.unwrap();
    assert_eq!(Vec::from_iter(inbox.state().await.iter().map(Event::id)), ["/a 1", "/b 1"]);
}

#[tokio::test(start_paused = true)]
async fn a_cloudevent_has_its_type_and_key_in_every_mode_and_binding() {
    let attributes =
        |id| [("specversion", "1.0"), ("id", id), ("source", "/a"), ("type", "Paid"), ("partitionkey", "é")];
    let binary = |prefix: &'static str| {
        let headers = attributes(prefix).map(|(name, value)| (format!("{prefix}{name}"), value.to_owned()));
        Event::from_wire("t", headers, Some("1")).unwrap()
    };
    let body = serde_json::json!(std::collections::BTreeMap::from(attributes("structured"))).to_string();
    let content_type = [("content-type".to_owned(), "application/cloudevents+json".to_owned())];
    let structured = Event::from_wire("t", content_type, Some("1")).unwrap().with_payload(body);
    let prefixes = ["ce_", "ce-", "cloudEvents_", "cloudEvents:"];
    let broker = MemoryBroker::from_iter(prefixes.map(binary).into_iter().chain([structured]));
    let inbox = MemoryInbox::new();
    inbox.consumer("c").from(broker.source()).on_batch(keep).run_until_empty(sleep(NEVER)).await.unwrap();
    let events = inbox.state().await;
    let ids = prefixes.into_iter().chain(["structured"]).map(|id| format!("/a {id}"));
    assert_eq!(Vec::from_iter(events.iter().map(Event::id)), Vec::from_iter(ids));
    assert!(events.iter().all(|event| event.event_type() == Some("Paid") && event.key() == Some("é")));
}

#[tokio::test(start_paused = true)]
async fn an_amqp_cloudevent_that_was_marked_under_its_message_id_is_a_repeat() {
    let event = |id: &str| {
        let headers = [("specversion", "1.0"), ("id", id), ("source", "/a")];
        let headers = headers.map(|(name, value)| (format!("cloudEvents_{name}"), value.to_owned()));
        Event::from_wire("t", headers, Some(&format!("message {id}"))).unwrap()
    };
    let broker = MemoryBroker::from_iter(["1", "2"].map(event));
    let inbox = MemoryInbox::new();
    txoutbox_core::consumer::Received::mark(&inbox.received("c"), &["message 1"]).await.unwrap();
    inbox.consumer("c").from(broker.source()).on_batch(keep).run_until_empty(sleep(NEVER)).await.unwrap();
    assert_eq!(Vec::from_iter(inbox.state().await.iter().map(Event::id)), ["/a 2"]);
}
