//! Telling the hooks of a death, before it is recorded.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::timeout;

use super::parts::Engine;
use crate::{BoxError, Event, PublishError};

const HOOK_TIMEOUT: Duration = Duration::from_secs(30);

impl Engine {
    /// Tells the hooks that `error` has killed the event, and returns the failure to record.
    pub(super) async fn report_death(&self, event: Event, mut error: PublishError) -> PublishError {
        error.consumer = self.consumer.clone();
        let telling = async {
            for hook in &self.options.death_hooks {
                hook.died(event.clone(), error.clone()).await?;
            }
            Ok::<_, BoxError>(())
        };
        let cause = match timeout(HOOK_TIMEOUT, AssertUnwindSafe(telling).catch_unwind()).await {
            Ok(Ok(Ok(()))) => return error,
            Ok(Ok(Err(cause))) => crate::error::describe(&*cause),
            Ok(Err(_)) => "the hook panicked".to_owned(),
            Err(_) => format!("no answer came within {HOOK_TIMEOUT:?}"),
        };
        PublishError::interrupted(format!("its death cannot be reported ({cause}): {error}"))
    }
}
