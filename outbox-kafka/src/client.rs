//! The life of one librdkafka producer.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientConfig, ClientContext, Offset};
use txoutbox_core::{Event, Rotating};

use crate::wire::Placement;
use crate::{Token, config};

/// Stands for a delivery that the client reports and the broker has not confirmed.
pub(crate) const UNCONFIRMED: Code = Code::Inconsistent;

/// The client repeats a warning for each partition and each try, so one of a kind is logged this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Queues the event at once, and returns the wait for its acknowledgement.
pub(crate) fn produce(
    producer: &FutureProducer<Callbacks>,
    event: &Event,
) -> Result<impl Future<Output = Result<(), KafkaError>> + use<>, KafkaError> {
    let Placement { key, partition } = Placement::of(event).unwrap_or_default();
    let headers = event.wire_headers().filter(|(name, _)| !Placement::is_its_header(name));
    let headers = headers.fold(OwnedHeaders::new_with_capacity(2), |headers, (key, value)| {
        headers.insert(Header { key, value: Some(value) })
    });
    let mut record = FutureRecord::<[u8], [u8]>::to(event.topic()).headers(headers);
    record.key = key.as_deref().or(event.key().map(str::as_bytes));
    record.partition = partition;
    record.payload = event.payload().map(|payload| &payload[..]);
    let delivery = producer.send_result(record).map_err(|(error, _)| error)?;
    Ok(async {
        let delivery = delivery.await.map_err(|_| KafkaError::Canceled)?.map_err(|(error, _)| error)?;
        // When a write succeeds, the client concludes that its earlier ones to that partition did too.
        // But a broker that has refused a producer's first write accepts its second.
        match Offset::from_raw(delivery.offset) {
            Offset::Invalid => Err(KafkaError::MessageProduction(UNCONFIRMED)),
            _ => Ok(()),
        }
    })
}

/// Kafka refuses a whole batch for one message.
pub(crate) fn may_be_a_batch_mates(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(
            Code::MessageSizeTooLarge
                | Code::MessageBatchTooLarge
                | Code::InvalidRecord
                | Code::InvalidDifferentRecord
        )
    )
}

/// A producer that is made when it is first needed, and again when it has stopped working.
pub(crate) struct Client {
    pub config: ClientConfig,
    message_timeout: Duration,
    current: Mutex<Option<Arc<FutureProducer<Callbacks>>>>,
    /// When the first send since the last acknowledgement began.
    unanswered_since: Mutex<Option<Instant>>,
}

impl Client {
    pub(crate) fn new(config: ClientConfig) -> Self {
        let message_timeout = config::message_timeout(&config);
        Self { config, message_timeout, current: Mutex::default(), unanswered_since: Mutex::default() }
    }

    pub(crate) fn producer(&self, context: &Callbacks) -> Result<Arc<FutureProducer<Callbacks>>, KafkaError> {
        let mut current = self.current.lock();
        match &*current {
            Some(producer) => Ok(Arc::clone(producer)),
            None => {
                Ok(Arc::clone(current.insert(Arc::new(self.config.create_with_context(context.clone())?))))
            }
        }
    }

    pub(crate) async fn send(&self, context: &Callbacks, event: &Event) -> Result<(), KafkaError> {
        self.replace_if_silent();
        let producer = self.producer(context)?;
        let Err(error) = async { produce(&producer, event)?.await }.await else {
            *self.unanswered_since.lock() = None;
            context.clear();
            return Ok(());
        };
        if producer.client().fatal_error().is_some() {
            close(self.current.lock().take_if(|current| Arc::ptr_eq(current, &producer)));
            return Err(KafkaError::MessageProduction(Code::Fatal));
        }
        Err(error)
    }

    /// A cluster that is stopping can list no broker. The client then forgets every address, and does
    /// not always go back to the ones that it was given. This is checked before a send, because the
    /// caller may never wait for one to end.
    fn replace_if_silent(&self) {
        let mut since = self.unanswered_since.lock();
        let now = Instant::now();
        if now - *since.get_or_insert(now) >= self.message_timeout {
            *since = Some(now);
            close(self.current.lock().take());
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        close(self.current.lock().take());
    }
}

/// Dropping a producer blocks, so the last owner must not be a task.
fn close(producer: Option<Arc<FutureProducer<Callbacks>>>) {
    let Some(mut producer) = producer else { return };
    let _ = std::thread::Builder::new().spawn(move || {
        while let Err(shared) = Arc::try_unwrap(producer) {
            producer = shared;
            std::thread::sleep(Duration::from_millis(50));
        }
    });
}

/// What the client calls.
#[derive(Clone, Default)]
pub(crate) struct Callbacks {
    /// A message that times out does not say why. The client's last complaint does.
    complaint: Arc<Mutex<Option<ClientError>>>,
    /// When each kind of warning was last logged.
    warned_at: Arc<Mutex<HashMap<String, Instant>>>,
    pub tokens: Option<Rotating<Token>>,
}

#[derive(Clone)]
struct ClientError {
    reason: String,
    refuses_credentials: bool,
}

impl Callbacks {
    pub(crate) fn new(tokens: Option<Rotating<Token>>) -> Self {
        Self { tokens, ..Self::default() }
    }

    pub(crate) fn last_error(&self) -> Option<String> {
        self.complaint.lock().as_ref().map(|complaint| complaint.reason.clone())
    }

    pub(crate) fn refuses_credentials(&self) -> bool {
        self.complaint.lock().as_ref().is_some_and(|complaint| complaint.refuses_credentials)
    }

    pub(crate) fn warn(&self, kind: &str, reason: &str) {
        let mut warned_at = self.warned_at.lock();
        if warned_at.get(kind).is_some_and(|at| at.elapsed() < WARNING_INTERVAL) {
            return tracing::debug!(reason, "Kafka's client warns");
        }
        warned_at.insert(kind.to_owned(), Instant::now());
        tracing::warn!(reason, "Kafka's client warns");
    }

    /// The broker has answered, so the complaint does not explain the next failure.
    pub(crate) fn clear(&self) {
        *self.complaint.lock() = None;
    }
}

impl ClientContext for Callbacks {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    /// This may run on the runtime, so the token must be at hand.
    fn generate_oauth_token(&self, _: Option<&str>) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        let tokens =
            self.tokens.as_ref().ok_or("OAUTHBEARER needs sasl.oauthbearer.method=oidc, or `with_tokens`")?;
        Ok(tokens.current().for_the_client())
    }

    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        // `error` tells of a failed connection. One set of properties may serve a producer and a consumer.
        let is_no_news =
            facility == "FAIL" || facility == "CONFWARN" && message.contains("will be ignored by this");
        match level {
            RDKafkaLogLevel::Debug => tracing::trace!(facility, message, "librdkafka"),
            RDKafkaLogLevel::Info | RDKafkaLogLevel::Notice => {
                tracing::debug!(facility, message, "librdkafka")
            }
            _ if is_no_news => tracing::debug!(facility, message, "librdkafka"),
            _ => self.warn(facility, message),
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code();
        let complaint = ClientError {
            reason: reason.to_owned(),
            refuses_credentials: code == Some(Code::Authentication),
        };
        if code != Some(Code::AllBrokersDown) && self.complaint.lock().replace(complaint).is_none() {
            tracing::warn!(reason, "Kafka is unavailable; waiting for it");
        }
    }
}
