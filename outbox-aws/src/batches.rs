//! Publishing in requests of ten, of which each entry can fail alone.

use std::collections::BTreeMap;

use async_trait::async_trait;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use txoutbox_core::publisher::{FailureClass, Limits, Outcomes, Permits};
use txoutbox_core::{Event, PublishError, Publisher};

use crate::Entry;

const MAX_ENTRIES: usize = 10;
const MAX_REQUESTS: usize = 64;

type Settled = Vec<(usize, Result<(), PublishError>)>;

/// The outcomes that a reply lists, failures first, each with the position of its entry as text.
pub type Reply = Vec<(String, Result<(), PublishError>)>;

/// SQS or SNS.
#[async_trait]
pub trait Service: Send + Sync {
    /// For errors.
    const NAME: &str;
    /// Of a queue or a topic.
    const LONGEST_NAME: usize;
    /// The most for a request of several entries.
    const BATCH_BYTES: usize;

    /// The URL or the ARN of a queue or a topic.
    async fn address(&self, name: &str) -> Result<String, PublishError>;

    /// Makes one request.
    async fn send(&self, address: String, entries: &[Entry]) -> Result<Reply, PublishError>;

    /// Asks about a name that need not exist, because a relay may not have the right to list them.
    async fn ask(&self, name: &str) -> Result<(), PublishError>;
}

/// The publisher for a service.
#[derive(Debug)]
pub struct Batches<S> {
    service: S,
    requests: Permits,
}

impl<S: Service> Batches<S> {
    /// With up to 64 requests at once.
    pub fn new(service: S) -> Self {
        Self { service, requests: Permits::new(MAX_REQUESTS) }
    }

    /// The service that it sends to.
    pub fn service_mut(&mut self) -> &mut S {
        &mut self.service
    }

    /// A destination's limit may be lower than the service's, so entries that were refused together go again alone.
    async fn send(&self, name: String, entries: Vec<Entry>) -> Settled {
        let error = match self.request(&name, &entries).await {
            Ok(settled) => return settled,
            Err(error) => error,
        };
        let about_a_message =
            error.class() == FailureClass::Rejected || error.to_string().contains("Invalid");
        if entries.len() == 1 || !about_a_message || error.class() == FailureClass::Unavailable {
            return entries.iter().map(|entry| (entry.position, Err(error.clone()))).collect();
        }
        let alone = entries.into_iter().map(|entry| Box::pin(self.send(name.clone(), vec![entry])));
        join_all(alone).await.concat()
    }

    async fn request(&self, name: &str, entries: &[Entry]) -> Result<Settled, PublishError> {
        let address = self.service.address(name).await?;
        let _permit = self.requests.acquire(name).await;
        let reply = self.service.send(address, entries).await?;
        // A 200 can hold failures. Only an entry that is listed as successful is acknowledged.
        let outcome = |id: String| match reply.iter().find(|(listed, _)| *listed == id) {
            Some((_, outcome)) => outcome.clone(),
            None => {
                Err(PublishError::unavailable(format!("{}'s reply does not mention the message", S::NAME)))
            }
        };
        Ok(entries.iter().map(|entry| (entry.position, outcome(entry.position.to_string()))).collect())
    }
}

#[async_trait]
impl<S: Service> Publisher for Batches<S> {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        let outcome = self.publish_batch(vec![event.clone()]).next().await;
        outcome.map_or_else(|| Err(PublishError::unavailable("no reply came")), |(_, outcome)| outcome)
    }

    fn publish_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        let (mut by_name, mut rejected) = (BTreeMap::<&str, Vec<Vec<Entry>>>::new(), Vec::new());
        for (position, event) in events.iter().enumerate() {
            let entry = match Entry::new::<S>(position, event) {
                Ok(entry) => entry,
                Err(error) => {
                    rejected.push((position, Err(error)));
                    continue;
                }
            };
            let batches = by_name.entry(event.topic()).or_default();
            let has_room = |batch: &&mut Vec<Entry>| {
                batch.len() < MAX_ENTRIES
                    && batch.iter().map(|entry| entry.bytes).sum::<usize>() + entry.bytes <= S::BATCH_BYTES
            };
            match batches.last_mut().filter(has_room) {
                Some(batch) => batch.push(entry),
                None => batches.push(vec![entry]),
            }
        }
        let sends = by_name.into_iter().flat_map(|(name, batches)| {
            batches.into_iter().map(move |entries| self.send(name.to_owned(), entries))
        });
        stream::iter(rejected).chain(sends.collect::<FuturesUnordered<_>>().flat_map(stream::iter)).boxed()
    }

    fn limits(&self, _topic: &str) -> Limits {
        self.requests.limits(MAX_ENTRIES)
    }

    async fn ping(&self) -> Option<Result<(), PublishError>> {
        Some(match self.service.ask("txoutbox-ping").await {
            Err(error) if error.class() == FailureClass::Unavailable => Err(error),
            _ => Ok(()),
        })
    }
}
