//! What a service's author writes: kinds, handlers, limits and the runner.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use txoutbox::consumer::Input;
use txoutbox::memory::{MemoryBroker, MemoryInbox, MemoryPublisher, MemoryStore, MemoryTransaction};
use txoutbox::{
    Enqueue, Event, HandlerError, Kind, Message, RateLimit, Relay, Result, Router, Service, State,
};
use txoutbox_core as txoutbox;
use txoutbox_testkit::{World, consume};

const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Kind)]
#[kind(topic = "orders", key = order)]
struct Placed {
    order: u32,
}

#[derive(Debug, PartialEq, Serialize, Deserialize, Kind)]
#[kind(topic = "payments", key = order)]
#[serde(rename_all = "snake_case")]
enum Payment {
    Charged {
        order: u32,
        cents: u64,
    },
    #[kind(type = "PaymentRequested")]
    Requested(Placed),
    #[kind(unordered)]
    DayClosed,
}

#[derive(Debug, PartialEq, Serialize, Deserialize, Kind)]
#[kind(topic = "payments", unordered)]
#[serde(tag = "is")]
enum Tagged {
    Opened,
    Closed,
}

fn event_of<K: Kind + Serialize>(value: &K) -> Event {
    Message::of(value).unwrap().into_row().unwrap().event
}

