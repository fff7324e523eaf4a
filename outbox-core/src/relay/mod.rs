//! The relay. `driver` does the I/O; `scheduler` and the modules under it decide, from events and
//! the time alone.

mod agenda;
mod budget;
mod deaths;
mod driver;
mod echo;
mod gauges;
mod handle;
mod housekeeping;
mod membership;
mod pace;
mod policy;
mod refusals;
mod scheduler;
mod sending;
mod set;
mod telemetry;
mod topics;
mod unwritten;
mod window;

use std::fmt;
use std::time::Duration;

use tracing::Instrument;

use self::driver::Until;
pub use self::handle::{Health, RelayHandle};
pub use self::policy::OnDead;
pub(crate) use self::policy::{DAY, Settings, doubled};
pub use self::set::RelaySet;
pub(crate) use self::telemetry::{Outage, Throttle};
use crate::{DeathHook, Publisher, Result, Store};

type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;

/// Moves committed messages from a [`Store`] to a [`Publisher`]. Run as many as you like on one
/// outbox: they share its keys.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::{Message, Relay, memory::{MemoryPublisher, MemoryStore}};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> txoutbox::Result<()> {
/// let (store, broker) = (MemoryStore::new(), MemoryPublisher::new());
/// store.enqueue(Message::new("orders", "paid"))?;
/// Relay::new(store, broker.clone()).run_until_empty(std::future::pending()).await?;
/// assert_eq!(broker.events().len(), 1);
/// # Ok(()) }
/// ```
#[must_use = "a relay does nothing until it is run"]
pub struct Relay {
    store: Box<dyn Store>,
    publisher: Box<dyn Publisher>,
    pub(crate) settings: Settings,
    pub(crate) handle: RelayHandle,
    /// The name of its lease.
    id: String,
}

impl Relay {
    /// How long published rows are kept, unless [`retention`](Self::retention) says otherwise.
    pub const DEFAULT_RETENTION: Duration = Duration::from_secs(7 * 86_400);

    /// A relay with the default settings.
    pub fn new(store: impl Store + 'static, publisher: impl Publisher + 'static) -> Self {
        let (store, publisher) = (Box::new(store), Box::new(publisher));
        let host: String =
            std::env::var("HOSTNAME").unwrap_or_else(|_| "relay".into()).chars().take(60).collect();
        let id = format!("{host}-{}-{:08x}", std::process::id(), fastrand::u32(..));
        Self { store, publisher, settings: Settings::default(), handle: RelayHandle::new(), id }
    }

    /// The `outbox` label of its metrics and logs. Default: `outbox`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into();
        self
    }

    /// Sends its [name](Self::name) with each event in this header, in place of a writer's.
    pub fn outbox_header(mut self, header: impl Into<String>) -> Self {
        self.settings.outbox_header = Some(header.into());
        self
    }

    /// How long the others wait before they take over from a relay that died. Default: 10 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// How long a publish may take before it counts as unavailable. Default: 30 s.
    pub fn publish_timeout(mut self, timeout: Duration) -> Self {
        self.settings.publish_timeout = timeout;
        self
    }

    /// Makes a message dead at its `attempts`th failure. By default it is retried for ever. Outages
    /// and timeouts never count.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.settings.max_attempts = Some(attempts);
        self
    }

    /// Whether a dead message holds its key. Default: it does.
    pub fn on_dead(mut self, on_dead: OnDead) -> Self {
        self.settings.on_dead = on_dead;
        self
    }

    /// Tells `hook` of each message that dies, before that is recorded. Several hooks are told in turn.
    pub fn death_hook(mut self, hook: impl DeathHook + 'static) -> Self {
        self.settings.death_hooks.push(std::sync::Arc::new(hook));
        self
    }

    /// The wait after a first failure, and the most that it doubles to. Default: 0.5 s and 60 s.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.settings.backoff = (first, longest);
        self
    }

    /// The longest wait between polls of an idle outbox, or for a batch to gather in a busy one. Default: 25 ms.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.settings.poll_interval = interval;
        self
    }

    /// The most rows in memory. Default: 8,192.
    pub fn window(mut self, rows: usize) -> Self {
        self.settings.window_rows = rows;
        self
    }

    /// The most bytes of payloads and headers in memory, give or take one message. Default: 16 MiB.
    ///
    /// When sends that hang fill the window, it grows by a quarter, so that other messages can pass.
    pub fn window_bytes(mut self, bytes: usize) -> Self {
        self.settings.window_bytes = bytes;
        self
    }

    /// How long a stopping relay waits for messages in flight. Default: 5 s. Its last writes may
    /// take 3 s more.
    pub fn shutdown_grace(mut self, grace: Duration) -> Self {
        self.settings.shutdown_grace = grace;
        self
    }

    /// How long published rows are kept, or `None` to keep them all. Default: 7 days.
    pub fn retention(mut self, retention: impl Into<Option<Duration>>) -> Self {
        self.settings.retention = retention.into();
        self
    }

    /// How long inbox markers in the same database are kept. By default, for ever. An event that
    /// comes again after its marker has gone is applied again.
    pub fn inbox_retention(mut self, retention: impl Into<Option<Duration>>) -> Self {
        self.settings.inbox_retention = retention.into();
        self
    }

    /// How long a version gate that has not moved is kept. By default, for ever. After it has gone, an
    /// older version of its key is applied.
    pub fn version_retention(mut self, retention: impl Into<Option<Duration>>) -> Self {
        self.settings.version_retention = retention.into();
        self
    }

    /// Whether it counts the unpublished rows for the backlog's gauges. Default: yes. Turn it off if
    /// nothing records metrics.
    pub fn backlog_metrics(mut self, wanted: bool) -> Self {
        self.settings.backlog_metrics = wanted;
        self
    }

    /// Checks the settings now. Running the relay does so too.
    pub fn check(&self) -> Result<()> {
        self.settings.check()?;
        self.settings.check_hooks(&self.publisher)
    }

    /// A handle to ask for its health and to wake it.
    pub fn handle(&self) -> RelayHandle {
        self.handle.clone()
    }

    /// Relays until `shutdown` resolves, then settles what is in flight and releases its shards.
    ///
    /// It fails for a wrong setting or schema, and if the database refuses its first login. It waits out every outage,
    /// and every later refusal by the database or the broker, which [`Health::refused_for`] reports.
    ///
    /// Dropping the future is safe, and is like a crash: some messages may be sent again.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        self.run(Box::pin(shutdown), Until::Stopped).await.map(drop)
    }

    /// Like [`run_until`](Self::run_until), but also stops, with `true`, once only dead rows, rows
    /// held behind them and future rows remain.
    pub async fn run_until_empty(self, shutdown: impl Future<Output = ()>) -> Result<bool> {
        self.run(Box::pin(shutdown), Until::Empty).await
    }

    /// The large futures are boxed, because a debug build keeps a copy of each on the stack for every call that it passes.
    async fn run(self, shutdown: impl Future<Output = ()>, until: Until) -> Result<bool> {
        self.check()?;
        let driving = Box::pin(driver::drive(&self, shutdown, until));
        Box::pin(housekeeping::beside(&self, driving)).instrument(self.span()).await
    }

    fn span(&self) -> tracing::Span {
        tracing::info_span!("relay", outbox = ?self.settings.name, consumer = self.settings.consumer)
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").field("settings", &self.settings).finish_non_exhaustive()
    }
}
