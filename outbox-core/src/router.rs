use std::fmt;

use async_trait::async_trait;
use futures::{StreamExt, stream};

use crate::publisher::{Durability, Limits, Outcomes, Topics};
use crate::{Event, PublishError, Publisher};

/// Sends each topic to its own publisher, and keeps that publisher's batching.
///
/// The first matching route wins. A topic with no route has failed, and is retried.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::memory::MemoryPublisher;
/// use txoutbox::{Event, Publisher, Router};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let (billing, others) = (MemoryPublisher::new(), MemoryPublisher::new());
/// let router = Router::new().route(["payments", "invoices.*"], billing.clone()).route(["*"], others.clone());
/// router.publish(&Event::new("1", "invoices.eu")).await?;
/// assert_eq!((billing.events().len(), others.events().len()), (1, 0));
/// # Ok(()) }
/// ```
#[derive(Default)]
#[must_use]
pub struct Router {
    routes: Vec<(Vec<String>, Box<dyn Publisher>)>,
}

impl Router {
    /// A router with no routes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a route. Each pattern is a topic, or a prefix followed by `*`.
    pub fn route(
        mut self,
        patterns: impl IntoIterator<Item = impl Into<String>>,
        publisher: impl Publisher + 'static,
    ) -> Self {
        self.routes.push((patterns.into_iter().map(Into::into).collect(), Box::new(publisher)));
        self
    }

    fn find(&self, topic: &str) -> Result<usize, PublishError> {
        let matches = |pattern: &String| match pattern.strip_suffix('*') {
            Some(prefix) => topic.starts_with(prefix),
            None => topic == pattern,
        };
        self.routes
            .iter()
            .position(|(patterns, _)| patterns.iter().any(matches))
            .ok_or_else(|| PublishError::failed(format!("no route matches the topic {topic:?}; add one")))
    }
}

#[async_trait]
impl Publisher for Router {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        self.routes[self.find(event.topic())?].1.publish(event).await
    }

    fn publish_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        let mut batches = vec![(Vec::new(), Vec::new()); self.routes.len()];
        let mut unrouted = Vec::new();
        for (position, event) in events.into_iter().enumerate() {
            match self.find(event.topic()) {
                Ok(route) => {
                    batches[route].0.push(position);
                    batches[route].1.push(event);
                }
                Err(error) => unrouted.push((position, Err(error))),
            }
        }
        let used = batches.into_iter().zip(&self.routes).filter(|((positions, _), _)| !positions.is_empty());
        let outcomes = used.map(|((positions, events), (_, publisher))| {
            let outcomes = publisher.publish_batch(events);
            outcomes.map(move |(position, outcome)| (positions[position], outcome)).boxed()
        });
        stream::select_all(outcomes.chain([stream::iter(unrouted).boxed()])).boxed()
    }

    fn limits(&self, topic: &str) -> Limits {
        self.find(topic).map(|route| self.routes[route].1.limits(topic)).unwrap_or_default()
    }

    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        let Some(first) = events.first() else { return Ok(0) };
        self.routes[self.find(first.topic())?].1.publish_run(events).await
    }

    fn endpoints(&self, topics: Topics<'_>) -> Vec<String> {
        let takes_any = |route: usize| match topics {
            Topics::Only(topic) => self.find(topic).is_ok_and(|found| found == route),
            Topics::AllBut(topic) => self.routes[route].0.iter().any(|pattern| pattern != topic),
        };
        let routes = (0..self.routes.len()).filter(|&route| takes_any(route));
        routes.flat_map(|route| self.routes[route].1.endpoints(topics)).collect()
    }

    async fn ping(&self) -> Option<Result<(), PublishError>> {
        let pings = self.routes.iter().map(|(_, publisher)| publisher.ping());
        futures::future::join_all(pings).await.into_iter().flatten().reduce(Result::and)
    }

    async fn durability(&self, topic: &str) -> Option<Result<Durability, PublishError>> {
        self.routes[self.find(topic).ok()?].1.durability(topic).await
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.routes.iter().map(|(patterns, _)| patterns)).finish()
    }
}
