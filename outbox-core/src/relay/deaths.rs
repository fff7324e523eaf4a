//! Stands between the relay and its publisher: it stops what must not be sent, and tells the hooks of each death.

use std::panic::AssertUnwindSafe;
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use tokio::time::timeout;

use super::Relay;
use crate::publisher::{Outcomes, publish_the_ready};
use crate::{BoxError, Event, PublishError};

const HOOK_TIMEOUT: Duration = Duration::from_secs(30);

impl Relay {
    pub(super) fn send_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        if events.iter().all(|event| matches!(self.should_send(event), Ok(true))) {
            return self.publisher.publish_batch(events);
        }
        let admitted = events.into_iter().map(|event| Ok(self.should_send(&event)?.then_some(event)));
        publish_the_ready(&self.publisher, admitted.enumerate().collect())
    }

    pub(super) async fn send_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        let Some((first, rest)) = events.split_first() else { return Ok(0) };
        if !self.should_send(first)? {
            return Ok(1);
        }
        let length = 1 + rest.iter().take_while(|event| matches!(self.should_send(event), Ok(true))).count();
        self.publisher.publish_run(&events[..length]).await
    }

    /// It is false for an event that counts as published as it is, and an error for one that is dead.
    fn should_send(&self, event: &Event) -> Result<bool, PublishError> {
        if let Some(fault) = event.fault() {
            return Err(PublishError::rejected(fault));
        }
        // Only the relay enforces expiry.
        if self.settings.consumer.is_some() {
            return Ok(true);
        }
        match event.expires_at().map_err(PublishError::rejected)? {
            // The broker accepted it while it was valid, so it is no dead letter.
            Some(time) if time <= SystemTime::now() && event.is_replay() => Ok(false),
            Some(time) if time <= SystemTime::now() => Err(PublishError::expired(time)),
            _ => Ok(true),
        }
    }

    /// Tells the hooks that `error` has killed the event, and returns the failure to record.
    pub(super) async fn report_death(&self, event: Event, mut error: PublishError) -> PublishError {
        error.consumer = self.settings.consumer.as_deref().map(Into::into);
        let telling = async {
            for hook in &self.settings.death_hooks {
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
