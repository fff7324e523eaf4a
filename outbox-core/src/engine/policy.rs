//! What the engine makes of a failure.

use std::time::Duration;

use super::options::{OnDead, Options};
use crate::PublishError;
use crate::backoff::Backoff;
use crate::publisher::{FailureClass, FailureKind};
use crate::store::Change;

const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
const OUTAGE_BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(2) };

impl Options {
    pub(super) fn is_fatal(&self, error: &PublishError, attempts: u32) -> bool {
        match error.class() {
            FailureClass::Rejected => true,
            FailureClass::Failed => !self.retries || self.max_attempts.is_some_and(|max| attempts >= max - 1),
            FailureClass::Unavailable => !self.retries && !error.is_deferral(),
        }
    }

    /// Decides what to record for a row that had `attempts` attempts and `failures` failures of any class.
    pub(super) fn verdict(&self, error: &PublishError, attempts: u32, failures: u32) -> Change {
        if self.is_fatal(error, attempts) {
            let hold = self.on_dead == OnDead::Hold && !error.is_expiry();
            return Change::Dead { hold, error: error.to_string() };
        }
        let backoff = match error.kind {
            FailureKind::Outage => OUTAGE_BACKOFF.jittered(failures),
            FailureKind::Interrupted => self.backoff.jittered(failures),
            FailureKind::Deferred => Duration::ZERO,
            _ => self.backoff.jittered(attempts),
        };
        let asked_for = error.retry_after().unwrap_or_default().min(LONGEST_RETRY_AFTER);
        Change::Retry {
            after: backoff.max(asked_for),
            counted: error.kind == FailureKind::Failed,
            error: error.to_string(),
        }
    }
}
