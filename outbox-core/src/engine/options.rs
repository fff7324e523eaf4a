//! The settings that a relay and a consumer share. To add one, give it a field, a default and a setter here.

use std::sync::Arc;
use std::time::Duration;

use crate::backoff::Backoff;
use crate::{DeathHook, Error, ErrorKind, Publisher, Result};

pub(crate) const DEFAULT_RETENTION: Duration = Duration::from_secs(7 * 86_400);
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const DAY: Duration = Duration::from_secs(86_400);
const MILLISECOND: Duration = Duration::from_millis(1);

/// What happens to the later messages of a key when one is dead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnDead {
    /// The later messages wait until an operator retries or discards the dead one.
    #[default]
    Hold,
    /// The later messages go on without the dead one.
    Skip,
}

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub name: String,
    pub lease: Duration,
    pub max_attempts: Option<u32>,
    /// A test turns this off, so that any failure is a death.
    pub retries: bool,
    pub on_dead: OnDead,
    pub death_hooks: Vec<Arc<dyn DeathHook>>,
    pub backoff: Backoff,
    pub poll_interval: Duration,
    pub window_rows: usize,
    pub window_bytes: usize,
    pub shutdown_grace: Duration,
    pub retention: Option<Duration>,
    pub inbox_retention: Option<Duration>,
    pub version_retention: Option<Duration>,
    pub backlog_metrics: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            name: "outbox".to_owned(),
            lease: Duration::from_secs(10),
            max_attempts: None,
            retries: true,
            on_dead: OnDead::Hold,
            death_hooks: Vec::new(),
            backoff: Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(60) },
            poll_interval: Duration::from_millis(25),
            window_rows: 8192,
            window_bytes: 16 << 20,
            shutdown_grace: Duration::from_secs(5),
            retention: None,
            inbox_retention: None,
            version_retention: None,
            backlog_metrics: true,
        }
    }
}

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        check_duration("the lease", self.lease, 100 * MILLISECOND)?;
        check_duration("the poll interval", self.poll_interval, MILLISECOND)?;
        check_duration("the first backoff", self.backoff.first, MILLISECOND)?;
        check_duration("the longest backoff", self.backoff.longest, self.backoff.first)?;
        check_duration("the shutdown grace", self.shutdown_grace, Duration::ZERO)?;
        let wrong = |message: &str| Err(Error::new(ErrorKind::Config, message));
        if self.max_attempts == Some(0) {
            return wrong("the maximum of attempts must be at least 1; leave it unset for no limit");
        }
        if !(2..=100_000).contains(&self.window_rows) || !(1024..=1 << 30).contains(&self.window_bytes) {
            return wrong("the window must hold 2 to 100,000 rows, and 1 KiB to 1 GiB");
        }
        Ok(())
    }

    /// Fails if a death hook must not be used where the messages go to `publisher`.
    pub(crate) fn check_hooks(&self, publisher: &dyn Publisher) -> Result<()> {
        self.death_hooks.iter().try_for_each(|hook| hook.check(publisher))
    }
}

pub(crate) fn check_timeout(timeout: Duration) -> Result<()> {
    check_duration("the publish timeout", timeout, MILLISECOND)
}

pub(crate) fn check_duration(what: &str, value: Duration, least: Duration) -> Result<()> {
    if (least..=DAY).contains(&value) {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Config, format!("{what} is {value:?}; it must be between {least:?} and a day")))
}

/// The setters, for the `impl` block of a type that has an `engine`. They are no trait's methods, so that users need
/// no import to call them.
macro_rules! option_setters {
    () => {
        /// How long the others wait before they take over from a process that died. Default: 10 s.
        pub fn lease(mut self, lease: std::time::Duration) -> Self {
            self.engine.options.lease = lease;
            self
        }

        /// Makes a message dead at its `attempts`th failure. By default it is retried for ever. Outages
        /// and timeouts never count.
        pub fn max_attempts(mut self, attempts: u32) -> Self {
            self.engine.options.max_attempts = Some(attempts);
            self
        }

        /// Whether a dead message holds its key. Default: it does.
        pub fn on_dead(mut self, on_dead: $crate::OnDead) -> Self {
            self.engine.options.on_dead = on_dead;
            self
        }

        /// Tells `hook` of each message that dies, before that is recorded. Several hooks are told in turn.
        pub fn death_hook(mut self, hook: impl $crate::DeathHook + 'static) -> Self {
            self.engine.options.death_hooks.push(std::sync::Arc::new(hook));
            self
        }

        /// The wait after a first failure, and the most that it doubles to. Default: 0.5 s and 60 s.
        pub fn backoff(mut self, first: std::time::Duration, longest: std::time::Duration) -> Self {
            self.engine.options.backoff = $crate::backoff::Backoff { first, longest };
            self
        }

        /// The longest wait between polls of an idle outbox, or for a batch to gather in a busy one. Default: 25 ms.
        pub fn poll_interval(mut self, interval: std::time::Duration) -> Self {
            self.engine.options.poll_interval = interval;
            self
        }

        /// The most rows in memory. Default: 8,192.
        pub fn window(mut self, rows: usize) -> Self {
            self.engine.options.window_rows = rows;
            self
        }

        /// The most bytes of payloads and headers in memory, give or take one message. Default: 16 MiB.
        ///
        /// When sends that hang fill the window, it grows by a quarter, so that other messages can pass.
        pub fn window_bytes(mut self, bytes: usize) -> Self {
            self.engine.options.window_bytes = bytes;
            self
        }

        /// How long it waits for messages in flight when it stops. Default: 5 s. Its last writes may
        /// take 3 s more.
        pub fn shutdown_grace(mut self, grace: std::time::Duration) -> Self {
            self.engine.options.shutdown_grace = grace;
            self
        }

        /// How long inbox markers are kept: by a relay those of its whole database, and by a consumer its own. By default,
        /// for ever. An event that comes again after its marker has gone is applied again.
        pub fn inbox_retention(mut self, retention: impl Into<Option<std::time::Duration>>) -> Self {
            self.engine.options.inbox_retention = retention.into();
            self
        }

        /// How long a version gate that has not moved is kept. By default, for ever. After it has gone, an
        /// older version of its key is applied.
        pub fn version_retention(mut self, retention: impl Into<Option<std::time::Duration>>) -> Self {
            self.engine.options.version_retention = retention.into();
            self
        }

        /// Whether it counts the unpublished rows for the backlog's gauges. Default: yes. Turn it off if
        /// nothing records metrics.
        pub fn backlog_metrics(mut self, wanted: bool) -> Self {
            self.engine.options.backlog_metrics = wanted;
            self
        }
    };
}
pub(crate) use option_setters;
