//! The in-memory adapters, the router and the helpers.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use txoutbox_core::consumer::{Batch, Lookup, Offset, Source, Stream, Streams, Subscription};
use txoutbox_core::memory::{
    MemoryBroker, MemoryInbox, MemoryPublisher, MemorySource, MemoryStore, MemoryTransaction,
};
use txoutbox_core::{Event, Message, Publisher, Router};
use txoutbox_testkit::{
    Case, HostileBroker, RawMessage, assert_enqueued, check_hostile_source, check_inbox, check_late_commit,
    check_publisher, check_received, check_source, check_store, consume, drain, enqueued,
};

#[tokio::test]
async fn the_store_conforms() {
    let store = MemoryStore::new();
    check_store(store.clone(), async |messages| drop(store.begin(messages).unwrap().commit().unwrap())).await;
}

#[tokio::test]
async fn the_store_finds_a_late_commit() {
    let store = MemoryStore::new();
    check_late_commit(
        store.clone(),
        async |messages| store.begin(messages).unwrap(),
        async |transaction| drop(transaction.commit().unwrap()),
    )
    .await;
}

#[tokio::test]
async fn the_publisher_conforms_behind_a_router() {
    let publisher = MemoryPublisher::new();
    let elsewhere = MemoryPublisher::new();
    let mut seen = 0;
    let router = Router::new().route(["a*", ">"], elsewhere.clone()).route(["topic"], publisher.clone());
    check_publisher(router, "topic", async || {
        let events = publisher.events().split_off(seen);
        seen += events.len();
        events
    })
    .await;
    assert_eq!(elsewhere.events().len(), 5);
}

#[tokio::test]
async fn the_inbox_conforms() {
    let inbox = MemoryInbox::<Vec<String>>::new();
    let count = async |name: &str| inbox.state().await.iter().filter(|done| *done == name).count();
    check_inbox(inbox.clone(), async |transaction, name| transaction.push(name.to_owned()), count).await;
}

#[tokio::test]
async fn the_helpers_see_and_drain_what_was_enqueued() {
    let store = MemoryStore::new();
    store.enqueue(Message::new("orders", "paid").key("42")).unwrap();
    let event = assert_enqueued(&store, "orders", |event| event.key() == Some("42")).await;
    assert_eq!(drain(store.clone()).await, [event]);
    assert_eq!(enqueued(&store).await, []);
}

#[tokio::test]
#[should_panic(expected = "no matching event")]
async fn assert_enqueued_fails_without_a_match() {
    let _ = assert_enqueued(&MemoryStore::new(), "orders", |_| true).await;
}

#[tokio::test]
async fn the_received_rows_conform() {
    let inbox = MemoryInbox::<()>::new();
    check_received(|name| inbox.received(name), inbox.clone()).await;
}

#[tokio::test]
async fn the_source_conforms() {
    let broker = MemoryBroker::new();
    check_source(async || broker.source(), broker.clone(), "topic").await;
}

#[tokio::test]
async fn a_consumer_runs_to_its_end_with_no_broker() {
    async fn add(total: &mut MemoryTransaction<u32>, event: Event) -> txoutbox_core::Result<()> {
        **total += event.json::<u32>()?;
        Ok(())
    }
    let inbox = MemoryInbox::new();
    let letters = MemoryPublisher::new();
    let consumer =
        inbox.consumer("sum").on(add).death_hook(txoutbox_core::DeadLetters::new(letters.clone(), "dead"));
    let dead = consume(consumer, ["1", "poison", "2"].map(|payload| Message::new("t", payload))).await;
    assert_eq!((dead.len(), dead[0].0.payload().unwrap(), letters.events().len()), (1, &"poison".into(), 1));
    assert_eq!((inbox.state().await, inbox.received("sum").dead().len()), (3, 1));
}

/// Forgets a message as it yields it, so what a dying process holds is lost.
struct Hasty {
    broker: MemoryBroker,
}

#[txoutbox_core::async_trait]
impl Source for Hasty {
    async fn receive(&mut self, _: &Subscription) -> txoutbox_core::Result<Batch> {
        let mut batch = Batch::new();
        self.broker.events().into_iter().for_each(|event| batch.push("queue", event));
        self.broker.trim(0);
        Ok(batch)
    }

