//! What a handler can be, and what it can say.

use std::error::Error as StdError;
use std::fmt;
use std::time::Duration;

use futures::future::BoxFuture;
use serde::de::DeserializeOwned;
use tracing::Instrument;

use crate::{BoxError, Event, Kind, PublishError};

/// What a handler takes beside its transaction: a [`Kind`], that and its [`Event`] in a pair, or just the
/// `Event`, for every type that has no handler of its own.
///
/// Implement it for a payload that is not JSON:
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::Event;
/// use txoutbox::consumer::Input;
///
/// struct Cents(u64);
///
/// impl Input for Cents {
///     const TYPE: Option<&str> = Some("Charged");
///
///     fn read(event: &Event) -> txoutbox::Result<Self> {
///         let bytes = event.payload().map_or(&[][..], |payload| payload);
///         let wrong = |_| txoutbox::Error::new(txoutbox::ErrorKind::InvalidInput, "it is not 8 bytes");
///         Ok(Self(u64::from_be_bytes(bytes.try_into().map_err(wrong)?)))
///     }
/// }
///
/// let event = Event::new("1", "payments").with_payload(250u64.to_be_bytes().to_vec());
/// assert_eq!(Cents::read(&event)?.0, 250);
/// # Ok::<(), txoutbox::Error>(())
/// ```
pub trait Input: Sized + Send + 'static {
    /// The event type that it is for, or `None` for all others.
    const TYPE: Option<&'static str>;

    /// Reads it. An error makes the event dead.
    fn read(event: &Event) -> crate::Result<Self>;
}

impl<K: Kind + DeserializeOwned + Send + 'static> Input for K {
    const TYPE: Option<&'static str> = Some(K::TYPE);

    fn read(event: &Event) -> crate::Result<Self> {
        event.json()
    }
}

impl<K: Input> Input for (K, Event) {
    const TYPE: Option<&'static str> = K::TYPE;

    fn read(event: &Event) -> crate::Result<Self> {
        Ok((K::read(event)?, event.clone()))
    }
}

impl Input for Event {
    const TYPE: Option<&'static str> = None;

    fn read(event: &Event) -> crate::Result<Self> {
        Ok(event.clone())
    }
}

/// An `async fn(&mut Tx, K) -> Result<(), E>`, or an async closure whose parameters have their types written.
///
/// Nothing needs to implement it by hand. It exists because `AsyncFn` cannot promise a future that is `Send`.
pub trait Handler<'a, Tx: 'a, K>: FnOnce(&'a mut Tx, K) -> Self::Future {
    /// What a call returns.
    type Future: Future<Output = Result<(), Self::Error>> + Send + 'a;
    /// Any error, such as `anyhow`'s.
    type Error: Into<BoxError>;
}

impl<'a, Tx: 'a, K, F, Fut, E> Handler<'a, Tx, K> for F
where
    F: FnOnce(&'a mut Tx, K) -> Fut,
    Fut: Future<Output = Result<(), E>> + Send + 'a,
    E: Into<BoxError>,
{
    type Future = Fut;
    type Error = E;
}

/// Handles events of one type, in their order.
pub(super) type Erased<Tx> =
    Box<dyn for<'a> Fn(&'a mut Tx, &'a [&'a Event]) -> BoxFuture<'a, Result<(), BoxError>> + Send + Sync>;

pub(super) fn each<Tx: Send + 'static, K: Input>(
    handler: impl for<'a> Handler<'a, Tx, K> + Clone + Send + Sync + 'static,
) -> Erased<Tx> {
    Box::new(move |transaction, events| {
        let handler = handler.clone();
        Box::pin(async move {
            for event in events {
                let input = K::read(event).map_err(HandlerError::rejected)?;
                call(handler.clone(), transaction, input, event.span()).await?;
            }
            Ok(())
        })
    })
}

pub(super) fn together<Tx: Send + 'static, K: Input>(
    handler: impl for<'a> Handler<'a, Tx, Vec<K>> + Clone + Send + Sync + 'static,
) -> Erased<Tx> {
    Box::new(move |transaction, events| {
        let inputs: crate::Result<_> = events.iter().map(|event| K::read(event)).collect();
        let span = events.first().map_or_else(tracing::Span::none, |first| first.span());
        match inputs {
            Ok(inputs) => call(handler.clone(), transaction, inputs, span),
            Err(cause) => Box::pin(std::future::ready(Err(HandlerError::rejected(cause).into()))),
        }
    })
}

fn call<'a, Tx, K>(
    handler: impl Handler<'a, Tx, K> + 'a,
    transaction: &'a mut Tx,
    input: K,
    span: tracing::Span,
) -> BoxFuture<'a, Result<(), BoxError>> {
    let handling = handler(transaction, input).instrument(span);
    Box::pin(async { handling.await.map_err(Into::into) })
}

/// Says that a handler's failure is not an ordinary one. It is found inside `anyhow` and other wrappers.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use std::time::Duration;
/// use txoutbox::HandlerError;
///
/// let wait = HandlerError::unavailable("the carrier's API is down").with_retry_after(Duration::from_secs(5));
/// ```
#[derive(Debug)]
pub struct HandlerError(Verdict);

/// Wrappers hide the type of the error that they hold, and not that of its source.
#[derive(Debug)]
struct Verdict(PublishError);

impl HandlerError {
    /// The event can never be handled as it is, and is dead at once.
    pub fn rejected(cause: impl Into<BoxError>) -> Self {
        Self(Verdict(PublishError::rejected(cause)))
    }

    /// What the handler needs is down. No attempt is counted, and if other keys say so too, the topic pauses.
    pub fn unavailable(cause: impl Into<BoxError>) -> Self {
        Self(Verdict(PublishError::unavailable(cause)))
    }

    /// An ordinary failure, as any other error is. Use it to give a retry-after.
    pub fn failed(cause: impl Into<BoxError>) -> Self {
        Self(Verdict(PublishError::failed(cause)))
    }

    /// Waits this long before the event is tried again, and an hour at most.
    #[must_use]
    pub fn with_retry_after(self, wait: Duration) -> Self {
        Self(Verdict(self.0.0.with_retry_after(wait)))
    }

    /// What the handler said, with all of `error` as its text.
    pub(super) fn verdict(error: BoxError) -> Result<PublishError, BoxError> {
        let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
        let said = causes
            .find_map(|cause| cause.downcast_ref::<Verdict>())
            .map(|said| (said.0.class(), said.0.retry_after()));
        let Some((class, wait)) = said else { return Err(error) };
        let verdict = PublishError::new(class, error);
        Ok(match wait {
            Some(wait) => verdict.with_retry_after(wait),
            None => verdict,
        })
    }
}

impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl StdError for HandlerError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.0)
    }
}

impl StdError for Verdict {}
