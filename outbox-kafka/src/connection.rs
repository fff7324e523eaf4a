//! The life of one librdkafka consumer. A source has three: one reads, one surveys and commits, and one looks up single
//! messages. A broker answers a connection's requests in turn, so with fewer they would wait for each other's fetches.
//! A fourth asks for [high watermarks](crate::watermarks).

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::{ClientConfig, ClientContext};
use txoutbox_core::{BoxError, Error, ErrorKind, PublishError, Result};

use crate::client::Callbacks;
use crate::config;

/// The id that a topic has until the broker has told the real one.
const NO_TOPIC_ID: &str = "AAAAAAAAAAAAAAAAAAAAAA";

/// What connections are made from.
#[derive(Clone)]
pub(crate) struct Connector {
    pub config: ClientConfig,
    pub callbacks: Callbacks,
}

impl Connector {
    /// Opens a connection with the properties that `adapt` makes of ours. It blocks.
    pub(crate) fn open(&self, adapt: impl FnOnce(&mut ClientConfig)) -> Result<Connection> {
        let mut config = self.config.clone();
        adapt(&mut config);
        let context = Context {
            callbacks: self.callbacks.clone(),
            is_disturbed: AtomicBool::new(false),
            log_lines: AtomicUsize::new(0),
        };
        let connection =
            Connection(Some(config.create_with_context(context).map_err(config::creation_error)?));
        // The client asks for its first token in a poll.
        connection.serve();
        Ok(connection)
    }

    /// A request that times out does not say why. The client's last complaint does.
    pub(crate) fn unavailable(&self, what: &str, error: KafkaError) -> Error {
        let message = match self.callbacks.last_error() {
            Some(reason) => format!("{what}: {reason}"),
            None => what.to_owned(),
        };
        let cause =
            PublishError::unavailable(error).with_refused_credentials(self.callbacks.refuses_credentials());
        Error::new(ErrorKind::Unavailable, message).with_source(cause)
    }
}

pub(crate) struct Connection(Option<BaseConsumer<Context>>);

impl Connection {
    /// The next message or error, if the client has one. It waits for nothing.
    pub(crate) fn poll_now(&self) -> Option<KafkaResult<BorrowedMessage<'_>>> {
        loop {
            // A poll that finds a line of the log returns nothing, as if the queue were empty.
            let log_lines = self.context().log_lines.load(Relaxed);
            let polled = self.poll(Duration::ZERO);
            if polled.is_some() || self.context().log_lines.load(Relaxed) == log_lines {
                return polled;
            }
        }
    }

    /// Runs the callbacks of a client that has no partitions.
    pub(crate) fn serve(&self) {
        while self.poll_now().is_some() {}
    }

    /// Whether what it yields from now on may be of another log. That needs [`config::watch_for_changes`].
    pub(crate) fn is_disturbed(&self) -> bool {
        self.context().is_disturbed.load(Relaxed)
    }
}

impl Deref for Connection {
    type Target = BaseConsumer<Context>;

    fn deref(&self) -> &Self::Target {
        self.0.as_ref().expect("only `drop` takes the client")
    }
}

/// Dropping a client blocks, which a task must not.
impl Drop for Connection {
    fn drop(&mut self) {
        if tokio::runtime::Handle::try_current().is_ok() {
            let consumer = self.0.take();
            drop(on_a_thread(move || drop(consumer)));
        }
    }
}

pub(crate) struct Context {
    callbacks: Callbacks,
    is_disturbed: AtomicBool,
    log_lines: AtomicUsize,
}

impl ClientContext for Context {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn generate_oauth_token(&self, config: Option<&str>) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        self.callbacks.generate_oauth_token(config)
    }

    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.log_lines.fetch_add(1, Relaxed);
        if tells_of_a_change(facility, message) {
            self.is_disturbed.store(true, Relaxed);
        }
        self.callbacks.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        match error.rdkafka_error_code() {
            // A client that has lost every broker may have forgotten their addresses too.
            Some(Code::AllBrokersDown) => self.is_disturbed.store(true, Relaxed),
            // A lookup tells whether the batch is at fault, or only our limit.
            Some(Code::PartitionEOF | Code::BadCompression | Code::BadMessage) => {}
            _ if is_about_the_connection(&error) => self.callbacks.error(error, reason),
            code => self.callbacks.warn(&format!("{code:?}"), reason),
        }
    }
}

impl ConsumerContext for Context {}

/// The client goes on from its old offset after a lost connection, and in a topic that was made anew. Only its log tells
/// of either, and that shares a queue with the messages, so the line comes before any message from after the change.
fn tells_of_a_change(facility: &str, message: &str) -> bool {
    match facility {
        "METADATA" => {
            message.split_once(" changed id from ").is_some_and(|(_, ids)| !ids.contains(NO_TOPIC_ID))
        }
        // Nothing is fetched over these two.
        "FAIL" if message.contains("/bootstrap: ") || message.contains("GroupCoordinator") => false,
        "FAIL" => message.contains(" in state UP"),
        _ => false,
    }
}

/// Whether the client tries again by itself, with no message passed over.
pub(crate) fn is_about_the_connection(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(
            Code::BrokerTransportFailure
                | Code::AllBrokersDown
                | Code::Resolve
                | Code::SSL
                | Code::Authentication
                | Code::OperationTimedOut
                | Code::GroupAuthorizationFailed
        )
    )
}

/// Work that has begun, and goes on if this is dropped.
pub(crate) type Task<T> = BoxFuture<'static, Result<T>>;

/// Starts a call that waits for the broker. On the runtime's own threads, it would keep the process from ending.
pub(crate) fn on_a_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Task<T> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    let started = std::thread::Builder::new().spawn(move || drop(done.send(work())));
    async move {
        started.map_err(stopped)?;
        outcome.await.map_err(stopped)
    }
    .boxed()
}

/// The outcome of a task that has ended, which is then taken away.
pub(crate) fn take_if_done<T>(task: &mut Option<Task<T>>) -> Option<Result<T>> {
    let outcome = task.as_mut()?.now_or_never()?;
    *task = None;
    Some(outcome)
}

pub(crate) fn stopped(cause: impl Into<BoxError>) -> Error {
    Error::new(ErrorKind::Other, "the Kafka client has stopped").with_source(cause)
}