    async fn acknowledge(&mut self) -> txoutbox_core::Result<()> {
        Ok(())
    }

    async fn close(&mut self) {}

    async fn is_drained(&mut self, _: &Subscription) -> txoutbox_core::Result<bool> {
        Ok(self.broker.events().is_empty())
    }
}

#[tokio::test]
#[should_panic(expected = "with messages waiting is not drained")]
async fn a_source_that_acknowledges_too_soon_does_not_conform() {
    let broker = MemoryBroker::new();
    check_source(async || Hasty { broker: broker.clone() }, broker.clone(), "topic").await;
}

/// Each topic is a log in memory, read by a source of its own.
#[derive(Clone, Default)]
struct Logs {
    topics: Arc<Mutex<HashMap<String, MemoryBroker>>>,
    /// The source claims that no message can be looked up.
    is_blind: bool,
}

impl Logs {
    fn log(&self, topic: &str) -> MemoryBroker {
        self.topics.lock().entry(topic.to_owned()).or_default().clone()
    }
}

impl HostileBroker for Logs {
    fn excuse(&self, case: Case) -> Option<&'static str> {
        match case {
            Case::Restored => None,
            _ if self.is_blind => Some("one breach is enough"),
            Case::TopicAddedAtLatest => Some("it is always read from its start"),
            Case::MissingTopic => Some("it is never missing"),
            _ => None,
        }
    }

    async fn sources(&self, topics: &[&str], _: bool) -> Vec<Box<dyn Source>> {
        let boxed = |source| if self.is_blind { Box::new(Blind(source)) as _ } else { Box::new(source) as _ };
        topics.iter().map(|topic| boxed(self.log(topic).source())).collect()
    }

    async fn create(&self, _: &str) {}

    async fn send(&self, topic: &str, messages: &[RawMessage]) {
        for RawMessage { id, key, payload, .. } in messages {
            let event = Event::new(id.as_ref().unwrap_or(payload), topic).with_key(key);
            self.log(topic).publish(&event.with_payload(payload.clone())).await.unwrap();
        }
    }

    async fn send_unreadable(&self, topic: &str) {
        self.log(topic).publish(&Event::new("", topic).with_key("odd")).await.unwrap();
    }

    async fn trim(&self, topic: &str) {
        self.log(topic).trim(0);
    }

    async fn delete(&self, topic: &str) {
        self.log(topic).restore(0);
    }

    async fn restore_after(&self, topic: &str, meanwhile: impl Future<Output = ()>) {
        let kept = self.log(topic).events().len();
        meanwhile.await;
        self.log(topic).restore(kept);
    }
}

struct Blind(MemorySource);

#[txoutbox_core::async_trait]
impl Source for Blind {
    async fn receive(&mut self, subscription: &Subscription) -> txoutbox_core::Result<Batch> {
        self.0.receive(subscription).await
    }

    async fn acknowledge(&mut self) -> txoutbox_core::Result<()> {
        Ok(())
    }

    async fn close(&mut self) {}

    fn streams(&mut self) -> Option<&mut dyn Streams> {
        Some(self)
    }
}

#[txoutbox_core::async_trait]
impl Streams for Blind {
    async fn survey(&mut self, subscription: &Subscription) -> txoutbox_core::Result<Vec<Stream>> {
        self.0.survey(subscription).await
    }

    async fn assign(&mut self, stream: &str, from: Option<&Offset>) -> txoutbox_core::Result<()> {
        self.0.assign(stream, from).await
    }

    async fn message_before(&mut self, _: &str, _: &Offset) -> txoutbox_core::Result<Lookup> {
        Ok(Lookup::Removed)
    }

    async fn offset_at(&mut self, stream: &str, time: SystemTime) -> txoutbox_core::Result<Offset> {
        self.0.offset_at(stream, time).await
    }
}

#[tokio::test]
async fn the_source_survives_a_hostile_broker() {
    check_hostile_source(Logs::default()).await;
}

#[tokio::test(start_paused = true)]
#[should_panic(expected = "in the case Restored")]
async fn a_source_that_cannot_look_at_a_message_does_not_survive() {
    check_hostile_source(Logs { is_blind: true, ..Logs::default() }).await;
}
