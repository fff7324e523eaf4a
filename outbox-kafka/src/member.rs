//! One member of a consumer group. Whatever asks the broker here blocks.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::FutureExt;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance, StreamConsumer};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};
use txoutbox_core::{Error, ErrorKind, PublishError, Result};

use crate::client::Callbacks;
use crate::config;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Context {
    callbacks: Callbacks,
    is_assigned: AtomicBool,
}

impl ClientContext for Context {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn generate_oauth_token(&self, config: Option<&str>) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        self.callbacks.generate_oauth_token(config)
    }

    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        if facility == "OFFSET" && matches!(level, RDKafkaLogLevel::Warning) {
            tracing::error!(
                message,
                "Kafka no longer has the next message; it may have expired before it was received"
            );
        }
        self.callbacks.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.callbacks.error(error, reason);
    }
}

impl ConsumerContext for Context {
    fn post_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        self.is_assigned.store(matches!(rebalance, Rebalance::Assign(_)), Relaxed);
    }
}

pub(crate) struct Member {
    pub consumer: StreamConsumer<Context>,
    topics: Vec<String>,
}

impl Member {
    pub(crate) fn join(
        config: &ClientConfig,
        callbacks: Callbacks,
        topics: Vec<String>,
        from_latest: bool,
    ) -> Result<Self> {
        let has_tokens = callbacks.tokens.is_some();
        let context = Context { callbacks, is_assigned: AtomicBool::new(false) };
        let member =
            Self { consumer: config.create_with_context(context).map_err(config::creation_error)?, topics };
        if has_tokens {
            // The client asks for its first token in a poll. It has no subscription yet.
            drop(member.consumer.recv().now_or_never());
        }
        if from_latest {
            member.skip_history().map_err(|error| member.unavailable(error))?;
        }
        let topics: Vec<_> = member.topics.iter().map(String::as_str).collect();
        member.consumer.subscribe(&topics).map_err(config::creation_error)?;
        Ok(member)
    }

    /// Commits the ends of the topics that the group has never read. `auto.offset.reset=latest` would skip
    /// again at each restart, on a partition that has had no message yet.
    fn skip_history(&self) -> KafkaResult<()> {
        for topic in &self.topics {
            let metadata = self.consumer.fetch_metadata(Some(topic), REQUEST_TIMEOUT)?;
            let mut ends = TopicPartitionList::new();
            for partition in metadata.topics().iter().flat_map(|topic| topic.partitions()) {
                let (_, end) = self.consumer.fetch_watermarks(topic, partition.id(), REQUEST_TIMEOUT)?;
                ends.add_partition_offset(topic, partition.id(), Offset::Offset(end))?;
            }
            let is_new = |committed: TopicPartitionList| {
                committed.elements().iter().all(|one| one.offset() == Offset::Invalid)
            };
            if ends.count() > 0 && is_new(self.consumer.committed_offsets(ends.clone(), REQUEST_TIMEOUT)?) {
                self.consumer.commit(&ends, CommitMode::Sync)?;
            }
        }
        Ok(())
    }

    /// Fails unless the broker answers, and has each topic.
    pub(crate) fn probe(&self) -> Result<()> {
        for topic in &self.topics {
            let metadata = self
                .consumer
                .fetch_metadata(Some(topic), REQUEST_TIMEOUT)
                .map_err(|error| self.unavailable(error))?;
            if let Some(code) = metadata.topics().iter().find_map(|topic| topic.error()) {
                let message =
                    format!("cannot read the Kafka topic {topic:?}; create it, or check the rights");
                return Err(Error::new(ErrorKind::Unavailable, message)
                    .with_source(KafkaError::MetadataFetch(code.into())));
            }
        }
        self.consumer.context().callbacks.clear();
        Ok(())
    }

    /// Whether it has its partitions, and has read each to its end.
    pub(crate) fn is_at_the_end(&self) -> KafkaResult<bool> {
        if !self.consumer.context().is_assigned.load(Relaxed) {
            return Ok(false);
        }
        let positions = self.consumer.position()?;
        for one in positions.elements() {
            let (start, end) =
                self.consumer.fetch_watermarks(one.topic(), one.partition(), REQUEST_TIMEOUT)?;
            let mut offset = one.offset();
            if offset == Offset::Invalid {
                let mut asked = TopicPartitionList::new();
                asked.add_partition(one.topic(), one.partition());
                offset = self
                    .consumer
                    .committed_offsets(asked, REQUEST_TIMEOUT)?
                    .elements()
                    .first()
                    .map_or(offset, |one| one.offset());
            }
            if offset.to_raw().unwrap_or(start).max(start) < end {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn unavailable(&self, error: KafkaError) -> Error {
        let callbacks = &self.consumer.context().callbacks;
        let reason = callbacks.last_error().unwrap_or("Kafka does not answer".to_owned());
        let cause =
            PublishError::unavailable(error).with_refused_credentials(callbacks.refuses_credentials());
        Error::new(ErrorKind::Unavailable, reason).with_source(cause)
    }
}
