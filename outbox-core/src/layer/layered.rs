use std::fmt;

use async_trait::async_trait;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::{Layer, Layers};
use crate::publisher::{Durability, Limits, Outcomes, Topics, publish_the_ready};
use crate::{Event, PublishError, Publisher};

/// A publisher behind [`Layer`]s. It keeps that publisher's batches, runs and limits, and so the order.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::memory::MemoryPublisher;
/// use txoutbox::{Event, Layered, Publisher};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let broker = MemoryPublisher::new();
/// let publisher = Layered::new(broker.clone())
///     .layer(async |event: Event| Ok(Some(event).filter(|event| event.topic() != "debug")))
///     .layer(async |event: Event| Ok(Some(event.with_header("region", "eu"))));
/// publisher.publish(&Event::new("1", "debug")).await?;
/// publisher.publish(&Event::new("2", "orders")).await?;
/// assert_eq!(broker.events(), [Event::new("2", "orders").with_header("region", "eu")]);
/// # Ok(()) }
/// ```
#[must_use]
pub struct Layered<P> {
    publisher: P,
    layers: Layers,
}

impl<P: Publisher> Layered<P> {
    /// Wraps `publisher`, with no layer yet.
    pub fn new(publisher: P) -> Self {
        Self { publisher, layers: Layers::default() }
    }

    /// Adds a layer, which runs after those before it.
    pub fn layer(mut self, layer: impl Layer + 'static) -> Self {
        self.layers.push(layer);
        self
    }

    /// Takes an event that goes alone through the layers.
    async fn apply(&self, event: &Event) -> Result<Option<Event>, PublishError> {
        let mut applied = self.layers.apply(event).await?;
        Event::link_run(applied.as_mut_slice());
        Ok(applied)
    }
}

#[async_trait]
impl<P: Publisher> Publisher for Layered<P> {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        match self.apply(event).await? {
            Some(event) => self.publisher.publish(&event).await,
            None => Ok(()),
        }
    }

    /// Events that are through the layers together go as one batch, so a slow one holds up no other.
    fn publish_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        let count = events.len().max(1);
        let applied = events.into_iter().enumerate().map(|(position, event)| {
            async move { self.apply(&event).await }.map(move |applied| (position, applied))
        });
        (applied.collect::<FuturesUnordered<_>>().ready_chunks(count))
            .flat_map_unordered(None, |ready| publish_the_ready(&self.publisher, ready))
            .boxed()
    }

    fn limits(&self, topic: &str) -> Limits {
        self.publisher.limits(topic)
    }

    /// The run ends before an event that a layer fails, or sends to another topic.
    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        let mut run = Vec::<Event>::new();
        let mut places = Vec::new();
        let mut end = 0;
        for applied in join_all(events.iter().map(|event| self.layers.apply(event))).await {
            let joins = |first: &Event, next: &Event| {
                first.topic() == next.topic() && run.len() < self.publisher.limits(first.topic()).run
            };
            match applied {
                Ok(None) => {}
                Ok(Some(event)) if run.first().is_none_or(|first| joins(first, &event)) => {
                    run.push(event);
                    places.push(end);
                }
                Err(error) if end == 0 => return Err(error),
                _ => break,
            }
            end += 1;
        }
        Event::link_run(&mut run);
        let sent = match &run[..] {
            [] => Ok(0),
            [only] => self.publisher.publish(only).await.map(|()| 1),
            _ => self.publisher.publish_run(&run).await,
        };
        match sent {
            Ok(count) => Ok(places.get(count).copied().unwrap_or(end)),
            // An error is the first event's, and those before the run were dropped.
            Err(error) => places.first().copied().filter(|&dropped| dropped > 0).ok_or(error),
        }
    }

    fn endpoints(&self, topics: Topics<'_>) -> Vec<String> {
        self.publisher.endpoints(topics)
    }

    async fn ping(&self) -> Option<Result<(), PublishError>> {
        self.publisher.ping().await
    }

    async fn durability(&self, topic: &str) -> Option<Result<Durability, PublishError>> {
        self.publisher.durability(topic).await
    }
}

impl<P> fmt::Debug for Layered<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layered").finish_non_exhaustive()
    }
}
