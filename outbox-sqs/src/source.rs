use std::fmt;

use async_trait::async_trait;
use aws_sdk_sqs::Client;
use aws_sdk_sqs::types::{
    ChangeMessageVisibilityBatchRequestEntry, DeleteMessageBatchRequestEntry, Message,
    MessageSystemAttributeName, QueueAttributeName,
};
use futures::future::{join_all, try_join_all};
use txoutbox_core::consumer::{Batch, Subscription};
use txoutbox_core::{BoxError, Error, ErrorKind, Result, Source, tracing};

use crate::client::{self, request_error};
use crate::wire;

const MAX_ENTRIES: usize = 10;
/// The requests that follow one that came back full. A FIFO group is in one of them at most.
const FURTHER_REQUESTS: usize = 4;

/// Receives one SQS queue. Key order needs a FIFO queue, and it warns of any other.
///
/// From an outbox through the broker to a handler.
///
#[cfg_attr(with_servers, doc = "```")]
#[cfg_attr(not(with_servers), doc = "```no_run")]
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_sqs as sqs; }
/// use txoutbox::sqs::{SqsPublisher, SqsSource};
/// use txoutbox::memory::{MemoryInbox, MemoryStore, MemoryTransaction};
/// use txoutbox::{Event, Message, Relay};
///
/// async fn count(total: &mut MemoryTransaction<u32>, _: Event) -> txoutbox::Result<()> {
///     **total += 1;
///     Ok(())
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # use txoutbox::sqs::aws_sdk_sqs::{Client, Config, config::{BehaviorVersion, Credentials, Region}};
/// # let config = Config::builder().behavior_version(BehaviorVersion::latest()).http_client(txoutbox::sqs::http_client());
/// # let config = config.credentials_provider(Credentials::new("test", "test", None, None, "test")).region(Region::new("us-east-1"));
/// # let client = Client::from_conf(config.endpoint_url(std::env::var("TEST_SQS_ENDPOINT")?).build());
/// # let topic = &*format!("example_{}", txoutbox::Uuid::now_v7().simple());
/// # client.create_queue().queue_name(topic).send().await?;
/// let (store, inbox) = (MemoryStore::new(), MemoryInbox::new());
/// store.enqueue(Message::new(topic, "paid").key("order-42"))?;
/// Relay::new(store, SqsPublisher::new(&client)).run_until_empty(std::future::pending()).await?;
///
/// let source = SqsSource::new(&client, topic);
/// inbox.consumer("counting").from(source).on(count).run_until_empty(std::future::pending()).await?;
/// assert_eq!(inbox.state().await, 1);
/// # Ok(()) }
/// ```
#[must_use]
pub struct SqsSource {
    client: Client,
    queue: String,
    url: Option<String>,
    visibility_seconds: i32,
    /// The receipts of the last batch.
    unacknowledged: Vec<String>,
}

impl SqsSource {
    /// A source for the queue of this name, with the settings of a client that the service already has.
    pub fn new(client: &Client, queue: impl Into<String>) -> Self {
        Self {
            client: client::impatient(client),
            queue: queue.into(),
            url: None,
            visibility_seconds: 0,
            unacknowledged: Vec::new(),
        }
    }

    /// The same, with the usual `AWS_*` variables, profiles and roles.
    pub async fn from_env(queue: impl Into<String>) -> Result<Self> {
        Ok(Self::new(&client::from_env().await?, queue))
    }

    async fn url(&mut self) -> Result<String> {
        if let Some(url) = &self.url {
            return Ok(url.clone());
        }
        let found = self.client.get_queue_url().queue_name(&self.queue).send().await;
        let url = found.map_err(|error| self.unavailable(request_error(error)))?.queue_url;
        if !self.queue.ends_with(".fifo") {
            tracing::warn!(queue = ?self.queue, "a standard SQS queue keeps no order; use a FIFO queue if keys need it");
        }
        Ok(self.url.insert(url.ok_or_else(|| self.unavailable("SQS gave no URL"))?).clone())
    }

    async fn request(&self, url: &str, wait_seconds: i32) -> Result<Vec<Message>> {
        let request = self.client.receive_message().queue_url(url).max_number_of_messages(MAX_ENTRIES as i32);
        let request = request
            .message_attribute_names("All")
            .message_system_attribute_names(MessageSystemAttributeName::MessageGroupId);
        let reply =
            request.visibility_timeout(self.visibility_seconds).wait_time_seconds(wait_seconds).send().await;
        Ok(reply.map_err(|error| self.unavailable(request_error(error)))?.messages.unwrap_or_default())
    }

