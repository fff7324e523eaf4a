use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::BoxError;
use crate::error::describe;

/// What a failure means for the message. There will be no fourth class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FailureClass {
    /// The message can never go as it is. The relay marks it dead.
    Rejected,
    /// The message may pass later. The relay counts an attempt and retries with backoff.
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
///         413 => PublishError::too_large("the body is too large"), // Dead at once
///         429 | 503 => PublishError::unavailable("the server is busy"), // Retried, and never counted
///         _ => PublishError::failed(format!("the status is {status}")), // Retried, and counted
///     }
/// }
///
/// assert_eq!(of_status(503).class(), FailureClass::Unavailable);
/// ```
#[derive(Clone)]
pub struct PublishError {
    pub(crate) kind: FailureKind,
    cause: Arc<dyn StdError + Send + Sync>,
    retry_after: Option<Duration>,
    refuses_credentials: bool,
    /// Whose handler it comes from, when a death hook gets it.
    pub(crate) consumer: Option<Arc<str>>,
}

/// The engine tells more failures apart than a publisher has to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FailureKind {
    Rejected,
    /// It is rejected, and might not be without its link.
    TooLarge,
    /// The row cannot be read, so only its id and its topic are known.
    Unreadable,
    /// The message is dead, and does not hold its key.
    Expired,
    Failed,
    /// The message is retried with no attempt counted, and does not trip the circuit breaker. A handler's timeout is an
    /// example.
    Interrupted,
    /// It was not tried, and waits for its turn. Nothing is counted or logged.
    Deferred,
    Outage,
}

impl PublishError {
    /// A failure of the given class.
    pub fn new(class: FailureClass, cause: impl Into<BoxError>) -> Self {
        let kind = match class {
            FailureClass::Rejected => FailureKind::Rejected,
            FailureClass::Failed => FailureKind::Failed,
            FailureClass::Unavailable => FailureKind::Outage,
        };
        Self::of_kind(kind, cause)
    }

    pub(crate) fn of_kind(kind: FailureKind, cause: impl Into<BoxError>) -> Self {
        Self {
            kind,
            cause: cause.into().into(),
            retry_after: None,
            refuses_credentials: false,
            consumer: None,
        }
    }

    /// This message can never go as it is.
    pub fn rejected(cause: impl Into<BoxError>) -> Self {
        Self::new(FailureClass::Rejected, cause)
    }

    /// This message is [rejected](Self::rejected) for its size. The relay first tries it without its
    /// [link](crate::Event::link).
    pub fn too_large(cause: impl Into<BoxError>) -> Self {
        Self::of_kind(FailureKind::TooLarge, cause)
    }

    /// This message may pass later: a missing topic, no route, a 500.
    pub fn failed(cause: impl Into<BoxError>) -> Self {
        Self::new(FailureClass::Failed, cause)
    }

    /// The broker is down, throttling or silent, and may or may not have the message.
    pub fn unavailable(cause: impl Into<BoxError>) -> Self {
        Self::new(FailureClass::Unavailable, cause)
    }

    pub(crate) fn interrupted(cause: impl Into<BoxError>) -> Self {
        Self::of_kind(FailureKind::Interrupted, cause)
    }

    pub(crate) fn deferred(reason: impl Into<BoxError>, wait: Duration) -> Self {
        Self::of_kind(FailureKind::Deferred, reason).with_retry_after(wait)
    }

    pub(crate) fn is_deferral(&self) -> bool {
        self.kind == FailureKind::Deferred
    }

    pub(crate) fn expired(time: SystemTime) -> Self {
        Self::of_kind(FailureKind::Expired, format!("it expired at {}", crate::time::write(time)))
    }

    /// Whether the message was not sent or handled because it had [expired](crate::Message::expires_at).
    pub fn is_expiry(&self) -> bool {
        self.kind == FailureKind::Expired
    }

    pub(crate) fn is_outage(&self) -> bool {
        self.kind == FailureKind::Outage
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
        match self.kind {
            FailureKind::Rejected
            | FailureKind::TooLarge
            | FailureKind::Unreadable
            | FailureKind::Expired => FailureClass::Rejected,
            FailureKind::Failed => FailureClass::Failed,
            FailureKind::Interrupted | FailureKind::Deferred | FailureKind::Outage => {
                FailureClass::Unavailable
            }
        }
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
        write!(f, "{:?}: {self}", self.class())
    }
}

impl StdError for PublishError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.cause)
    }
}
