use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use tokio::sync::watch;

use crate::consumer::{Arrival, Batch, Lookup, Offset, Stream, Streams, Subscription};
use crate::{Event, PublishError, Publisher, Result, Source, Uuid};

const IDLE: Duration = Duration::from_millis(50);

#[derive(Debug)]
struct Log {
    /// Each broker has its own, so that a consumer keeps a position for each.
    name: String,
    /// The number of the first message.
    start: u64,
    messages: VecDeque<(SystemTime, Event)>,
    /// Counts the times that the log was cut back, at which a real broker would lose its connections.
    generation: u64,
}

impl Default for Log {
    fn default() -> Self {
        Self {
            name: format!("memory/{}", Uuid::now_v7()),
            start: 0,
            messages: VecDeque::new(),
            generation: 0,
        }
    }
}

impl Log {
    fn end(&self) -> u64 {
        self.start + self.messages.len() as u64
    }

    fn get(&self, number: u64) -> Option<&Event> {
        self.messages.get(number.checked_sub(self.start)?.try_into().ok()?).map(|(_, event)| event)
    }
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

    /// The events that it holds, in the order of their arrival.
    pub fn events(&self) -> Vec<Event> {
        self.0.borrow().messages.iter().map(|(_, event)| event.clone()).collect()
    }

    /// A source of all of them.
    pub fn source(&self) -> MemorySource {
        MemorySource { broker: self.clone(), topics: Vec::new(), next: None, generation: 0 }
    }

    /// Drops all but the newest `kept` events, as retention does.
    pub fn trim(&self, kept: usize) {
        self.0.send_modify(|log| {
            let dropped = log.messages.len().saturating_sub(kept);
            log.messages.drain(..dropped);
            log.start += dropped as u64;
        });
    }

    /// Keeps only the first `kept` events that it ever had, as a restore from a backup does. With 0 it is made anew.
    pub fn restore(&self, kept: usize) {
        self.0.send_modify(|log| {
            log.messages.truncate(kept.saturating_sub(log.start as usize));
            log.start = log.start.min(kept as u64);
            log.generation += 1;
        });
    }
}

impl FromIterator<Event> for MemoryBroker {
    fn from_iter<T: IntoIterator<Item = Event>>(events: T) -> Self {
        let messages = events.into_iter().map(|event| (SystemTime::now(), event)).collect();
        Self(watch::Sender::new(Log { messages, ..Log::default() }))
    }
}

#[async_trait]
impl Publisher for MemoryBroker {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        self.0.send_modify(|log| log.messages.push_back((SystemTime::now(), event.as_sent())));
        Ok(())
    }
}

/// What [`MemoryBroker::source`] returns.
#[derive(Debug)]
pub struct MemorySource {
    broker: MemoryBroker,
    /// The number of the next message, while the log is assigned.
    next: Option<u64>,
    /// The log's, at the last survey before it was assigned.
    generation: u64,
    topics: Vec<String>,
}

impl MemorySource {
    /// Reads this topic, and any others that are added in this way. With none, it reads them all.
    #[must_use]
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.topics.push(topic.into());
        self
    }
}

#[async_trait]
impl Source for MemorySource {
    async fn receive(&mut self, _: &Subscription) -> Result<Batch> {
        let mut batch = Batch::new();
        let Some(next) = &mut self.next else { return Ok(batch) };
        let mut watching = self.broker.0.subscribe();
        let changed = watching.wait_for(|log| *next < log.end() || log.generation != self.generation);
        let Ok(Ok(log)) = tokio::time::timeout(IDLE, changed).await else { return Ok(batch) };
        if log.generation != self.generation {
            batch.interrupt(&log.name);
            return Ok(batch);
        }
        *next = log.start.max(*next);
        while let Some(event) = log.get(*next).filter(|_| !batch.is_full()) {
            *next += 1;
            if self.topics.is_empty() || self.topics.iter().any(|topic| topic == event.topic()) {
                batch.push_at(&log.name, *next, event.clone());
            } else {
                batch.pass(&log.name, *next);
            }
        }
        Ok(batch)
    }

    /// The position was stored with the batch.
    async fn acknowledge(&mut self) -> Result<()> {
        Ok(())
    }

    async fn close(&mut self) {
        self.next = None;
    }

    fn topics(&self) -> Vec<String> {
        if self.topics.is_empty() { vec![">".to_owned()] } else { self.topics.clone() }
    }

    fn streams(&mut self) -> Option<&mut dyn Streams> {
        Some(self)
    }

    async fn is_drained(&mut self, _: &Subscription) -> Result<bool> {
        Ok(true)
    }
}

#[async_trait]
impl Streams for MemorySource {
    async fn survey(&mut self, _: &Subscription) -> Result<Vec<Stream>> {
        let log = self.broker.0.borrow();
        if self.next.is_none() {
            self.generation = log.generation;
        }
        Ok(vec![Stream::log(&log.name, log.start.into()..log.end().into())])
    }

    async fn assign(&mut self, _: &str, from: Option<&Offset>) -> Result<()> {
        self.next = from.map(|offset| offset.number);
        Ok(())
    }

    async fn message_before(&mut self, _: &str, offset: &Offset) -> Result<Lookup> {
        let log = self.broker.0.borrow();
        let event = offset.number.checked_sub(1).and_then(|number| log.get(number));
        Ok(event.map_or(Lookup::Removed, |event| Lookup::Found(Arrival::from(event.clone()).into())))
    }

    async fn offset_at(&mut self, _: &str, time: SystemTime) -> Result<Offset> {
        let log = self.broker.0.borrow();
        let earlier = log.messages.iter().take_while(|(arrived, _)| *arrived < time).count();
        Ok((log.start + earlier as u64).into())
    }
}
