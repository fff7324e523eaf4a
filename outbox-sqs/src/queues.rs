//! A publisher's requests to SQS.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use aws_sdk_sqs::Client;
use aws_sdk_sqs::error::BuildError;
use aws_sdk_sqs::types::{MessageAttributeValue, SendMessageBatchRequestEntry};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use txoutbox_aws::{Entry, MAX_BYTES, Reply, Service, refusal};
use txoutbox_core::PublishError;

use crate::client::request_error;

const KNOWN_QUEUES: usize = 10_000;

pub(crate) struct Queues {
    client: Client,
    urls: Mutex<HashMap<String, Arc<OnceCell<String>>>>,
}

impl Queues {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, urls: Mutex::default() }
    }
}

fn request(entry: &Entry) -> Result<SendMessageBatchRequestEntry, BuildError> {
    let mut request =
        SendMessageBatchRequestEntry::builder().id(entry.position.to_string()).message_body(&entry.body);
    for (name, value) in &entry.attributes {
        let attribute = MessageAttributeValue::builder().data_type("String").string_value(value).build()?;
        request = request.message_attributes(name, attribute);
    }
    request
        .set_message_group_id(entry.group_id.clone())
        .set_message_deduplication_id(entry.deduplication_id.clone())
        .build()
}

#[async_trait]
impl Service for Queues {
    const NAME: &str = "SQS";
    const LONGEST_NAME: usize = 80;
    const BATCH_BYTES: usize = MAX_BYTES;

    async fn address(&self, queue: &str) -> Result<String, PublishError> {
        let cell = {
            let mut urls = self.urls.lock();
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

    async fn send(&self, url: String, entries: &[Entry]) -> Result<Reply, PublishError> {
        let requests =
            entries.iter().map(request).collect::<Result<_, _>>().map_err(PublishError::rejected)?;
        let request = self.client.send_message_batch().queue_url(url).set_entries(Some(requests));
        let reply = request.send().await.map_err(request_error)?;
        let failed = reply.failed().iter().map(|failed| {
            let error = refusal(
                Self::NAME,
                failed.code(),
                failed.message().unwrap_or_default(),
                failed.sender_fault(),
            );
            (failed.id().to_owned(), Err(error))
        });
        Ok(failed.chain(reply.successful().iter().map(|sent| (sent.id().to_owned(), Ok(())))).collect())
    }

    async fn ask(&self, queue: &str) -> Result<(), PublishError> {
        self.address(queue).await.map(drop)
    }
}
