//! The in-memory adapters, the router and the helpers.

use txoutbox_core::memory::{MemoryInbox, MemoryPublisher, MemoryStore};
use txoutbox_core::{Message, Router};
use txoutbox_testkit::{
    assert_enqueued, check_inbox, check_late_commit, check_publisher, check_store, drain, enqueued,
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
    let (publisher, elsewhere, mut seen) = (MemoryPublisher::new(), MemoryPublisher::new(), 0);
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
