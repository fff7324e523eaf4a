//! A dead letter never stands in for its original.

use std::sync::Arc;
use std::time::SystemTime;

use tokio::time::sleep;
use txoutbox_core::memory::{MemoryBroker, MemoryInbox, MemoryPublisher, MemoryStore, MemoryTransaction};
use txoutbox_core::{
    DeadLetters, ErrorKind, Event, Intake, Layered, Message, PublishError, Publisher, Relay, Result, Router,
};

use crate::behaviour::{Broker, NEVER, SECOND, fill};

async fn note(seen: &mut MemoryTransaction<Vec<Event>>, event: Event) -> Result<()> {
    seen.push(event);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_consumer_of_both_topics_tells_the_letter_from_the_message() {
    let store = MemoryStore::new();
    let broker = MemoryBroker::new();
    let inbox = MemoryInbox::new();
    let message = Message::new("orders", "paid").event_type("OrderPaid").header("order", "42");
    let message = message.header("ce_specversion", "1.0").header("ce_id", "7").header("ce_source", "/shop");
    let id = store.enqueue(message.clone().expires_at(SystemTime::UNIX_EPOCH)).unwrap();
    let relay =
        || Relay::new(store.clone(), broker.clone()).death_hook(DeadLetters::new(broker.clone(), "dead"));
    relay().run_until_empty(sleep(NEVER)).await.unwrap();
    store.discard(id);
    store.enqueue(message.event_id(id)).unwrap();
    relay().run_until_empty(sleep(NEVER)).await.unwrap();

    let consumer = inbox.consumer("c").from(broker.source()).id_header("order").on(note);
    consumer.run_until_empty(sleep(NEVER)).await.unwrap();
    let seen = inbox.state().await;
    let of_type = |wanted| seen.iter().find(|event| event.event_type() == Some(wanted)).unwrap();
    let letter = of_type("outbox.dead-letter");
    assert_eq!((seen.len(), of_type("OrderPaid").id()), (2, "42"));
    assert_ne!(letter.id(), id.to_string());
    assert_eq!(letter.payload().unwrap(), "paid");
    assert_eq!(
        ["outbox-dead-id", "outbox-dead-type", "outbox-dead-ce_id", "ce_id", Event::EXPIRY_HEADER]
            .map(|name| letter.header(name)),
        [Some(&*id.to_string()), Some("OrderPaid"), Some("7"), None, None]
    );
}

#[tokio::test(start_paused = true)]
async fn each_consumers_letter_has_an_id_of_its_own_and_gets_no_letter_itself() {
    let broker = MemoryBroker::from_iter([Event::new("1", "orders")]);
    let inbox = MemoryInbox::new();
    let letters = MemoryPublisher::new();
    let refuse = async |_: &mut MemoryTransaction<()>, _: Event| Err("no");
    let run = async |name, broker: &MemoryBroker| {
        let consumer = inbox.consumer(name).from(broker.source()).on(refuse).max_attempts(1);
        consumer
            .death_hook(DeadLetters::new(letters.clone(), "dead"))
            .run_until_empty(sleep(NEVER))
            .await
            .unwrap()
    };
    assert!(run("billing", &broker).await && run("shipping", &broker).await);
    assert!(run("reader", &MemoryBroker::from_iter(letters.events())).await);
    let [first, second] = &letters.events()[..] else { panic!("{:?}", letters.events()) };
    assert_ne!(first.id(), second.id());
    assert_eq!(second.header("outbox-dead-consumer"), Some("shipping"));
    assert_eq!(inbox.received("reader").dead().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_message_dies_even_if_every_form_of_its_letter_is_rejected() {
    let store = MemoryStore::new();
    fill(&store, "t", 1, 1);
    let broker = Broker::new(|_| (SECOND, Err(PublishError::rejected("no"))));
    let relay = Relay::new(store.clone(), broker.clone()).death_hook(DeadLetters::new(broker, "dead"));
    assert!(relay.run_until_empty(sleep(60 * SECOND)).await.unwrap());
    assert_eq!(store.dead().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn another_consumers_letter_dies_with_no_copy() {
    let store = MemoryStore::new();
    let broker = MemoryPublisher::new();
    let others_letter = Message::new("dead.billing", "paid").event_type("outbox.dead-letter");
    store.enqueue(others_letter.expires_at(SystemTime::UNIX_EPOCH)).unwrap();
    let relay =
        Relay::new(store.clone(), broker.clone()).death_hook(DeadLetters::new(broker.clone(), "dead"));
    assert!(relay.run_until_empty(sleep(NEVER)).await.unwrap());
    assert_eq!(store.dead().len(), 1);
    assert_eq!(broker.events().len(), 0);
}

#[test]
fn letters_that_have_nowhere_else_to_go_are_refused() {
    let inbox = MemoryInbox::<Vec<Event>>::new();
    let to = |name| Intake::new([inbox.received(name)]);
    let is_refused = |router: Router| {
        let publisher: Arc<dyn Publisher> = Arc::new(Layered::new(router));
        let relay =
            Relay::new(MemoryStore::new(), publisher.clone()).death_hook(DeadLetters::new(publisher, "dead"));
        relay.check().is_err_and(|error| error.kind() == ErrorKind::Config)
    };
    assert!(is_refused(Router::new().route(["*"], to("billing"))));
    assert!(is_refused(Router::new().route(["orders", "dead"], to("billing"))));
    assert!(is_refused(Router::new().route(["orders"], to("billing")).route(["dead"], to("billing"))));
    assert!(!is_refused(Router::new().route(["dead"], to("morgue")).route(["*"], to("billing"))));
    assert!(!is_refused(Router::new().route(["dead"], MemoryPublisher::new()).route(["*"], to("billing"))));
    assert!(!is_refused(Router::new().route(["*"], MemoryPublisher::new())));

    let hook = |name| DeadLetters::new(to(name), "dead");
    assert!(inbox.consumer("billing").on(note).death_hook(hook("billing")).check().is_err());
    assert!(inbox.consumer("billing").forward(to("next")).death_hook(hook("next")).check().is_err());
    inbox.consumer("billing").on(note).death_hook(hook("morgue")).check().unwrap();
}
