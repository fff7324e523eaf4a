//! Storing what has arrived.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;

use super::backpressure::Backpressure;
use super::batcher::Batcher;
use super::calls::outage;
use super::links::Admission;
use super::store::store;
use super::{Batch, Received};
use crate::publisher::{Limits, Topics};
use crate::{Event, PublishError, Publisher, Result};

/// The stream of all that comes through an [`Intake`].
const STREAM: &str = "";
/// An event of this many bytes takes the place of two in a batch.
const BYTES_PER_PLACE: usize = 2048;

type Queue = Batcher<Vec<Event>, Result<(), PublishError>>;

/// A [`Publisher`] that stores each event for consumers, and whose acknowledgement is its commit.
///
/// Give one to a relay, and the outbox reaches those consumers with no broker. That keeps the order key,
/// and ignores their bounds, so that a slow one does not stop the others. The one from
/// [`Consumer::intake`](crate::Consumer::intake) keeps to that consumer's bounds.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::memory::{MemoryInbox, MemoryStore};
/// use txoutbox::{Intake, Message, Relay};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let (store, inbox) = (MemoryStore::new(), MemoryInbox::<()>::new());
/// store.enqueue(Message::new("orders", "paid"))?;
/// let intake = Intake::new([inbox.received("billing"), inbox.received("shipping")]);
/// Relay::new(store, intake).drain().await?;
/// assert_eq!(inbox.received("billing").waiting().len(), 1);
/// assert_eq!(inbox.received("shipping").waiting().len(), 1);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Intake {
    consumers: Vec<(String, Arc<Queue>)>,
    pub(super) backpressure: Option<Arc<Backpressure>>,
}

impl Intake {
    /// An intake for these consumers. Each gets every event.
    pub fn new(consumers: impl IntoIterator<Item = impl Received + 'static>) -> Self {
        let consumers = consumers.into_iter().map(|received| {
            let name = received.consumer().to_owned();
            let admission = Arc::new(Admission::new(Arc::new(received), Vec::new()));
            let queue = Batcher::shared(Batch::ROWS, move |runs: Vec<Vec<Event>>| {
                let admission = Arc::clone(&admission);
                let mut batch = Batch::new();
                runs.into_iter().flatten().for_each(|event| batch.push(STREAM, event));
                async move { store(&admission, &mut vec![batch]).await.map(drop).map_err(outage) }
            });
            (name, queue)
        });
        Self { consumers: consumers.collect(), backpressure: None }
    }
}

#[async_trait]
impl Publisher for Intake {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        self.publish_run(std::slice::from_ref(event)).await.map(drop)
    }

    fn limits(&self, _topic: &str) -> Limits {
        Limits::default().with_run(Batch::ROWS)
    }

    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        if self.consumers.is_empty() {
            return Err(PublishError::failed("the intake has no consumer; name one"));
        } else if let Some(backpressure) = &self.backpressure
            && !backpressure.has_room().await.map_err(outage)?
        {
            return Err(PublishError::unavailable("the consumer's backlog is full")
                .with_retry_after(Duration::from_secs(1)));
        }
        let bytes: usize = events.iter().map(Event::size).sum();
        let weight = events.len() + bytes / BYTES_PER_PLACE;
        for stored in
            join_all(self.consumers.iter().map(|(_, queue)| queue.submit(events.to_vec(), weight))).await
        {
            stored.unwrap_or_else(|| Err(PublishError::unavailable("the store panicked")))?;
        }
        if let Some(backpressure) = &self.backpressure {
            backpressure.note_stored(events.len(), bytes);
        }
        Ok(events.len())
    }

    fn endpoints(&self, _: Topics<'_>) -> Vec<String> {
        self.consumers.iter().map(|(name, _)| format!("inbox:{name}")).collect()
    }
}

impl fmt::Debug for Intake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.consumers.iter().map(|(name, _)| name)).finish()
    }
}
