//! The requests to SNS.

use async_trait::async_trait;
use aws_sdk_sns::Client;
use aws_sdk_sns::error::BuildError;
use aws_sdk_sns::types::{MessageAttributeValue, PublishBatchRequestEntry};
use txoutbox_aws::{Entry, Reply, Service, refusal, request_error};
use txoutbox_core::PublishError;

use crate::subscribers::Subscribers;

pub(crate) struct Topics {
    pub client: Client,
    /// A topic's ARN, up to its name.
    pub prefix: String,
    /// `None` if the user accepts that a topic may have none.
    pub subscribers: Option<Subscribers>,
}

fn request(entry: &Entry) -> Result<PublishBatchRequestEntry, BuildError> {
    let mut request = PublishBatchRequestEntry::builder().id(entry.position.to_string()).message(&entry.body);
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
impl Service for Topics {
    const NAME: &str = "SNS";
    const LONGEST_NAME: usize = 256;
    /// Every topic takes a batch of this size. A topic may allow more for a single message.
    const BATCH_BYTES: usize = 256 << 10;

    async fn address(&self, name: &str) -> Result<String, PublishError> {
        let arn = format!("{}{name}", self.prefix);
        if let Some(subscribers) = &self.subscribers {
            subscribers.check(&self.client, &arn).await?;
        }
        Ok(arn)
    }

    async fn send(&self, arn: String, entries: &[Entry]) -> Result<Reply, PublishError> {
        let requests =
            entries.iter().map(request).collect::<Result<_, _>>().map_err(PublishError::rejected)?;
        let request =
            self.client.publish_batch().topic_arn(arn).set_publish_batch_request_entries(Some(requests));
        let reply = request.send().await.map_err(|error| request_error(Self::NAME, error))?;
        let failed = reply.failed().iter().map(|failed| {
            let error = refusal(
                Self::NAME,
                failed.code(),
                failed.message().unwrap_or_default(),
                failed.sender_fault(),
            );
            (failed.id().to_owned(), Err(error))
        });
        Ok(failed
            .chain(reply.successful().iter().filter_map(|sent| Some((sent.id()?.to_owned(), Ok(())))))
            .collect())
    }

    async fn ask(&self, name: &str) -> Result<(), PublishError> {
        let request = self.client.get_topic_attributes().topic_arn(format!("{}{name}", self.prefix));
        request.send().await.map(drop).map_err(|error| request_error(Self::NAME, error))
    }
}
