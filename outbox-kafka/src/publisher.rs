use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientConfig, ClientContext};
use txoutbox_core::{Event, PublishError, Publisher, Result};

use crate::{Converter, config};

const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// Publishes each event to the Kafka topic of its name, with `acks=all` and idempotence.
pub struct KafkaPublisher {
    batching: Client,
    /// Sends one message per request, to find which one of a refused batch is at fault.
    single: Client,
    last_error: LastError,
    debezium: Option<Converter>,
}

impl KafkaPublisher {
    /// A publisher with any librdkafka properties. Those that would void a guarantee are refused. It
    /// does not wait for the broker.
    pub fn new(config: &ClientConfig) -> Result<Self> {
        let config = config::for_producer(config)?;
        let mut single = config.clone();
        single.set("batch.num.messages", "1");
        let (batching, last_error) = (Client::new(config), LastError::default());
        batching.producer(&last_error).map_err(config::creation_error)?;
        Ok(Self { batching, single: Client::new(single), last_error, debezium: None })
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

    async fn send(&self, client: &Client, event: &Event) -> Result<(), KafkaError> {
        let producer = client.producer(&self.last_error)?;
        let headers =
            event.wire_headers().fold(OwnedHeaders::new_with_capacity(2), |headers, (key, value)| {
                headers.insert(Header { key, value: Some(value) })
            });
        let mut record = FutureRecord::<str, [u8]>::to(event.topic()).headers(headers);
        (record.key, record.payload) = (event.key(), event.payload().map(|payload| &payload[..]));
        let outcome = match producer.send_result(record).map_err(|(error, _)| error) {
            Ok(delivery) => delivery
                .await
                .map_or(Err(KafkaError::Canceled), |sent| sent.map(drop).map_err(|(error, _)| error)),
            Err(error) => Err(error),
        };
        if outcome.is_err() && producer.client().fatal_error().is_some() {
            client.replace(&producer);
            return Err(KafkaError::MessageProduction(Code::Fatal));
        }
        outcome
    }

    fn classify(&self, error: KafkaError, event: &Event) -> PublishError {
        match error.rdkafka_error_code() {
            Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) => PublishError::rejected(format!(
                "the message, with {} bytes of payload, is over Kafka's size limit (max.message.bytes of the topic, \
                 or message.max.bytes of the client)",
                event.payload().map_or(0, |payload| payload.len())
            )),
            Some(Code::InvalidRecord | Code::InvalidTopic) => PublishError::rejected(error),
            Some(Code::UnknownTopic | Code::UnknownTopicOrPartition | Code::UnknownPartition) => {
                PublishError::failed(format!("Kafka has no topic {:?}; create it", event.topic()))
            }
            Some(Code::TopicAuthorizationFailed | Code::PolicyViolation | Code::InvalidTimestamp) => {
                PublishError::failed(error)
            }
            _ => self.unavailable(&error),
        }
    }

    fn unavailable(&self, error: &KafkaError) -> PublishError {
        PublishError::unavailable(match &*lock(&self.last_error.0) {
            Some(reason) => format!("{error}; the client last reported: {reason}"),
            None => error.to_string(),
        })
    }
}

#[async_trait]
impl Publisher for KafkaPublisher {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        let topic = event.topic();
        let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if topic.len() > 249 || matches!(topic, "" | "." | "..") || !topic.bytes().all(legal) {
            return Err(PublishError::rejected(
                "a Kafka topic has 1 to 249 letters, digits, '.', '_' and '-'",
            ));
        }
        let converted = self.debezium.map(|converter| converter.convert(event)).transpose()?;
        let event = converted.as_ref().unwrap_or(event);
        let mut outcome = self.send(&self.batching, event).await;
        if let Some(
            Code::MessageSizeTooLarge
            | Code::MessageBatchTooLarge
            | Code::InvalidRecord
            | Code::InvalidDifferentRecord,
        ) = outcome.as_ref().err().and_then(KafkaError::rdkafka_error_code)
        {
            outcome = self.send(&self.single, event).await;
        }
        outcome.map_err(|error| self.classify(error, event))
    }

    async fn ping(&self) -> Option<Result<(), PublishError>> {
        let producer = self.batching.producer(&self.last_error);
        let asked = tokio::task::spawn_blocking(move || {
            producer?.client().fetch_metadata(None, PING_TIMEOUT).map(drop)
        });
        Some(asked.await.ok()?.map_err(|error| self.unavailable(&error)))
    }
}

impl fmt::Debug for KafkaPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaPublisher").finish_non_exhaustive()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A producer that is made when it is first needed, and again after a fatal error.
struct Client {
    config: ClientConfig,
    current: Mutex<Option<Arc<FutureProducer<LastError>>>>,
}

impl Client {
    fn new(config: ClientConfig) -> Self {
        Self { config, current: Mutex::default() }
    }

    fn producer(&self, context: &LastError) -> Result<Arc<FutureProducer<LastError>>, KafkaError> {
        let mut current = lock(&self.current);
        match &*current {
            Some(producer) => Ok(Arc::clone(producer)),
            None => {
                Ok(Arc::clone(current.insert(Arc::new(self.config.create_with_context(context.clone())?))))
            }
        }
    }

    fn replace(&self, broken: &Arc<FutureProducer<LastError>>) {
        close(lock(&self.current).take_if(|current| Arc::ptr_eq(current, broken)));
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        close(lock(&self.current).take());
    }
}

/// Dropping a producer blocks, so the last owner must not be a task.
fn close(producer: Option<Arc<FutureProducer<LastError>>>) {
    let Some(mut producer) = producer else { return };
    let _ = std::thread::Builder::new().spawn(move || {
        while let Err(shared) = Arc::try_unwrap(producer) {
            producer = shared;
            std::thread::sleep(Duration::from_millis(50));
        }
    });
}

/// A message that times out does not say why. The client's last complaint does.
#[derive(Clone, Default)]
struct LastError(Arc<Mutex<Option<String>>>);

impl ClientContext for LastError {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, message, "librdkafka");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown)
            && lock(&self.0).replace(reason.to_owned()).is_none()
        {
            tracing::warn!(reason, "Kafka is unavailable; waiting for it");
        }
    }
}
