//! The consumer's own calls to its database.

use std::time::Duration;

use crate::{Error, PublishError, Result, within};

/// A call that takes longer is on a stalled connection.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) async fn call<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    within(CALL_TIMEOUT, "the database", call).await
}

/// Their errors never count against an event.
pub(super) fn outage(error: Error) -> PublishError {
    PublishError::unavailable(error)
}
