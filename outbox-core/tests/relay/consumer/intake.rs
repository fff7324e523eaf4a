//! One message, or one topic, does not stop the intake.

use std::collections::{BTreeMap, HashMap};
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::time::sleep;
use txoutbox_core::admin::Gap;
use txoutbox_core::consumer::{Batch, EarlyEvents, Fingerprint, History, Load, Received, SkippedLimits};
use txoutbox_core::memory::{MemoryBroker, MemoryInbox, MemoryReceived, MemoryTransaction};
use txoutbox_core::{Consumer, Error, ErrorKind, Event, PublishError, Result, Store, async_trait};

use crate::behaviour::{Broker, NEVER, SECOND, quick, within};

/// Refuses the events of type `Odd`, so many times.
#[derive(Clone)]
struct Refusing {
    received: MemoryReceived,
    times: Arc<AtomicUsize>,
}

#[async_trait]
impl Received for Refusing {
    fn consumer(&self) -> &str {
        self.received.consumer()
    }

    fn store(&self) -> Arc<dyn Store> {
        self.received.store()
    }

    fn early(&self) -> &dyn EarlyEvents {
        self.received.early()
    }

    async fn insert(&self, batch: &Batch) -> Result<()> {
        let is_odd = batch.arrivals().iter().any(|arrival| arrival.event().event_type() == Some("Odd"));
        if is_odd && self.times.try_update(SeqCst, SeqCst, |times| times.checked_sub(1)).is_ok() {
            return Err(Error::new(ErrorKind::Other, "injected"));
        }
        self.received.insert(batch).await
    }

    async fn try_writing(&self) -> Result<()> {
        self.received.try_writing().await
    }

    async fn positions(&self) -> Result<BTreeMap<String, String>> {
        self.received.positions().await
    }

    async fn history(&self) -> Result<History> {
        self.received.history().await
    }

    async fn record_gap(&self, gap: &Gap) -> Result<()> {
        self.received.record_gap(gap).await
    }

    async fn claim(&self, claims: &[(&str, Fingerprint)]) -> Result<()> {
        self.received.claim(claims).await
    }

    async fn claims(&self, event_ids: &[&str]) -> Result<HashMap<String, Fingerprint>> {
        self.received.claims(event_ids).await
    }

    async fn load(&self) -> Result<Load> {
        self.received.load().await
    }

    async fn applied(&self, event_ids: &[&str]) -> Result<Vec<String>> {
        self.received.applied(event_ids).await
    }

    async fn mark(&self, event_ids: &[&str]) -> Result<()> {
        self.received.mark(event_ids).await
    }

    async fn skip(&self, event_ids: &[&str]) -> Result<()> {
        self.received.skip(event_ids).await
    }

    async fn keep_skipped(&self, event_ids: &[&str]) -> Result<()> {
        self.received.keep_skipped(event_ids).await
    }

    async fn trim_skipped(&self, limits: &SkippedLimits) -> Result<u64> {
        self.received.trim_skipped(limits).await
    }

    async fn record_runs(&self, event_ids: &[&str], runs: u32) -> Result<()> {
        self.received.record_runs(event_ids, runs).await
    }
}

fn odd() -> Event {
    Event::new("odd", "t").with_key("k").with_event_type("Odd").with_header("h", "é").with_payload("whole")
}

async fn consume(inbox: &MemoryInbox<Vec<Event>>, refusals: usize, events: impl IntoIterator<Item = Event>) {
    let received = Refusing { received: inbox.received("c"), times: Arc::new(refusals.into()) };
    let note = async |seen: &mut MemoryTransaction<Vec<Event>>, event: Event| {
        seen.push(event);
        Result::<()>::Ok(())
    };
    let consumer = Consumer::new(received, inbox.clone()).from(MemoryBroker::from_iter(events).source());
    assert!(consumer.on(note).run_until_empty(sleep(NEVER)).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn an_error_that_passes_costs_a_message_nothing() {
    for refusals in 1..9 {
        let inbox = MemoryInbox::new();
        consume(&inbox, refusals, [odd()]).await;
        assert_eq!(inbox.state().await, [odd()], "after {refusals}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_is_always_refused_holds_its_key_and_can_be_retried_whole() {
    let inbox = MemoryInbox::new();
    let behind = Event::new("behind", "t").with_key("k");
    let other = Event::new("other", "t");
    consume(&inbox, usize::MAX, [odd(), behind.clone(), other.clone()]).await;
    assert_eq!(inbox.state().await, std::slice::from_ref(&other));
    assert!(inbox.received("c").retry("odd"));
    consume(&inbox, usize::MAX, [odd()]).await;
    assert_eq!(inbox.state().await, [other, odd(), behind]);
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_is_down_or_hangs_does_not_fill_the_soft_bound() {
    for (takes, outcome) in [(SECOND / 100, Err(PublishError::unavailable("503"))), (NEVER, Ok(()))] {
        let event = |n: usize, topic| Event::new(n.to_string(), topic).with_key(n.to_string());
        let events = (0..4000).map(|n| event(n, "down")).chain((4000..4010).map(|n| event(n, "up")));
        let endpoint =
            Broker::new(move |event| if event.topic() == "up" { quick() } else { (takes, outcome.clone()) });
        let consumer = MemoryInbox::<()>::new().consumer("c").from(MemoryBroker::from_iter(events).source());
        let running = tokio::spawn(consumer.backlog(1000).forward(endpoint.clone()).run_until(pending()));
        within(90 * SECOND, || endpoint.accepted("up") == 10).await;
        running.abort();
    }
}
