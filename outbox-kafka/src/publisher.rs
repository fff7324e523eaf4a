use std::fmt;
use std::time::Duration;

use async_trait::async_trait;
use rdkafka::ClientConfig;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::Producer;
use txoutbox_core::publisher::Durability;
use txoutbox_core::publisher::Limits;
use txoutbox_core::{Error, ErrorKind, Event, PublishError, Publisher, Result, Rotating};

use crate::client::{Callbacks, Client, UNCONFIRMED, may_be_a_batch_mates};
use crate::transactions::Transactions;
use crate::{Converter, Token, config, durability};

const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// Publishes each event to the Kafka topic of its name, with `acks=all` and idempotence.
///
/// The example of [`KafkaSource`](crate::KafkaSource) publishes with one.
pub struct KafkaPublisher {
    batching: Client,
    /// Sends one message per request, to find which one of a refused batch is at fault.
    single: Client,
    transactions: Option<Transactions>,
    callbacks: Callbacks,
    debezium: Option<Converter>,
}

impl KafkaPublisher {
    /// A publisher with any librdkafka properties. Those that would void a guarantee are refused. It
    /// does not wait for the broker.
    pub fn new(config: &ClientConfig) -> Result<Self> {
        Self::build(config, None)
    }

    /// The same for `sasl.mechanism=OAUTHBEARER`, with tokens of your own.
    pub fn with_tokens(config: &ClientConfig, tokens: Rotating<Token>) -> Result<Self> {
        Self::build(config, Some(tokens))
    }

    fn build(config: &ClientConfig, tokens: Option<Rotating<Token>>) -> Result<Self> {
        let config = config::for_producer(config)?;
        let mut single = config.clone();
        single.set("batch.num.messages", "1");
        let batching = Client::new(config);
        let callbacks = Callbacks::new(tokens);
        batching.producer(&callbacks).map_err(config::creation_error)?;
        Ok(Self { batching, single: Client::new(single), transactions: None, callbacks, debezium: None })
    }

    /// A publisher for `host:port`, or several with commas between them.
    pub fn connect(brokers: &str) -> Result<Self> {
        Self::new(ClientConfig::new().set("bootstrap.servers", brokers))
    }

    /// Writes keys, values and the `id` header as Debezium's outbox router does with this converter.
    #[must_use]
    pub fn debezium(self, converter: Converter) -> Self {
        Self { debezium: Some(converter), ..self }
    }

    /// Sends the backlog of a busy key in transactions, instead of one message per round trip.
    ///
    /// **Every consumer must set `isolation.level=read_committed`**, which is not the default of Java's
    /// client. Others may see aborted messages, and so see the key out of order.
    #[must_use]
    pub fn hot_key_transactions(self) -> Self {
        Self { transactions: Some(Transactions::new(&self.batching.config, self.callbacks.clone())), ..self }
    }

    /// The event as Kafka gets it.
    fn prepare(&self, event: &Event) -> Result<Event, PublishError> {
        if !crate::wire::is_topic(event.topic()) {
            return Err(PublishError::rejected(
                "a Kafka topic has 1 to 249 letters, digits, '.', '_' and '-'",
            ));
        }
        crate::wire::Placement::of(event)?;
        self.debezium.map_or_else(|| Ok(event.clone()), |converter| converter.convert(event))
    }

    fn classify(&self, error: KafkaError, event: &Event) -> PublishError {
        let explain = |message| Error::new(ErrorKind::Other, message).with_source(error.clone());
        match error.rdkafka_error_code() {
            Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) => {
                PublishError::too_large(explain(format!(
                    "the message, with {} bytes of payload, is over Kafka's size limit (max.message.bytes of the topic, \
                 or message.max.bytes of the client)",
                    event.payload().map_or(0, |payload| payload.len())
                )))
            }
            Some(Code::InvalidRecord | Code::InvalidTopic) => PublishError::rejected(error),
            Some(Code::UnknownPartition) if let Some(partition) = event.header(Event::PARTITION_HEADER) => {
                PublishError::failed(explain(format!(
                    "Kafka's topic {:?} has no partition {partition}",
                    event.topic()
                )))
            }
            Some(Code::UnknownTopic | Code::UnknownTopicOrPartition | Code::UnknownPartition) => {
                PublishError::failed(explain(format!("Kafka has no topic {:?}; create it", event.topic())))
            }
            Some(Code::TopicAuthorizationFailed | Code::PolicyViolation | Code::InvalidTimestamp) => {
                PublishError::failed(error)
            }
            Some(UNCONFIRMED) => {
                PublishError::unavailable("Kafka did not confirm that it stored the message")
            }
            _ => self.unavailable(error),
        }
    }

    fn unavailable(&self, error: KafkaError) -> PublishError {
        let Some(reason) = self.callbacks.last_error() else { return PublishError::unavailable(error) };
        let message = format!("{error}; the client last reported: {reason}");
        PublishError::unavailable(Error::new(ErrorKind::Unavailable, message).with_source(error))
            .with_refused_credentials(self.callbacks.refuses_credentials())
    }
}

#[async_trait]
impl Publisher for KafkaPublisher {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        let event = &self.prepare(event)?;
        let mut outcome = self.batching.send(&self.callbacks, event).await;
        if outcome.as_ref().is_err_and(may_be_a_batch_mates) {
            outcome = self.single.send(&self.callbacks, event).await;
        }
        outcome.map_err(|error| self.classify(error, event))
    }

    fn limits(&self, _topic: &str) -> Limits {
        Limits::default().with_run(if self.transactions.is_some() { usize::MAX } else { 1 })
    }

    /// If Kafka refuses a message, it halves the run until that one is left out. Only a message that
    /// went alone is ever blamed.
    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        let Some(first) = events.first() else { return Ok(0) };
        let mut run: Vec<_> = events.iter().map_while(|event| self.prepare(event).ok()).collect();
        while let Some(transactions) = self.transactions.as_ref().filter(|_| run.len() > 1) {
            match transactions.send(run.clone()).await {
                Ok(()) => {
                    self.callbacks.clear();
                    return Ok(run.len());
                }
                Err(error) if may_be_a_batch_mates(&error) => run.truncate(run.len() / 2),
                Err(_) => break,
            }
        }
        self.publish(first).await.map(|()| 1)
    }

    async fn ping(&self) -> Option<Result<(), PublishError>> {
        let producer = self.batching.producer(&self.callbacks);
        let asked = tokio::task::spawn_blocking(move || {
            producer?.client().fetch_metadata(None, PING_TIMEOUT).map(drop)
        });
        Some(asked.await.ok()?.inspect(|()| self.callbacks.clear()).map_err(|error| self.unavailable(error)))
    }

    async fn durability(&self, topic: &str) -> Option<Result<Durability, PublishError>> {
        // rdkafka's admin client never asks for a token.
        if self.callbacks.tokens.is_some() {
            return None;
        }
        let config = self.batching.config.clone();
        let topic = crate::wire::is_topic(topic).then(|| topic.to_owned())?;
        let asked = tokio::task::spawn_blocking(move || durability::of_topic(&config, &topic));
        Some(asked.await.ok()?.map_err(PublishError::unavailable))
    }
}

impl fmt::Debug for KafkaPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaPublisher").finish_non_exhaustive()
    }
}
