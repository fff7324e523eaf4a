use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;

use crate::consumer::{Batch, Subscription};
use crate::{Event, PublishError, Publisher, Result, Source};

#[derive(Debug, Default)]
struct Log {
    events: Vec<Event>,
    /// How many messages each consumer has acknowledged.
    acknowledged: BTreeMap<String, usize>,
}

/// A broker in memory: one log of all topics, which each consumer reads from the start.
///
/// The example of [`Consumer`](crate::Consumer) uses one.
#[derive(Clone, Debug, Default)]
pub struct MemoryBroker(watch::Sender<Log>);

impl MemoryBroker {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The events so far, in the order of their arrival.
    pub fn events(&self) -> Vec<Event> {
        self.0.borrow().events.clone()
    }

    /// A source of all of them.
    pub fn source(&self) -> MemorySource {
        MemorySource { broker: self.clone(), unacknowledged: None }
    }
}

impl FromIterator<Event> for MemoryBroker {
    fn from_iter<T: IntoIterator<Item = Event>>(events: T) -> Self {
        Self(watch::Sender::new(Log { events: Vec::from_iter(events), ..Log::default() }))
    }
}

#[async_trait]
impl Publisher for MemoryBroker {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        self.0.send_modify(|log| log.events.push(event.as_sent()));
        Ok(())
    }
}

/// What [`MemoryBroker::source`] returns.
#[derive(Debug)]
pub struct MemorySource {
    broker: MemoryBroker,
    /// The consumer, and where its last batch ended.
    unacknowledged: Option<(String, usize)>,
}

impl Log {
    fn start(&self, subscription: &Subscription) -> usize {
        self.acknowledged.get(subscription.consumer()).copied().unwrap_or(0)
    }
}

#[async_trait]
impl Source for MemorySource {
    async fn receive(&mut self, subscription: &Subscription) -> Result<Batch> {
        let mut watching = self.broker.0.subscribe();
        let mut batch = Batch::new();
        let more = watching.wait_for(|log| log.start(subscription) < log.events.len());
        if let Ok(Ok(log)) = tokio::time::timeout(Duration::from_millis(50), more).await {
            let mut end = log.start(subscription);
            while let Some(event) = log.events.get(end).filter(|_| !batch.is_full()) {
                batch.push("memory", event.clone());
                end += 1;
            }
            self.unacknowledged = Some((subscription.consumer().to_owned(), end));
        }
        Ok(batch)
    }

    async fn acknowledge(&mut self) -> Result<()> {
        if let Some((consumer, end)) = self.unacknowledged.take() {
            self.broker.0.send_modify(|log| _ = log.acknowledged.insert(consumer, end));
        }
        Ok(())
    }

    async fn close(&mut self) {
        self.unacknowledged = None;
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    async fn is_drained(&mut self, subscription: &Subscription) -> Result<bool> {
        let log = self.broker.0.borrow();
        Ok(log.start(subscription) == log.events.len())
    }
}
