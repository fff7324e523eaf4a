use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tracing::Instrument;

use super::links::Links;
use super::sink::PublisherSink;
use crate::engine::{
    DEFAULT_RETENTION, DEFAULT_TIMEOUT, Engine, Until, check_timeout, drive, option_setters,
    with_housekeeping,
};
use crate::{Error, ErrorKind, Event, Publisher, RelayHandle, Result, Store};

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
/// Relay::new(store, broker.clone()).drain().await?;
/// assert_eq!(broker.events().len(), 1);
/// # Ok(()) }
/// ```
#[must_use = "a relay does nothing until it is run"]
pub struct Relay {
    pub(crate) engine: Engine,
    publisher: Box<dyn Publisher>,
    publish_timeout: Duration,
    outbox_header: Option<String>,
    sends_links: bool,
}

impl Relay {
    /// How long published rows are kept, unless [`retention`](Self::retention) says otherwise.
    pub const DEFAULT_RETENTION: Duration = DEFAULT_RETENTION;

    /// A relay with the default settings.
    pub fn new(store: impl Store + 'static, publisher: impl Publisher + 'static) -> Self {
        let mut engine = Engine::new(Arc::new(store), None);
        engine.options.retention = Some(DEFAULT_RETENTION);
        Self {
            engine,
            publisher: Box::new(publisher),
            publish_timeout: DEFAULT_TIMEOUT,
            outbox_header: None,
            sends_links: true,
        }
    }

    /// The `outbox` label of its metrics and logs. Default: `outbox`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.engine.options.name = name.into();
        self
    }

    /// Sends its [name](Self::name) with each event in this header, in place of a writer's.
    pub fn outbox_header(mut self, header: impl Into<String>) -> Self {
        self.outbox_header = Some(header.into());
        self
    }

    /// Whether each event of a key gets a [link](Event::link) to those before it, where the store keeps
    /// [tails](crate::store::Tails). Default: yes. Without links, our consumer keeps only the broker's order.
    pub fn links(mut self, wanted: bool) -> Self {
        self.sends_links = wanted;
        self
    }

    /// How long a publish may take before it counts as unavailable. Default: 30 s.
    pub fn publish_timeout(mut self, timeout: Duration) -> Self {
        self.publish_timeout = timeout;
        self
    }

    /// How long published rows and their links are kept, or `None` to keep them all. Default: 7 days.
    pub fn retention(mut self, retention: impl Into<Option<Duration>>) -> Self {
        self.engine.options.retention = retention.into();
        self
    }

    option_setters!();

    /// Checks the settings now. Running the relay does so too.
    pub fn check(&self) -> Result<()> {
        self.engine.options.check()?;
        self.engine.options.check_hooks(&self.publisher)?;
        check_timeout(self.publish_timeout)?;
        self.outbox_header.as_deref().map_or(Ok(()), check_header_name)
    }

    /// A handle to ask for its health and to wake it.
    pub fn handle(&self) -> RelayHandle {
        self.engine.handle.clone()
    }

    /// Relays until `shutdown` resolves, then settles what is in flight and releases its shards.
    ///
    /// It fails for a wrong setting or schema, and if the database refuses its first login. It waits out every outage,
    /// and every later refusal by the database or the broker, which [`Health::refused_for`](crate::Health::refused_for) reports.
    ///
    /// Dropping the future is safe, and is like a crash: some messages may be sent again.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        self.run_as(Box::pin(shutdown), Until::Stopped).await.map(drop)
    }

    /// Like [`run_until`](Self::run_until), but also stops, with `true`, once only dead rows, rows
    /// held behind them and future rows remain.
    pub async fn run_until_empty(self, shutdown: impl Future<Output = ()>) -> Result<bool> {
        self.run_as(Box::pin(shutdown), Until::Empty).await
    }

    /// Relays until [SIGTERM or Ctrl-C](crate::shutdown_signal).
    pub async fn run(self) -> Result<()> {
        self.run_until(crate::shutdown_signal()).await
    }

    /// Relays until it is [empty](Self::run_until_empty).
    pub async fn drain(self) -> Result<()> {
        self.run_until_empty(std::future::pending()).await.map(drop)
    }

    async fn run_as(self, shutdown: impl Future<Output = ()>, until: Until<'_>) -> Result<bool> {
        self.check()?;
        let sink = self.sink();
        let driving = drive(&self.engine, &sink, shutdown, until);
        Box::pin(with_housekeeping(&self.engine, driving)).instrument(self.engine.span()).await
    }

    pub(super) fn sink(&self) -> PublisherSink<'_> {
        let header = self.outbox_header.clone().map(|header| (header, self.engine.options.name.clone()));
        let tails = self.engine.store.tails().filter(|_| self.sends_links);
        let links = tails.map(|tails| Links::new(tails, self.engine.options.retention));
        PublisherSink { publisher: &*self.publisher, timeout: self.publish_timeout, header, links }
    }
}

fn check_header_name(name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let is_ours = [Event::ID_HEADER, Event::TYPE_HEADER, Event::LINK_HEADER]
        .iter()
        .any(|ours| ours.eq_ignore_ascii_case(name));
    if is_plain && !is_ours && (1..=64).contains(&name.len()) {
        return Ok(());
    }
    let message = "the outbox's header needs a name of up to 64 letters, digits, `-`, `_` and `.`, other than event-id, event-type and outbox-link";
    Err(Error::new(ErrorKind::Config, message))
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").field("options", &self.engine.options).finish_non_exhaustive()
    }
}
