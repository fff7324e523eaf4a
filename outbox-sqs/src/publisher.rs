use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use aws_sdk_sqs::Client;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use tokio::sync::OnceCell;
use txoutbox_core::publisher::{FailureClass, Outcomes, Permits, SharedLimit};
use txoutbox_core::{Event, PublishError, Publisher, Result};

use crate::errors::{refusal, request_error};
use crate::wire::{self, Entry, MAX_BYTES};

const MAX_ENTRIES: usize = 10;
const MAX_REQUESTS: usize = 64;
const KNOWN_QUEUES: usize = 10_000;

type Settled = Vec<(usize, Result<(), PublishError>)>;

/// Publishes each event to the queue of its topic's name. A name that ends in `.fifo` is a FIFO queue.
pub struct SqsPublisher {
    client: Client,
    queue_urls: Mutex<HashMap<String, Arc<OnceCell<String>>>>,
    requests: Permits,
}

impl SqsPublisher {
    /// A publisher with the settings of a client that the service already has. Retries are left to
    /// the relay, and a request gets 10 s.
    pub fn new(client: &Client) -> Self {
        let client = crate::client::impatient(client);
        Self { client, queue_urls: Mutex::default(), requests: Permits::new(MAX_REQUESTS) }
    }

    /// A publisher with the usual `AWS_*` variables, profiles and roles.
    pub async fn from_env() -> Result<Self> {
        Ok(Self::new(&crate::client::from_env().await?))
    }

    async fn queue_url(&self, queue: &str) -> Result<String, PublishError> {
        let cell = {
            let mut urls = self.queue_urls.lock().unwrap_or_else(PoisonError::into_inner);
            if urls.len() >= KNOWN_QUEUES {
                urls.clear();
            }
            Arc::clone(urls.entry(queue.to_owned()).or_default())
        };
        let look_up = async || {
            let found = self.client.get_queue_url().queue_name(queue).send().await.map_err(request_error)?;
            found.queue_url.ok_or_else(|| PublishError::unavailable("SQS gave no URL for the queue"))
        };
        cell.get_or_try_init(look_up).await.cloned()
    }

    /// A queue's limit may be lower than SQS's, so entries that were refused together go again alone.
    async fn send(&self, queue: String, entries: Vec<Entry>) -> Settled {
        let error = match self.request(&queue, &entries).await {
            Ok(settled) => return settled,
            Err(error) => error,
        };
        let about_a_message =
            error.class() == FailureClass::Rejected || error.to_string().contains("Invalid");
        if entries.len() == 1 || !about_a_message || error.class() == FailureClass::Unavailable {
            return entries.iter().map(|entry| (entry.position, Err(error.clone()))).collect();
        }
        let alone = entries.into_iter().map(|entry| Box::pin(self.send(queue.clone(), vec![entry])));
        join_all(alone).await.concat()
    }

    async fn request(&self, queue: &str, entries: &[Entry]) -> Result<Settled, PublishError> {
        let url = self.queue_url(queue).await?;
        let _permit = self.requests.acquire(queue).await;
        let requests = entries.iter().map(|entry| entry.request.clone()).collect();
        let request = self.client.send_message_batch().queue_url(url).set_entries(Some(requests));
        let reply = request.send().await.map_err(request_error)?;
        // A 200 can hold failures. Only an entry that is listed as successful is acknowledged.
        let outcome = |id: &str| match reply.failed().iter().find(|failed| failed.id() == id) {
            Some(failed) => {
                Err(refusal(failed.code(), failed.message().unwrap_or_default(), failed.sender_fault()))
            }
            None if reply.successful().iter().any(|sent| sent.id() == id) => Ok(()),
            None => Err(PublishError::unavailable("SQS's reply does not mention the message")),
        };
        Ok(entries.iter().map(|entry| (entry.position, outcome(entry.request.id()))).collect())
    }
}

#[async_trait]
impl Publisher for SqsPublisher {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        let outcome = self.publish_batch(vec![event.clone()]).next().await;
        outcome.map_or_else(|| Err(PublishError::unavailable("no reply came")), |(_, outcome)| outcome)
    }

    fn publish_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        let (mut queues, mut rejected) = (BTreeMap::<&str, Vec<Vec<Entry>>>::new(), Vec::new());
        for (position, event) in events.iter().enumerate() {
            let entry = match wire::entry(position, event) {
                Ok(entry) => entry,
                Err(error) => {
                    rejected.push((position, Err(error)));
                    continue;
                }
            };
            let batches = queues.entry(event.topic()).or_default();
            let has_room = |batch: &&mut Vec<Entry>| {
                batch.len() < MAX_ENTRIES
                    && batch.iter().map(|entry| entry.bytes).sum::<usize>() + entry.bytes <= MAX_BYTES
            };
            match batches.last_mut().filter(has_room) {
                Some(batch) => batch.push(entry),
                None => batches.push(vec![entry]),
            }
        }
        let sends = queues.into_iter().flat_map(|(queue, batches)| {
            batches.into_iter().map(move |entries| self.send(queue.to_owned(), entries))
        });
        stream::iter(rejected).chain(sends.collect::<FuturesUnordered<_>>().flat_map(stream::iter)).boxed()
    }

    fn max_in_flight(&self, _topic: &str) -> usize {
        MAX_ENTRIES * self.requests.per_topic()
    }

    fn shared_limit(&self, _topic: &str) -> Option<SharedLimit> {
        Some(self.requests.shared_limit(MAX_ENTRIES))
    }

    /// Asks for a queue that need not exist, because a relay may not have the right to list them.
    async fn ping(&self) -> Option<Result<(), PublishError>> {
        Some(match self.queue_url("txoutbox-ping").await {
            Err(error) if error.class() == FailureClass::Unavailable => Err(error),
            _ => Ok(()),
        })
    }
}

impl fmt::Debug for SqsPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqsPublisher").finish_non_exhaustive()
    }
}
