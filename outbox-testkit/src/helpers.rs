//! For the tests of applications.

use std::sync::mpsc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use txoutbox_core::memory::{MemoryBroker, MemoryPublisher};
use txoutbox_core::store::{Read, Shards};
use txoutbox_core::{BoxError, Consumer, Event, Inbox, Message, PublishError, Relay, Store, testing};

/// Long enough for a busy machine. It only bounds how long a failure takes.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// Waits until `condition` holds.
///
/// # Panics
/// If it does not within two minutes.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !condition().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        sleep((began.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(250))).await;
    }
}

/// The committed events that no relay has touched yet, in enqueue order. It changes nothing.
///
/// # Panics
/// If the store fails, or a row cannot be read.
pub async fn enqueued(store: &impl Store) -> Vec<Event> {
    let rows = store.fresh(&Read::new(Shards::ALL, 100_000)).await.expect("the store can be read");
    rows.into_iter().map(|row| row.event.expect("the row can be read")).collect()
}

/// The first [`enqueued`] event on `topic` that `matches`.
///
/// # Panics
/// If there is none, with a list of those that there are.
pub async fn assert_enqueued(store: &impl Store, topic: &str, matches: impl Fn(&Event) -> bool) -> Event {
    let events = enqueued(store).await;
    let found = events.iter().find(|event| event.topic() == topic && matches(event)).cloned();
    found.unwrap_or_else(|| panic!("no matching event is enqueued on {topic:?}; the outbox has {events:#?}"))
}

/// Publishes everything that is due into memory, and returns it.
///
/// # Panics
/// If the relay fails, or takes over two minutes.
pub async fn drain(store: impl Store + 'static) -> Vec<Event> {
    let publisher = MemoryPublisher::new();
    let drained = Relay::new(store, publisher.clone()).retention(None).run_until_empty(sleep(PATIENCE)).await;
    assert!(drained.expect("the relay runs"), "the outbox did not drain");
    publisher.events()
}

/// Gives these messages to a consumer, and runs it until each is handled, dead or held. Any failure
/// makes an event dead at once, also an outage or a type that has no handler and is not ignored. It returns the dead events, each with its error.
///
/// # Panics
/// If a message is past a limit, or the consumer fails or takes over two minutes.
pub async fn consume<I: Inbox<Transaction: 'static> + 'static>(
    consumer: Consumer<I>,
    messages: impl IntoIterator<Item = Message>,
) -> Vec<(Event, PublishError)> {
    let events = messages
        .into_iter()
        .map(|message| message.into_row().expect("the message is within the limits").event);
    let (died, dead) = mpsc::channel();
    let hook = move |event, error| std::future::ready(died.send((event, error)).map_err(BoxError::from));
    let consumer = testing::strict(consumer.from(MemoryBroker::from_iter(events).source()).death_hook(hook));
    assert!(
        consumer.run_until_empty(sleep(PATIENCE)).await.expect("the consumer runs"),
        "the consumer did not finish"
    );
    dead.try_iter().collect()
}
