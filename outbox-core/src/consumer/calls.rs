//! The consumer's own calls to its database.

use std::time::Duration;

use crate::backoff::Backoff;
use crate::{Error, PublishError, Result, within};

/// A call that takes longer is on a stalled connection.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// The waits between a receiver's tries.
pub(super) const BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(1) };

pub(super) async fn call<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    within(CALL_TIMEOUT, "the database", call).await
}

/// Makes an outage of an error in the consumer's own call, so that it never counts against an event.
pub(super) fn outage(error: Error) -> PublishError {
    PublishError::unavailable(error)
}
