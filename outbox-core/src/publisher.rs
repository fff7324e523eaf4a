//! Sending events to a broker.

use std::error::Error as StdError;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use auto_impl::auto_impl;
use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{FutureExt, StreamExt};

use crate::error::describe;
pub use crate::permits::{Permit, Permits, SharedLimit};
use crate::{BoxError, Event};

/// The outcomes of a batch as they arrive, each with its event's position in the batch.
pub type Outcomes<'a> = BoxStream<'a, (usize, Result<(), PublishError>)>;

/// Sends events to a broker. Only [`publish`](Self::publish) is required.
///
/// Order, retries and timeouts are the relay's business. It never has two calls for one key in flight,
/// and a batch has one message of each key, so a publisher may send a batch in any order. It drops a
/// future that takes too long, and treats the outcome as unknown.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use tokio::sync::mpsc;
/// use txoutbox::memory::MemoryStore;
/// use txoutbox::{Event, Message, PublishError, Publisher, Relay, async_trait};
///
/// struct Channel(mpsc::Sender<Event>);
///
/// #[async_trait]
/// impl Publisher for Channel {
///     async fn publish(&self, event: &Event) -> Result<(), PublishError> {
///         self.0.send(event.clone()).await.map_err(|_| PublishError::unavailable("nothing receives"))
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let (store, (sender, mut receiver)) = (MemoryStore::new(), mpsc::channel(10));
/// store.enqueue(Message::new("orders", "paid"))?;
/// Relay::new(store, Channel(sender)).run_until_empty(std::future::pending()).await?;
/// assert_eq!(receiver.try_recv()?.topic(), "orders");
/// # Ok(()) }
/// ```
#[async_trait]
#[auto_impl(Arc, Box)]
pub trait Publisher: Send + Sync {
    /// Returns `Ok` only once the broker has durably acknowledged the event.
    async fn publish(&self, event: &Event) -> Result<(), PublishError>;

    /// Sends many events, and reports each outcome once, as it arrives. By default it calls
    /// [`publish`](Self::publish) for all of them at once.
    ///
    /// A failure that a whole batch, channel or connection shares is
    /// [`Unavailable`](FailureClass::Unavailable) until one message reproduces it alone.
    fn publish_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        let sends = events.into_iter().enumerate().map(|(position, event)| async move {
            let sent = AssertUnwindSafe(self.publish(&event)).catch_unwind().await;
            (position, sent.unwrap_or_else(|_| Err(PublishError::failed("the publisher panicked"))))
        });
        sends.collect::<FuturesUnordered<_>>().boxed()
    }

    /// The most messages of `topic` that are worth having in flight. A publisher that bounds its
    /// concurrency says so here, or messages would time out in its queue.
    fn max_in_flight(&self, topic: &str) -> usize {
        let _ = topic;
        usize::MAX
    }

    /// The limit that `topic` shares with others, if the publisher has one for all of its requests.
    /// The relay keeps the last eighth of it for topics that have nothing in flight.
    fn shared_limit(&self, topic: &str) -> Option<SharedLimit> {
        let _ = topic;
        None
    }

    /// The most events for one call of [`publish_run`](Self::publish_run). With the default of 1 the
    /// relay never calls it, and a key gets one message per round trip.
    fn max_run(&self, topic: &str) -> usize {
        let _ = topic;
        1
    }

    /// Sends the next events of one busy key, all on one topic. **Whatever happens, even after this
    /// future is dropped, consumers must see none of them without all those before it.**
    ///
    /// It returns how many are durably acknowledged, which is at least one, or why the first is not.
    /// The relay offers the rest again.
    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        let Some(first) = events.first() else { return Ok(0) };
        self.publish(first).await.map(|()| 1)
    }

    /// Names the places that `topics` go to, if those take every topic alike, as a webhook's URL or an inbox does.
    /// Dead letters must go somewhere else. The names are only compared, and never shown.
    fn endpoints(&self, topics: Topics<'_>) -> Vec<String> {
        let _ = topics;
        Vec::new()
    }

    /// Checks that the broker answers, without publishing. `None` means that there is no way to tell.
    async fn ping(&self) -> Option<Result<(), PublishError>> {
        None
    }

    /// What the broker's settings make of an acknowledgement for `topic`. `None` means that there is no way to tell.
    async fn durability(&self, topic: &str) -> Option<Result<Durability, PublishError>> {
        let _ = topic;
        None
    }
}

