use std::time::Duration;

use super::Consumer;
use crate::inbox::Isolation;
use crate::{DeathHook, Inbox, OnDead};

impl<I: Inbox> Consumer<I> {
    /// Puts up to `events` in one transaction, from 1 to 1,000. Default: 1. A batch is what has gathered, and
    /// never waits to fill. One that fails is halved until an event fails alone, and only that counts.
    pub fn batch(mut self, events: usize) -> Self {
        self.batch = events;
        self
    }

    /// The most transactions at once. Default: the pool's size less 3. Retries get half of them.
    pub fn concurrency(mut self, transactions: usize) -> Self {
        self.concurrency = Some(transactions);
        self
    }

    /// The handlers' isolation level. Default: the database's own. A conflict is retried, and never counts.
    pub fn isolation(mut self, level: Isolation) -> Self {
        self.isolation = Some(level);
        self
    }

    /// Makes an event dead if no handler takes its type. By default it is skipped, and counted.
    pub fn reject_unhandled(mut self) -> Self {
        self.reject_unhandled = true;
        self
    }

    /// The soft bound: it stops receiving when this many rows can run. Default: 20,000.
    pub fn backlog(mut self, rows: u64) -> Self {
        self.bounds.runnable_rows = rows;
        self
    }

    /// The hard bound, which counts held and dead rows too. Default: a million rows.
    pub fn hard_backlog(mut self, rows: u64) -> Self {
        self.bounds.rows = rows;
        self
    }

    /// The hard bound in bytes. Default: 2 GiB. Rows that can run get an eighth of it.
    pub fn hard_backlog_bytes(mut self, bytes: u64) -> Self {
        self.bounds.bytes = bytes;
        self
    }

    /// How long the handlers of one transaction may take. Default: 30 s, and on SQLite a quarter of the
    /// lease. A timeout backs off like a failure, and counts no attempt.
    pub fn publish_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The `outbox` label of its metrics, as [`Relay::name`](crate::Relay::name) sets it. The consumer's own name is
    /// the label `consumer`.
    pub fn outbox_name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into();
        self
    }

    /// As [`Relay::lease`](crate::Relay::lease). A dead receiver is replaced about as soon.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// As [`Relay::max_attempts`](crate::Relay::max_attempts).
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.settings.max_attempts = Some(attempts);
        self
    }

    /// As [`Relay::on_dead`](crate::Relay::on_dead).
    pub fn on_dead(mut self, on_dead: OnDead) -> Self {
        self.settings.on_dead = on_dead;
        self
    }

    /// As [`Relay::death_hook`](crate::Relay::death_hook).
    pub fn death_hook(mut self, hook: impl DeathHook + 'static) -> Self {
        self.settings.death_hooks.push(std::sync::Arc::new(hook));
        self
    }

    /// As [`Relay::backoff`](crate::Relay::backoff).
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.settings.backoff = (first, longest);
        self
    }

    /// As [`Relay::poll_interval`](crate::Relay::poll_interval).
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.settings.poll_interval = interval;
        self
    }

    /// As [`Relay::window`](crate::Relay::window).
    pub fn window(mut self, rows: usize) -> Self {
        self.settings.window_rows = rows;
        self
    }

    /// As [`Relay::window_bytes`](crate::Relay::window_bytes).
    pub fn window_bytes(mut self, bytes: usize) -> Self {
        self.settings.window_bytes = bytes;
        self
    }

    /// As [`Relay::shutdown_grace`](crate::Relay::shutdown_grace).
    pub fn shutdown_grace(mut self, grace: Duration) -> Self {
        self.settings.shutdown_grace = grace;
        self
    }

    /// As [`Relay::inbox_retention`](crate::Relay::inbox_retention), for this consumer's markers alone.
    pub fn inbox_retention(mut self, retention: impl Into<Option<Duration>>) -> Self {
        self.settings.inbox_retention = retention.into();
        self
    }

    /// As [`Relay::version_retention`](crate::Relay::version_retention), for this consumer's gates alone.
    pub fn version_retention(mut self, retention: impl Into<Option<Duration>>) -> Self {
        self.settings.version_retention = retention.into();
        self
    }

    /// As [`Relay::backlog_metrics`](crate::Relay::backlog_metrics).
    pub fn backlog_metrics(mut self, wanted: bool) -> Self {
        self.settings.backlog_metrics = wanted;
        self
    }
}