    /// Hiding is only a help: a message whose time runs out comes again, and is a repeat.
    async fn hide_for(&self, seconds: i32) {
        let requests = self.unacknowledged.chunks(MAX_ENTRIES).map(|receipts| {
            let entries = receipts.iter().enumerate().filter_map(|(place, receipt)| {
                let entry = ChangeMessageVisibilityBatchRequestEntry::builder().id(place.to_string());
                entry.receipt_handle(receipt).visibility_timeout(seconds).build().ok()
            });
            self.client
                .change_message_visibility_batch()
                .set_queue_url(self.url.clone())
                .set_entries(Some(entries.collect()))
                .send()
        });
        join_all(requests).await;
    }

    fn unavailable(&self, cause: impl Into<BoxError>) -> Error {
        Error::new(ErrorKind::Unavailable, format!("cannot read the SQS queue {:?}", self.queue))
            .with_source(cause)
    }
}

#[async_trait]
impl Source for SqsSource {
    async fn receive(&mut self, subscription: &Subscription) -> Result<Batch> {
        self.visibility_seconds = subscription.lease().as_secs().clamp(3, 12 * 3600) as i32;
        let url = self.url().await?;
        let mut messages = self.request(&url, 1).await?;
        let bytes: usize = messages.iter().filter_map(Message::body).map(str::len).sum();
        if messages.len() == MAX_ENTRIES && bytes < txoutbox_aws::MAX_BYTES {
            // A request that failed has delivered nothing that a later message could pass.
            messages.extend(
                join_all((0..FURTHER_REQUESTS).map(|_| self.request(&url, 0)))
                    .await
                    .into_iter()
                    .flatten()
                    .flatten(),
            );
        }
        let mut batch = Batch::new();
        messages.iter().for_each(|message| {
            batch.push(&format!("sqs/{}", self.queue), wire::arrival(&self.queue, message))
        });
        self.unacknowledged = messages.into_iter().filter_map(|message| message.receipt_handle).collect();
        Ok(batch)
    }

    async fn acknowledge(&mut self) -> Result<()> {
        let receipts = std::mem::take(&mut self.unacknowledged);
        let requests = receipts.chunks(MAX_ENTRIES).map(|receipts| {
            let entries = receipts.iter().enumerate().filter_map(|(place, receipt)| {
                DeleteMessageBatchRequestEntry::builder()
                    .id(place.to_string())
                    .receipt_handle(receipt)
                    .build()
                    .ok()
            });
            self.client
                .delete_message_batch()
                .set_queue_url(self.url.clone())
                .set_entries(Some(entries.collect()))
                .send()
        });
        let replies = try_join_all(requests).await.map_err(|error| self.unavailable(request_error(error)))?;
        match replies.iter().flat_map(|reply| reply.failed()).next() {
            Some(failed) => Err(self.unavailable(format!("SQS did not delete a message: {}", failed.code()))),
            None => Ok(()),
        }
    }

    async fn close(&mut self) {
        self.hide_for(0).await;
        self.unacknowledged.clear();
    }

    /// Each time that a message came again, it would be nearer to the queue's dead-letter queue.
    async fn keep_alive(&mut self) {
        self.hide_for(self.visibility_seconds).await;
    }

    async fn is_drained(&mut self, _: &Subscription) -> Result<bool> {
        let counts = [
            QueueAttributeName::ApproximateNumberOfMessages,
            QueueAttributeName::ApproximateNumberOfMessagesNotVisible,
        ];
        let url = self.url().await?;
        let reply = self
            .client
            .get_queue_attributes()
            .queue_url(url)
            .set_attribute_names(Some(counts.to_vec()))
            .send()
            .await;
        let reply = reply.map_err(|error| self.unavailable(request_error(error)))?;
        Ok(counts
            .iter()
            .all(|name| reply.attributes().and_then(|all| all.get(name)).is_some_and(|count| count == "0")))
    }
}

impl fmt::Debug for SqsSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqsSource").field("queue", &self.queue).finish_non_exhaustive()
    }
}