/// Which topics a question is about.
#[derive(Clone, Copy, Debug)]
pub enum Topics<'a> {
    /// This one.
    Only(&'a str),
    /// Every other.
    AllBut(&'a str),
}

/// Sends as one batch those that are an event. The others have their outcome already.
pub(crate) fn publish_the_ready(
    publisher: &dyn Publisher,
    candidates: Vec<(usize, Result<Option<Event>, PublishError>)>,
) -> Outcomes<'_> {
    let (mut known, mut positions, mut events) = (Vec::new(), Vec::new(), Vec::new());
    for (position, candidate) in candidates {
        match candidate {
            Ok(Some(event)) => {
                positions.push(position);
                events.push(event);
            }
            outcome => known.push((position, outcome.map(drop))),
        }
    }
    let sent = if events.is_empty() { stream::empty().boxed() } else { publisher.publish_batch(events) };
    let sent = sent.flat_map(move |(place, outcome)| {
        stream::iter(positions.get(place).map(|&position| (position, outcome)))
    });
    stream::iter(known).chain(sent).boxed()
}

/// How well a broker keeps what it has acknowledged. A text names the setting, and its fix.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    /// It outlasts the loss of a node.
    Safe,
    /// A crash or a failover can lose it.
    AtRisk(String),
    /// The publisher takes no acknowledgement, so messages fail or wait.
    Refused(String),
}

/// What a failure means for the message. There will be no fourth class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FailureClass {
    /// It can never go as it is. The relay marks it dead.
    Rejected,
    /// It may pass later. The relay counts an attempt and retries with backoff.
    Failed,
    /// The broker is down, throttling or silent. The relay counts nothing and retries.
    Unavailable,
}

impl FailureClass {
    /// The name in logs and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Failed => "failed",
            Self::Unavailable => "unavailable",
        }
    }
}

/// Why a publish did not succeed. Its text is stored and logged: keep secrets and payloads out.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::PublishError;
/// use txoutbox::publisher::FailureClass;
///
/// fn of_status(status: u16) -> PublishError {
///     match status {
///         413 => PublishError::rejected("it is too large"), // Dead at once
///         429 | 503 => PublishError::unavailable("the server is busy"), // Retried, and never counted
///         _ => PublishError::failed(format!("the status is {status}")), // Retried, and counted
///     }
/// }
///
/// assert_eq!(of_status(503).class(), FailureClass::Unavailable);
/// ```
#[derive(Clone)]
pub struct PublishError {
    class: FailureClass,
    cause: Arc<dyn StdError + Send + Sync>,
    retry_after: Option<Duration>,
    /// It is not counted, and yet says nothing about other messages.
    pub(crate) is_own: bool,
    pub(crate) refuses_credentials: bool,
    is_expiry: bool,
    /// Whose handler it comes from, when a death hook gets it.
    pub(crate) consumer: Option<Arc<str>>,
}

impl PublishError {
    /// A failure of the given class.
    pub fn new(class: FailureClass, cause: impl Into<BoxError>) -> Self {
        Self {
            class,
            cause: cause.into().into(),
            retry_after: None,
            is_own: false,
            refuses_credentials: false,
            is_expiry: false,
            consumer: None,
        }
    }

    /// This message can never go as it is: too large, or malformed.
    pub fn rejected(cause: impl Into<BoxError>) -> Self {
        Self::new(FailureClass::Rejected, cause)
    }

    /// This message may pass later: a missing topic, no route, a 500.
    pub fn failed(cause: impl Into<BoxError>) -> Self {
        Self::new(FailureClass::Failed, cause)
    }

    /// The broker is down, throttling or silent, and may or may not have the message.
    pub fn unavailable(cause: impl Into<BoxError>) -> Self {
        Self::new(FailureClass::Unavailable, cause)
    }

    /// A handler's timeout or conflict. It counts no attempt, backs off like a failure, and pauses no topic.
    pub(crate) fn interrupted(cause: impl Into<BoxError>) -> Self {
        Self { is_own: true, ..Self::unavailable(cause) }
    }

    pub(crate) fn expired(time: SystemTime) -> Self {
        Self { is_expiry: true, ..Self::rejected(format!("it expired at {}", crate::time::write(time))) }
    }

    /// Whether the message was not sent because it had [expired](crate::Message::expires_at).
    pub fn is_expiry(&self) -> bool {
        self.is_expiry
    }

    pub(crate) fn is_outage(&self) -> bool {
        self.class == FailureClass::Unavailable && !self.is_own
    }

    /// Asks the relay to wait this long before it retries the message. It waits an hour at most.
    #[must_use]
    pub fn with_retry_after(mut self, wait: Duration) -> Self {
        self.retry_after = Some(wait);
        self
    }

    /// Says whether the broker refused the login. The class stays, and the relay's [`Health`](crate::Health) tells.
    #[must_use]
    pub fn with_refused_credentials(self, refused: bool) -> Self {
        Self { refuses_credentials: refused, ..self }
    }

    /// What [`with_refused_credentials`](Self::with_refused_credentials) said.
    pub fn has_refused_credentials(&self) -> bool {
        self.refuses_credentials
    }

    /// What the failure means for the message.
    pub fn class(&self) -> FailureClass {
        self.class
    }

    /// How long the broker asked us to wait.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}

impl fmt::Display for PublishError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe(&*self.cause))
    }
}

impl fmt::Debug for PublishError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.class)
    }
}

impl StdError for PublishError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.cause)
    }
}
