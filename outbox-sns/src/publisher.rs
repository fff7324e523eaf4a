use std::fmt;

use async_trait::async_trait;
use aws_sdk_sns::Client;
use aws_sdk_sns::config::retry::RetryConfig;
use txoutbox_aws::Batches;
use txoutbox_core::publisher::{Outcomes, SharedLimit};
use txoutbox_core::{Error, ErrorKind, Event, PublishError, Publisher, Result};

use crate::topics::Topics;

/// Publishes each event to the SNS topic of its name. A name that ends in `.fifo` is a FIFO topic.
pub struct SnsPublisher(Batches<Topics>);

impl SnsPublisher {
    /// A publisher to the topics of this account, in the region of a client that the service already has. Retries
    /// are left to the relay, and a request gets 10 s.
    pub fn new(client: &Client, account_id: &str) -> Result<Self> {
        let wrong = |message| Error::new(ErrorKind::Config, message);
        // The console shows it in groups of four.
        let account = account_id.trim().replace('-', "");
        if account.len() != 12 || !account.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(wrong("SNS needs the id of the AWS account that has the topics, which is 12 digits"));
        }
        let region =
            client.config().region().ok_or_else(|| wrong("the client for SNS has no region"))?.as_ref();
        let partition = match region.split('-').collect::<Vec<_>>()[..] {
            ["cn", ..] => "aws-cn",
            ["us", "gov", ..] => "aws-us-gov",
            ["eusc", ..] => "aws-eusc",
            _ => "aws",
        };
        let config = client
            .config()
            .to_builder()
            .retry_config(RetryConfig::disabled())
            .timeout_config(txoutbox_aws::timeouts());
        let prefix = format!("arn:{partition}:sns:{region}:{account}:");
        Ok(Self(Batches::new(Topics { client: Client::from_conf(config.build()), prefix })))
    }

    /// The same, with the usual `AWS_*` variables, profiles and roles.
    pub async fn from_env(account_id: &str) -> Result<Self> {
        Self::new(&Client::new(&txoutbox_aws::config_from_env().await?), account_id)
    }
}

#[async_trait]
impl Publisher for SnsPublisher {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        self.0.publish(event).await
    }

    fn publish_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        self.0.publish_batch(events)
    }

    fn max_in_flight(&self, topic: &str) -> usize {
        self.0.max_in_flight(topic)
    }

    fn shared_limit(&self, topic: &str) -> Option<SharedLimit> {
        self.0.shared_limit(topic)
    }

    async fn ping(&self) -> Option<Result<(), PublishError>> {
        self.0.ping().await
    }
}

impl fmt::Debug for SnsPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SnsPublisher").finish_non_exhaustive()
    }
}
