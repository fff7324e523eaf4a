use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_sqs::Client;
use aws_sdk_sqs::config::Region;
use aws_sdk_sqs::config::http::HttpResponse;
use aws_sdk_sqs::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_sqs::operation::receive_message::{ReceiveMessageError, ReceiveMessageOutput};
use aws_sdk_sqs::types::{
    ChangeMessageVisibilityBatchRequestEntry, DeleteMessageBatchRequestEntry, QueueAttributeName,
};
use futures::future::{join_all, try_join_all};
use tokio::task::JoinSet;
use tokio::time::timeout;
use txoutbox_core::consumer::{Arrival, Batch, Subscription};
use txoutbox_core::{BoxError, Error, ErrorKind, Result, Source};

use crate::client::{self, request_error};
use crate::{address, wire};

const MAX_ENTRIES: usize = 10;
/// The requests that follow one that came back full. A FIFO group is in one of them at most.
const FURTHER_REQUESTS: usize = 4;
const POLL_SECONDS: i32 = 1;
/// A message that has waited this long for its first receive shows that the queue has a backlog.
const WAIT_IN_A_BACKLOG: Duration = Duration::from_secs(2);
/// How long `close` waits for a poll to end.
const LAST_REPLY_TIMEOUT: Duration = Duration::from_millis(1500);

/// Receives one SQS queue. On a standard queue, only events that have links keep their key's order.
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
/// Relay::new(store, SqsPublisher::new(&client)).drain().await?;
///
/// let source = SqsSource::new(&client, topic);
/// inbox.consumer("counting").from(source).on(count).drain().await?;
/// assert_eq!(inbox.state().await, 1);
/// # Ok(()) }
/// ```
#[must_use]
pub struct SqsSource {
    client: Client,
    name: String,
    url: Option<String>,
    visibility_seconds: i32,
    /// They outlast a `receive` that is dropped, so that `close` can hand their messages back.
    requests: JoinSet<Result<ReceiveMessageOutput, SdkError<ReceiveMessageError, HttpResponse>>>,
    /// Messages that have come and are in no batch yet, with their receipts.
    waiting: VecDeque<(Arrival, Option<String>)>,
    /// The receipts of the last batch.
    unacknowledged: Vec<String>,
}

impl SqsSource {
    /// A source for the queue of this name or URL, with the settings of a client that the service already has. A URL can
    /// name another account and another region.
    pub fn new(client: &Client, queue: impl Into<String>) -> Self {
        let queue = queue.into();
        let mut client = client::impatient(client);
        if let Some(region) = address::region(&queue) {
            client = Client::from_conf(
                client.config().to_builder().region(Region::new(region.to_owned())).build(),
            );
        }
        let is_url = address::is_url(&queue);
        Self {
            client,
            name: if is_url { address::name(&queue) } else { &queue }.to_owned(),
            url: is_url.then(|| queue.trim_end_matches('/').to_owned()),
            visibility_seconds: 0,
            requests: JoinSet::new(),
            waiting: VecDeque::new(),
            unacknowledged: Vec::new(),
        }
    }

    /// The same, with the usual `AWS_*` variables, profiles and roles.
    pub async fn from_env(queue: impl Into<String>) -> Result<Self> {
        let queue = queue.into();
        Ok(Self::new(&client::from_env(address::region(&queue)).await?, queue))
    }

    async fn url(&mut self) -> Result<String> {
        if let Some(url) = &self.url {
            return Ok(url.clone());
        }
        let found = self.client.get_queue_url().queue_name(&self.name).send().await;
        let url = found.map_err(|error| self.explained("GetQueueUrl", error))?.queue_url;
        Ok(self.url.insert(url.ok_or_else(|| self.unavailable("SQS gave no URL"))?).clone())
    }

    /// Gets messages to wait for a batch, and returns whether the queue had no more. SQS may give fewer than it has, so
    /// that also takes messages that have not had to wait.
    async fn fetch(&mut self) -> Result<bool> {
        let url = self.url().await?;
        self.request(&url, POLL_SECONDS);
        let mut longest_wait = self.take_replies().await?;
        let mut asked_for = MAX_ENTRIES;
        let bytes: usize = self.waiting.iter().map(|(arrival, _)| arrival.event().size()).sum();
        if self.waiting.len() == MAX_ENTRIES && bytes < txoutbox_aws::MAX_BYTES {
            (0..FURTHER_REQUESTS).for_each(|_| self.request(&url, 0));
            asked_for += FURTHER_REQUESTS * MAX_ENTRIES;
            // A request that failed has delivered nothing that a later message could pass.
            longest_wait = longest_wait.max(self.take_replies().await.unwrap_or(Duration::MAX));
        }
        Ok(self.waiting.len() < asked_for && longest_wait < WAIT_IN_A_BACKLOG)
    }

    fn request(&mut self, url: &str, wait_seconds: i32) {
        let request = self.client.receive_message().queue_url(url).max_number_of_messages(MAX_ENTRIES as i32);
        let request = request
            .message_attribute_names("All")
            .set_message_system_attribute_names(Some([&wire::SYSTEM_ATTRIBUTES[..], &wire::TIMES].concat()));
        self.requests.spawn(
            request.visibility_timeout(self.visibility_seconds).wait_time_seconds(wait_seconds).send(),
        );
    }

