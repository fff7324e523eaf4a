//! Hooks, dead letters and expiry.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use tokio::time::{Instant, sleep};
use txoutbox_core::consumer::{Arrival, Batch, Received};
use txoutbox_core::memory::{MemoryInbox, MemoryPublisher, MemoryStore, MemoryTransaction};
use txoutbox_core::store::{Change, Read, Shards};
use txoutbox_core::{BoxError, DeadLetters, Event, Message, PublishError, Relay, Store};

use crate::behaviour::{Broker, NEVER, SECOND, fill, quick, within};

#[tokio::test(start_paused = true)]
async fn a_message_is_dead_only_once_the_hook_has_heard() {
    let store = MemoryStore::new();
    let heard = Arc::new(Mutex::new(Vec::new()));
    fill(&store, "rejected", 50, 50);
    fill(&store, "failing", 5, 5);
    fill(&store, "fine", 5, 5);
    let broker = Broker::new(|event| match event.topic() {
        "rejected" => (SECOND, Err(PublishError::rejected("too large"))),
        "failing" => (SECOND, Err(PublishError::failed("a 500"))),
        _ => quick(),
    });
    let began = Instant::now();
    let log = Arc::clone(&heard);
    let watched = store.clone();
    let hook = move |event: Event, error: PublishError| {
        let log = Arc::clone(&log);
        let was_dead = watched.dead().contains(&event);
        async move {
            match began.elapsed().as_secs() {
                0..20 => return Err::<_, BoxError>("the pager is down".into()),
                20..40 => sleep(NEVER).await,
                _ => log.lock().unwrap().push((error.to_string(), event.attempt(), was_dead)),
            }
            Ok(())
        }
    };
    let relay = Relay::new(store.clone(), broker).max_attempts(3).death_hook(hook);
    assert!(relay.run_until_empty(sleep(NEVER)).await.unwrap());
    let mut heard = heard.lock().unwrap().clone();
    heard.sort();
    let expected = [vec![("a 500".to_owned(), 3, false); 5], vec![("too large".to_owned(), 1, false); 50]];
    assert_eq!((heard, store.dead().len()), (expected.concat(), 55));
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_that_is_rejected_too_goes_without_its_contents() {
    let store = MemoryStore::new();
    store.enqueue(Message::new("orders", "bad").partition(5)).unwrap();
    store.enqueue(Message::new("orders", "far too large")).unwrap();
    let broker = Broker::new(|event| match event.topic() {
        "dead" if event.size() < 300 && event.payload().unwrap().len() < 10 => quick(),
        _ => (SECOND, Err(PublishError::rejected("no"))),
    });
    let relay =
        Relay::new(store.clone(), broker.clone()).death_hook(DeadLetters::new(broker.clone(), "dead"));
    assert!(relay.run_until_empty(sleep(NEVER)).await.unwrap());
    assert_eq!((store.dead().len(), broker.accepted("dead")), (2, 2));
    let letters = Vec::from_iter(
        broker.tries().into_iter().map(|(_, event)| event).filter(|event| event.topic() == "dead"),
    );
    for letter in &letters {
        let headers = ["outbox-dead-topic", "outbox-dead-error", Event::PARTITION_HEADER]
            .map(|name| letter.header(name));
        assert_eq!(headers, [Some("orders"), Some("no"), None]);
    }
    assert_eq!(letters.iter().filter(|letter| letter.header("outbox-dead-stripped").is_some()).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_consumers_hook_hears_of_a_failing_handler_and_of_what_cannot_be_read() {
    let inbox = MemoryInbox::new();
    let letters = MemoryPublisher::new();
    let mut batch = Batch::new();
    batch.push("s", Arrival::from(Event::new("damaged", "t")).unreadable("its header is damaged"));
    ["poison", "fine"].into_iter().for_each(|id| batch.push("s", Event::new(id, "t")));
    inbox.received("c").insert(&batch).await.unwrap();
    let handler = async |total: &mut MemoryTransaction<u32>, event: Event| {
        **total += 1;
        if event.id() == "fine" { Ok(()) } else { Err("no") }
    };
    let consumer =
        inbox.consumer("c").on(handler).max_attempts(2).death_hook(DeadLetters::new(letters.clone(), "dead"));
    assert!(consumer.run_until_empty(sleep(NEVER)).await.unwrap());
    let letters = letters.events();
    let heard =
        Vec::from_iter(letters.iter().map(|event| {
            (event.header("outbox-dead-id").unwrap(), event.header("outbox-dead-error").unwrap())
        }));
    assert_eq!(
        (heard, inbox.state().await),
        (vec![("damaged", "its header is damaged"), ("poison", "no")], 1)
    );
}

#[tokio::test(start_paused = true)]
async fn an_expired_message_is_dead_and_does_not_hold_its_key() {
    let store = MemoryStore::new();
    let broker = MemoryPublisher::new();
    let now = SystemTime::now();
    let in_a_day = now + 86_400 * SECOND;
    for (payload, expiry) in [("first", in_a_day), ("stale", now - SECOND), ("last", in_a_day)] {
        store.enqueue(Message::new("t", payload).key("k").expires_at(expiry)).unwrap();
    }
    store.enqueue(Message::new("t", "unclear").key("other").header("Outbox-Expires-At", "soon")).unwrap();
    store.enqueue(Message::new("t", "held").key("other")).unwrap();
    let expiries = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&expiries);
    let hook = move |_: Event, error: PublishError| {
        log.lock().unwrap().push(error.is_expiry());
        std::future::ready(Ok(()))
    };
    Relay::new(store.clone(), broker.clone()).death_hook(hook).run_until_empty(sleep(NEVER)).await.unwrap();
    let payloads =
        |events: Vec<Event>| Vec::from_iter(events.iter().map(|event| event.payload().unwrap().clone()));
    assert_eq!(payloads(broker.events()), ["first", "last"]);
    assert_eq!(payloads(store.dead()), ["stale", "unclear"]);
    assert_eq!(payloads(store.unsent()), ["held"]);
    assert_eq!(expiries.lock().unwrap().iter().filter(|&&is_expiry| is_expiry).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_backlog_that_expires_in_an_outage_does_not_keep_its_topic_paused() {
    let store = MemoryStore::new();
    let up_at = Instant::now() + 10 * SECOND;
    let broker = Broker::new(move |_| match Instant::now() < up_at {
        true => (SECOND / 100, Err(PublishError::unavailable("down"))),
        false => quick(),
    });
    let discarded = Vec::from_iter((0..5).map(|_| store.enqueue(Message::new("t", "")).unwrap()));
    let outage = async {
        sleep(5 * SECOND).await;
        for n in 0..2000 {
            let stale = Message::new("t", "").key(n.to_string()).expires_at(SystemTime::UNIX_EPOCH);
            store.enqueue(stale).unwrap();
        }
        discarded.iter().for_each(|&id| assert!(store.discard(id)));
        store.enqueue(Message::new("t", "wanted")).unwrap();
        sleep(15 * SECOND).await;
    };
    Relay::new(store.clone(), broker.clone()).run_until(outage).await.unwrap();
    assert_eq!((store.dead().len(), broker.accepted("t")), (2000, 1));
}

#[tokio::test(start_paused = true)]
async fn a_hook_may_outlast_the_publish_timeout() {
    let store = MemoryStore::new();
    fill(&store, "t", 3, 3);
    let broker = Broker::new(|_| (SECOND / 2, Err(PublishError::rejected("no"))));
    let slow = async |_: Event, _: PublishError| {
        sleep(5 * SECOND).await;
        Ok(())
    };
    let relay = Relay::new(store.clone(), broker.clone()).publish_timeout(SECOND).death_hook(slow);
    assert!(relay.run_until_empty(sleep(60 * SECOND)).await.unwrap());
    assert_eq!((store.dead().len(), broker.tries().len()), (3, 3));
}

#[tokio::test]
async fn a_replay_that_has_expired_since_stays_published() {
    let store = MemoryStore::new();
    let broker = MemoryPublisher::new();
    let expiry = SystemTime::now() + SECOND;
    let id = store.enqueue(Message::new("t", "").expires_at(expiry)).unwrap();
    let read = store.fresh(&Read::new(Shards::ALL, 1)).await.unwrap();
    store.settle(&[(read[0].reference, Change::Published)]).await.unwrap();
    assert!(store.send_again(id));
    within(10 * SECOND, || SystemTime::now() > expiry).await;
    assert!(Relay::new(store.clone(), broker.clone()).run_until_empty(sleep(NEVER)).await.unwrap());
    assert_eq!([store.dead(), store.unsent(), broker.events()], [[], [], []]);
}
