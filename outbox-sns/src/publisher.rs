use std::fmt;

use async_trait::async_trait;
use aws_sdk_sns::Client;
use aws_sdk_sns::config::retry::RetryConfig;
use txoutbox_aws::Batches;
use txoutbox_core::publisher::{Limits, Outcomes};
use txoutbox_core::{Error, ErrorKind, Event, PublishError, Publisher, Result};

use crate::subscribers::Subscribers;
use crate::topics::Topics;

/// Publishes each event to the SNS topic of its name. A name that ends in `.fifo` is a FIFO topic.
///
#[cfg_attr(with_servers, doc = "```")]
#[cfg_attr(not(with_servers), doc = "```no_run")]
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_sns as sns; }
/// use txoutbox::sns::SnsPublisher;
/// use txoutbox::{Message, Relay, memory::MemoryStore};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # use txoutbox::sns::aws_sdk_sns::{Client, Config, config::{BehaviorVersion, Credentials, Region}};
/// # let config = Config::builder().behavior_version(BehaviorVersion::latest()).http_client(txoutbox::sns::http_client());
/// # let config = config.credentials_provider(Credentials::new("test", "test", None, None, "test")).region(Region::new("us-east-1"));
/// # let client = Client::from_conf(config.endpoint_url(std::env::var("TEST_SNS_ENDPOINT")?).build());
/// # let topic = &*format!("example_{}", txoutbox::Uuid::now_v7().simple());
/// # let arn = client.create_topic().name(topic).send().await?.topic_arn;
/// # client.subscribe().set_topic_arn(arn).protocol("email").endpoint("shop@example.com").send().await?;
/// let store = MemoryStore::new();
/// store.enqueue(Message::new(topic, "paid"))?;
/// let publisher = SnsPublisher::new(&client, "123456789012")?;
/// Relay::new(store.clone(), publisher).max_attempts(1).drain().await?;
/// assert!(store.unsent().is_empty() && store.dead().is_empty());
/// # Ok(()) }
/// ```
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
        let client = Client::from_conf(config.build());
        Ok(Self(Batches::new(Topics { client, prefix, subscribers: Some(Subscribers::default()) })))
    }

    /// The same, with the usual `AWS_*` variables, profiles and roles.
    pub async fn from_env(account_id: &str) -> Result<Self> {
        Self::new(&Client::new(&txoutbox_aws::config_from_env(None).await?), account_id)
    }

    /// Also publishes to a topic that has no subscription, where SNS drops the message.
    #[must_use]
    pub fn accept_loss(mut self) -> Self {
        self.0.service_mut().subscribers = None;
        self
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

    fn limits(&self, topic: &str) -> Limits {
        self.0.limits(topic)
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
