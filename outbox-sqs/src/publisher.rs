use std::fmt;

use async_trait::async_trait;
use aws_sdk_sqs::Client;
use txoutbox_aws::Batches;
use txoutbox_core::publisher::{Limits, Outcomes};
use txoutbox_core::{Event, PublishError, Publisher, Result};

use crate::queues::Queues;

/// Publishes each event to the queue of its topic's name. A name that ends in `.fifo` is a FIFO queue.
///
/// The example of [`SqsSource`](crate::SqsSource) publishes with one.
pub struct SqsPublisher(Batches<Queues>);

impl SqsPublisher {
    /// A publisher with the settings of a client that the service already has. Retries are left to
    /// the relay, and a request gets 10 s.
    pub fn new(client: &Client) -> Self {
        Self(Batches::new(Queues::new(crate::client::impatient(client))))
    }

    /// A publisher with the usual `AWS_*` variables, profiles and roles.
    pub async fn from_env() -> Result<Self> {
        Ok(Self::new(&crate::client::from_env(None).await?))
    }
}

#[async_trait]
impl Publisher for SqsPublisher {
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

impl fmt::Debug for SqsPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqsPublisher").finish_non_exhaustive()
    }
}
