use std::error::Error as StdError;
use std::fmt;
use std::time::Duration;

use crate::{BoxError, PublishError};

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

    pub(super) fn of(verdict: PublishError) -> Self {
        Self(Verdict(verdict))
    }

    /// Finds the class of failure that the handler chose, and gives it all of `error` as its text.
    pub(super) fn verdict(error: BoxError) -> Result<PublishError, BoxError> {
        let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
        let said = causes
            .find_map(|cause| cause.downcast_ref::<Verdict>())
            .map(|said| (said.0.kind, said.0.retry_after()));
        let Some((kind, wait)) = said else { return Err(error) };
        let verdict = PublishError::of_kind(kind, error);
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
