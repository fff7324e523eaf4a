//! The relay's settings, and what they make of a failure.

use std::time::Duration;

use crate::publisher::FailureClass;
use crate::store::Change;
use crate::{Error, ErrorKind, Event, PublishError, Result};

/// What happens to the later messages of a key when one is dead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnDead {
    /// They wait until an operator retries or discards it.
    #[default]
    Hold,
    /// They go on without it.
    Skip,
}

pub(crate) const DAY: Duration = Duration::from_secs(86_400);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
const UNAVAILABLE_BACKOFF: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(2));

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub name: String,
    /// The consumer whose handlers this relay runs.
    pub consumer: Option<String>,
    /// The most keys in flight whose message has failed before.
    pub retries_in_flight: Option<usize>,
    pub lease: Duration,
    pub publish_timeout: Duration,
    pub max_attempts: Option<u32>,
    pub on_dead: OnDead,
    pub death_hooks: Vec<std::sync::Arc<dyn crate::DeathHook>>,
    pub backoff: (Duration, Duration),
    pub poll_interval: Duration,
    /// A key with this many rows in memory sends a run. Otherwise only a hot key does, as runs cost a broker more.
    pub shortest_run: Option<usize>,
    pub window_rows: usize,
    pub window_bytes: usize,
    pub shutdown_grace: Duration,
    pub retention: Option<Duration>,
    pub inbox_retention: Option<Duration>,
    pub version_retention: Option<Duration>,
    pub backlog_metrics: bool,
    pub outbox_header: Option<String>,
    /// The set that it is in.
    pub group: Option<std::sync::Arc<super::set::Group>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: "outbox".to_owned(),
            consumer: None,
            retries_in_flight: None,
            lease: Duration::from_secs(10),
            publish_timeout: Duration::from_secs(30),
            max_attempts: None,
            on_dead: OnDead::Hold,
            death_hooks: Vec::new(),
            backoff: (Duration::from_millis(500), Duration::from_secs(60)),
            poll_interval: Duration::from_millis(25),
            shortest_run: None,
            window_rows: 8192,
            window_bytes: 16 << 20,
            shutdown_grace: Duration::from_secs(5),
            retention: Some(super::Relay::DEFAULT_RETENTION),
            inbox_retention: None,
            version_retention: None,
            backlog_metrics: true,
            outbox_header: None,
            group: None,
        }
    }
}

impl Settings {
    pub(crate) fn check(&self) -> Result<()> {
        let millisecond = Duration::from_millis(1);
        let durations = [
            ("the lease", self.lease, 100 * millisecond),
            ("the publish timeout", self.publish_timeout, millisecond),
            ("the poll interval", self.poll_interval, millisecond),
            ("the first backoff", self.backoff.0, millisecond),
            ("the longest backoff", self.backoff.1, self.backoff.0),
            ("the shutdown grace", self.shutdown_grace, Duration::ZERO),
        ];
        let wrong = |message: String| Err(Error::new(ErrorKind::Config, message));
        for (what, value, least) in durations {
            if !(least..=DAY).contains(&value) {
                return wrong(format!("{what} is {value:?}; it must be between {least:?} and a day"));
            }
        }
        let is_plain = |name: &String| {
            (1..=64).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
                && ![Event::ID_HEADER, Event::TYPE_HEADER].iter().any(|ours| ours.eq_ignore_ascii_case(name))
        };
        if !self.outbox_header.iter().all(is_plain) {
            return wrong("the outbox's header needs a name of up to 64 letters, digits, `-`, `_` and `.`, other than event-id and event-type".into());
        }
        if self.max_attempts == Some(0) {
            return wrong("the maximum of attempts must be at least 1; leave it unset for no limit".into());
        }
        if !(2..=100_000).contains(&self.window_rows) || !(1024..=1 << 30).contains(&self.window_bytes) {
            return wrong("the window must hold 2 to 100,000 rows, and 1 KiB to 1 GiB".into());
        }
        Ok(())
    }

    /// Fails if a death hook must not be used where the messages go to `publisher`.
    pub(crate) fn check_hooks(&self, publisher: &dyn crate::Publisher) -> Result<()> {
        self.death_hooks.iter().try_for_each(|hook| hook.check(publisher))
    }

    pub(super) fn is_fatal(&self, error: &PublishError, attempts: u32) -> bool {
        match error.class() {
            FailureClass::Rejected => true,
            FailureClass::Failed => self.max_attempts.is_some_and(|max| attempts >= max - 1),
            FailureClass::Unavailable => false,
        }
    }

    /// What to record for a row that had `attempts` attempts and `failures` failures of any class.
    pub(super) fn verdict(&self, error: &PublishError, attempts: u32, failures: u32) -> Change {
        let retry = |counted, backoff: Duration| Change::Retry {
            after: backoff.max(error.retry_after().unwrap_or_default().min(LONGEST_RETRY_AFTER)),
            counted,
            error: error.to_string(),
        };
        match error.class() {
            _ if self.is_fatal(error, attempts) => Change::Dead {
                hold: self.on_dead == OnDead::Hold && !error.is_expiry(),
                error: error.to_string(),
            },
            FailureClass::Unavailable if error.is_own => {
                retry(false, jittered(doubled(self.backoff, failures)))
            }
            FailureClass::Unavailable => retry(false, jittered(doubled(UNAVAILABLE_BACKOFF, failures))),
            _ => retry(true, jittered(doubled(self.backoff, attempts))),
        }
    }
}

pub(crate) fn doubled((first, longest): (Duration, Duration), times: u32) -> Duration {
    first.saturating_mul(2u32.saturating_pow(times)).min(longest)
}

/// Spreads out the retries of messages that failed together.
fn jittered(wait: Duration) -> Duration {
    wait.mul_f64(0.75 + fastrand::f64() / 4.0)
}