    /// Waits for every request, also after one has failed. It returns the longest that a message has been in the queue.
    async fn take_replies(&mut self) -> Result<Duration> {
        let mut outcome = Ok(());
        let mut longest_wait = Duration::ZERO;
        while let Some(reply) = self.requests.join_next().await {
            match reply {
                Ok(Ok(reply)) => {
                    for message in reply.messages.unwrap_or_default() {
                        longest_wait = longest_wait.max(wire::wait(&message).unwrap_or(Duration::MAX));
                        self.waiting.push_back((wire::arrival(&self.name, &message), message.receipt_handle));
                    }
                }
                Ok(Err(error)) => outcome = Err(self.explained("ReceiveMessage", error)),
                Err(panic) => outcome = Err(self.unavailable(panic)),
            }
        }
        outcome.map(|()| longest_wait)
    }

    /// Hiding is only a help: a message whose time runs out comes again, and is a repeat.
    async fn hide_for(&self, seconds: i32) {
        let waiting = self.waiting.iter().filter_map(|(_, receipt)| receipt.as_ref());
        let held = Vec::from_iter(self.unacknowledged.iter().chain(waiting));
        let requests = held.chunks(MAX_ENTRIES).map(|receipts| {
            let entries = receipts.iter().enumerate().filter_map(|(place, receipt)| {
                let entry = ChangeMessageVisibilityBatchRequestEntry::builder().id(place.to_string());
                entry.receipt_handle(*receipt).visibility_timeout(seconds).build().ok()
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
        Error::new(ErrorKind::Unavailable, format!("cannot read the SQS queue {:?}", self.name))
            .with_source(cause)
    }

    /// The error of a request for `action`, with its fix where that is known.
    fn explained<E>(&self, action: &str, error: SdkError<E, HttpResponse>) -> Error
    where
        E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
    {
        let code = error.code().unwrap_or_default();
        let fix = if code.contains("NonExistentQueue") || code.contains("QueueDoesNotExist") {
            let region = self.client.config().region().map_or("", Region::as_ref);
            format!(
                "it does not exist in {region}, or this role may not see it; create it, or give the URL of one in another account or region"
            )
        } else if code.to_ascii_lowercase().starts_with("kms") {
            "its key cannot be used; enable the key, and grant kms:Decrypt".to_owned()
        } else if code.contains("AccessDenied") {
            format!("grant sqs:{action} to this role, and in the queue's policy if it is another account's")
        } else if matches!(error, SdkError::DispatchFailure(_) | SdkError::TimeoutError(_)) {
            "no request gets through; check the credentials, the region, and any endpoint or proxy".to_owned()
        } else {
            return self.unavailable(request_error(error));
        };
        Error::new(ErrorKind::Unavailable, format!("cannot read the SQS queue {:?}: {fix}", self.name))
            .with_source(request_error(error))
    }
}

#[async_trait]
impl Source for SqsSource {
    async fn receive(&mut self, subscription: &Subscription) -> Result<Batch> {
        self.visibility_seconds = subscription.lease().as_secs().clamp(3, 12 * 3600) as i32;
        let has_found_the_end = self.waiting.is_empty() && self.fetch().await?;
        let stream = format!("sqs/{}", self.name);
        let mut batch = Batch::new();
        self.unacknowledged.clear();
        while !batch.is_full()
            && let Some((arrival, receipt)) = self.waiting.pop_front()
        {
            batch.push(&stream, arrival);
            self.unacknowledged.extend(receipt);
        }
        if has_found_the_end && self.waiting.is_empty() {
            batch.reach_the_end();
        }
        Ok(batch)
    }

    async fn acknowledge(&mut self) -> Result<()> {
        let requests = self.unacknowledged.chunks(MAX_ENTRIES).map(|receipts| {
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
        let replies = try_join_all(requests).await;
        self.unacknowledged.clear();
        let replies = replies.map_err(|error| self.explained("DeleteMessage", error))?;
        match replies.iter().flat_map(|reply| reply.failed()).next() {
            Some(failed) => Err(self.unavailable(format!("SQS did not delete a message: {}", failed.code()))),
            None => Ok(()),
        }
    }

    async fn close(&mut self) {
        // A poll that is still open would take the messages that are handed back.
        let _ = timeout(LAST_REPLY_TIMEOUT, self.take_replies()).await;
        self.requests = JoinSet::new();
        self.hide_for(0).await;
        self.unacknowledged.clear();
        self.waiting.clear();
    }

    /// Each time that a message came again, it would be nearer to the queue's dead-letter queue.
    async fn keep_alive(&mut self) {
        self.hide_for(self.visibility_seconds).await;
    }

    /// A relay sends the topic of its name to it. SQS does not show a queue's subscriptions to SNS.
    fn topics(&self) -> Vec<String> {
        vec![self.name.clone()]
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
        let reply = reply.map_err(|error| self.explained("GetQueueAttributes", error))?;
        Ok(counts
            .iter()
            .all(|name| reply.attributes().and_then(|all| all.get(name)).is_some_and(|count| count == "0")))
    }
}

impl fmt::Debug for SqsSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqsSource").field("queue", &self.name).finish_non_exhaustive()
    }
}