#[test]
fn each_variant_is_a_type_whose_payload_is_its_fields() {
    for (value, event_type, key, payload) in [
        (Payment::Charged { order: 1, cents: 2 }, "Charged", Some("1"), r#"{"order":1,"cents":2}"#),
        (Payment::Requested(Placed { order: 3 }), "PaymentRequested", Some("3"), r#"{"order":3}"#),
        (Payment::DayClosed, "DayClosed", None, "null"),
    ] {
        let event = event_of(&value);
        assert_eq!(
            (event.event_type(), event.key(), &event.payload().unwrap()[..]),
            (Some(event_type), key, payload.as_bytes())
        );
        assert_eq!(Payment::read(&event).unwrap(), value);
    }
    let wrong =
        event_of(&Payment::Charged { order: 1, cents: 2 }).with_payload(r#"{"order":1,"cents":"secret"}"#);
    assert!(
        Payment::read(&wrong).unwrap_err().to_string().ends_with("at `cents`, invalid type, expected u64")
    );

    assert_eq!(Tagged::read(&event_of(&Tagged::Closed)).unwrap(), Tagged::Closed);
    assert!(Tagged::read(&event_of(&Tagged::Closed).with_event_type("Opened")).is_err());
}

type Tx = MemoryTransaction<Vec<u32>>;
type Calls = Arc<Mutex<Vec<Instant>>>;

async fn note(orders: &mut Tx, placed: Placed) -> Result<()> {
    orders.push(placed.order);
    Ok(())
}

async fn request_payment(
    tx: &mut Tx,
    State(store): State<MemoryStore>,
    event: Event,
    placed: Placed,
) -> Result<()> {
    assert_eq!(event.event_type(), Some("Placed"));
    sleep(SECOND).await;
    Enqueue::enqueue(&store, tx, Message::of(&Payment::Requested(placed))?).await.map(drop)
}

async fn call_provider(State(calls): State<Calls>, _: Payment) -> Result<()> {
    calls.lock().unwrap().push(Instant::now());
    Ok(())
}

async fn down(_: &mut Tx, _: Placed) -> Result<(), HandlerError> {
    Err(HandlerError::unavailable("the provider is down"))
}

fn placed(orders: std::ops::Range<u32>) -> impl Iterator<Item = Message> {
    orders.map(|order| Message::of(&Placed { order }).unwrap())
}

fn charged(orders: std::ops::Range<u32>) -> impl Iterator<Item = Message> {
    orders.map(|order| Message::of(&Payment::Charged { order, cents: 1 }).unwrap())
}

fn broker_with(messages: impl Iterator<Item = Message>) -> MemoryBroker {
    messages.map(|message| message.into_row().unwrap().event).collect()
}

#[test]
fn a_consumer_that_cannot_work_says_why_before_it_runs() {
    let consumer = || MemoryInbox::new().consumer("c");
    let limit = RateLimit::new(1, SECOND).unwrap();
    for (consumer, fault) in [
        (consumer().on(request_payment).with_state(7), "MemoryStore>; give one of that type to `with_state`"),
        (consumer().on(note).ignore(["Placed"]), "Placed has a handler, and is ignored"),
        (consumer().rate_limit(limit).on(note), "must follow the handler"),
    ] {
        let error = consumer.check().unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
    assert!(RateLimit::new(0, SECOND).is_err() && RateLimit::new(1, Duration::ZERO).is_err());
}

#[tokio::test(start_paused = true)]
async fn consume_reports_an_outage_and_a_forgotten_handler() {
    let consumer = MemoryInbox::new().consumer("c").on(down).ignore(["DayClosed"]);
    let closed = Message::of(&Payment::DayClosed).unwrap();
    let dead = consume(consumer, placed(0..200).chain(charged(200..201)).chain([closed])).await;
    let with = |text| dead.iter().filter(|(_, error)| error.to_string().contains(text)).count();
    assert_eq!([dead.len(), with("is down"), with("no handler takes")], [201, 200, 1]);
}

#[tokio::test(start_paused = true)]
async fn an_event_that_expires_behind_another_is_dead_and_holds_no_key() {
    let (inbox, store) = (MemoryInbox::new(), MemoryStore::new());
    let order = || placed(0..1).next().unwrap();
    let messages = [order(), order().expires_at(txoutbox::now() + SECOND / 2), order()];
    let consumer = inbox.consumer("c").on(request_payment).with_state(store.clone()).batch(10);
    let dead = consume(consumer, messages).await;
    assert!(matches!(&dead[..], [(_, error)] if error.is_expiry()), "{dead:?}");
    assert_eq!(store.unsent().len(), 2);
}

/// At 10 a second, none may follow another by less than a tenth of a second, and they must not take much longer.
fn assert_paced(calls: &Calls, count: usize) {
    let calls = calls.lock().unwrap();
    assert_eq!(calls.len(), count);
    assert!(calls.is_sorted_by(|earlier, later| *later - *earlier >= SECOND / 10));
    assert!(calls[count - 1] - calls[0] < SECOND * count as u32 / 8, "{:?}", calls[count - 1] - calls[0]);
}

#[tokio::test(start_paused = true)]
async fn a_handlers_rate_limit_counts_nothing_and_delays_no_other() {
    let (inbox, calls) = (MemoryInbox::new(), Calls::default());
    let broker = broker_with(charged(0..300).chain(placed(300..600)));
    let consumer = inbox.consumer("c").from(broker.source()).with_state(calls.clone()).max_attempts(1);
    let consumer = consumer.on_call(call_provider).rate_limit(RateLimit::new(10, SECOND).unwrap()).on(note);
    let (drained, early) =
        tokio::join!(consumer.drain(), async { (sleep(SECOND).await, inbox.state().await).1 });
    drained.unwrap();
    assert_eq!(early.len(), 300);
    assert_paced(&calls, 300);
}

#[tokio::test(start_paused = true)]
async fn a_routes_rate_limit_counts_nothing_and_delays_no_other() {
    let (store, others, calls) = (MemoryStore::new(), MemoryPublisher::new(), Calls::default());
    store.begin(charged(0..300).chain(placed(300..600))).unwrap().commit().unwrap();
    let noted = calls.clone();
    let provider = txoutbox::Layered::new(MemoryPublisher::new()).layer(move |event: Event| {
        noted.lock().unwrap().push(Instant::now());
        std::future::ready(Ok(Some(event)))
    });
    let limited = RateLimit::new(10, SECOND).unwrap().in_front_of(provider);
    let relay = Relay::new(store, Router::new().route(["payments"], limited).route(["*"], others.clone()));
    let (drained, early) =
        tokio::join!(relay.max_attempts(1).drain(), async { (sleep(SECOND).await, others.events()).1 });
    drained.unwrap();
    assert_eq!(early.len(), 300);
    assert_paced(&calls, 300);
}

#[tokio::test(start_paused = true)]
async fn a_service_sends_what_its_last_handler_enqueues_and_stops_when_a_part_fails() {
    let (inbox, store, broker) = (MemoryInbox::new(), MemoryStore::new(), broker_with(placed(0..1)));
    let relay = || Relay::new(store.clone(), broker.clone()).poll_interval(60 * SECOND);
    let consumer = inbox.consumer("c").from(broker.source().topic("orders")).on(request_payment);
    let service = Service::new().relay(relay()).consumer(consumer.with_state(store.clone()));
    service.run_until(sleep(SECOND * 3 / 4)).await.unwrap();
    assert_eq!(broker.events().last().unwrap().event_type(), Some("PaymentRequested"));

    let broken = Service::new().relay(relay()).consumer(inbox.consumer("no handler"));
    assert!(broken.run_until(std::future::pending()).await.unwrap_err().to_string().contains("no handler"));
}

#[tokio::test]
async fn a_world_comes_to_rest_beside_an_outage() {
    let inbox = MemoryInbox::new();
    let mut world = World::new();
    world.deploy("orders", |broker| {
        Service::new().consumer(inbox.consumer("c").from(broker.source()).on(down))
    });
    for message in placed(0..50) {
        world.publish(message).await;
    }
    world.settle().await;
    assert!(!world.failing().await.is_empty());
    world.deploy("orders", |broker| {
        Service::new().consumer(inbox.consumer("c").from(broker.source()).on(note))
    });
    world.advance(60 * SECOND).await;
    assert_eq!(inbox.state().await.len(), 50);
}

#[tokio::test]
async fn a_long_advance_stops_where_a_message_is_due() {
    let (inbox, store, day) = (MemoryInbox::new(), MemoryStore::new(), 86_400 * SECOND);
    let mut world = World::new();
    world.deploy("orders", |broker| {
        let consumer = inbox.consumer("c").from(broker.source()).on(note);
        Service::new().relay(Relay::new(store.clone(), broker.clone())).consumer(consumer)
    });
    let reminder = placed(0..1).next().unwrap().deliver_after(14 * day);
    store.enqueue(reminder.expires_at(txoutbox::now() + 15 * day)).unwrap();
    world.advance(30 * day).await;
    assert_eq!(inbox.state().await, [0]);
}

#[tokio::test]
#[should_panic = "no handler took these"]
async fn a_world_fails_for_a_forgotten_handler() {
    let inbox = MemoryInbox::new();
    let mut world = World::new();
    world.deploy("orders", |broker| {
        Service::new().consumer(inbox.consumer("c").from(broker.source()).on(note))
    });
    world.publish(charged(0..1).next().unwrap()).await;
    world.settle().await;
}

#[tokio::test]
async fn faults_repeat_what_a_handler_does_outside_its_transaction() {
    let (inbox, calls) = (MemoryInbox::new(), Calls::default());
    let mut world = World::new().with_faults(7);
    world.deploy("all", |broker| {
        let consumer = inbox.consumer("c").from(broker.source()).with_state(calls.clone());
        Service::new().consumer(consumer.on(note).on_call(call_provider))
    });
    for message in placed(0..10).chain(charged(10..20)) {
        world.publish(message).await;
    }
    world.settle().await;
    assert_eq!(inbox.state().await.len(), 10);
    assert!(calls.lock().unwrap().len() > 10);
}
