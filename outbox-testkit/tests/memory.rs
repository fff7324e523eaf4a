//! The in-memory adapters, the router and the helpers.

use txoutbox_core::consumer::{Batch, Source, Subscription};
use txoutbox_core::memory::{MemoryBroker, MemoryInbox, MemoryPublisher, MemoryStore, MemoryTransaction};
use txoutbox_core::{Event, Message, Router};
use txoutbox_testkit::{
    assert_enqueued, check_inbox, check_late_commit, check_publisher, check_received, check_source,
    check_store, consume, drain, enqueued,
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

/// Acknowledges as it receives, so what a dying process holds is lost.
struct Hasty(txoutbox_core::memory::MemorySource);

#[txoutbox_core::async_trait]
impl Source for Hasty {
    async fn receive(&mut self, subscription: &Subscription) -> txoutbox_core::Result<Batch> {
        let batch = self.0.receive(subscription).await;
        self.0.acknowledge().await.and(batch)
    }

    async fn acknowledge(&mut self) -> txoutbox_core::Result<()> {
        Ok(())
    }

    async fn close(&mut self) {}

    async fn is_drained(&mut self, subscription: &Subscription) -> txoutbox_core::Result<bool> {
        self.0.is_drained(subscription).await
    }
}

#[tokio::test]
#[should_panic(expected = "with messages waiting is not drained")]
async fn a_source_that_acknowledges_too_soon_does_not_conform() {
    let broker = MemoryBroker::new();
    check_source(async || Hasty(broker.source()), broker.clone(), "topic").await;
}
