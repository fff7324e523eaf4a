//! A reconciliation of the memory adapters.

use std::future::pending;
use std::time::{Duration, SystemTime};

use txoutbox_core::admin::Actor;
use txoutbox_core::consumer::Received;
use txoutbox_core::memory::{MemoryInbox, MemoryPublisher, MemoryStore};
use txoutbox_core::reconcile::Reconciliation;
use txoutbox_core::{Intake, Message, Publisher, Relay};

#[tokio::test(start_paused = true)]
async fn each_event_is_accounted_for_and_only_the_missing_one_is_replayed() {
    let (outbox, broker) = (MemoryStore::new(), MemoryPublisher::new());
    let received = MemoryInbox::<()>::new().received("shipping");
    for topic in ["orders", "orders", "orders", "orders", "orders", "invoices"] {
        outbox.enqueue(Message::new(topic, "")).unwrap();
    }
    Relay::new(outbox.clone(), broker.clone()).run_until_empty(pending()).await.unwrap();
    let events = Vec::from_iter(broker.events().into_iter().filter(|event| event.topic() == "orders"));
    Intake::new([received.clone()]).publish_run(&events[..2]).await.unwrap();
    assert!(received.discard(events[1].id()));
    received.mark(&[events[2].id()]).await.unwrap();
    received.skip(&[events[3].id()]).await.unwrap();

    let recent = Reconciliation::new(&outbox, &received).run(|_| Ok(()), &|_| ()).await.unwrap();
    assert_eq!((recent.checked(), recent.not_covered.recent, recent.not_covered.other_topics), (0, 5, 1));

    let mut missing = Vec::new();
    let all = Reconciliation::new(&outbox, &received).until(SystemTime::now() + Duration::from_secs(1));
    let summary = all
        .repair(Actor::new("on-call"))
        .run(
            |event| {
                missing.push(event.event_id.clone());
                Ok(())
            },
            &|_| (),
        )
        .await
        .unwrap();
    assert_eq!(
        [summary.waiting, summary.discarded, summary.applied, summary.skipped, summary.missing],
        [1; 5]
    );
    assert_eq!(missing, [events[4].id()]);
    assert_eq!(Vec::from_iter(outbox.unsent().iter().map(|event| event.id().to_owned())), missing);
}
