//! The receiving side: effect once, in key order.
//!
//! ```text
//! broker ──Source──► intake ──► received table ──relay──► handler + marker, in one transaction
//!    ▲                  │
//!    └── acknowledge ◄──┘ after the commit
//! ```
//!
//! The received table is a [`Store`](crate::Store) and the handlers are a [`Publisher`], so order, retries,
//! leases and the operator's tools are the relay's own.

mod arrival;
mod dispatch;
mod forward;
mod gate;
mod gather;
mod handler;
mod intake;
mod layered;
mod received;
mod receiver;
mod refused;
mod run;
mod runner;
mod settings;
mod source;
mod suspects;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use self::arrival::Arrival;
use self::gate::{Bounds, Gate};
pub use self::handler::{Handler, HandlerError, Input};
use self::intake::Door;
pub use self::intake::Intake;
pub use self::received::{Load, Received, TopicLoad};
pub use self::source::{Batch, Source, Subscription};
use crate::inbox::Isolation;
use crate::layer::{Layer, Layers};
use crate::relay::Settings;
use crate::{Error, ErrorKind, Event, Inbox, PublishError, Publisher, RelayHandle, Result};

/// A call to the database that takes longer is on a stalled connection.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

type Identify = Arc<dyn Fn(&Event) -> Option<String> + Send + Sync>;

/// Receives events, and runs their handlers: each once, and each key's in order. Run as many as you like
/// under one name: they share its keys.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::memory::{MemoryBroker, MemoryInbox, MemoryTransaction};
/// use txoutbox::{BoxError, Event, Publisher};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// async fn count(total: &mut MemoryTransaction<u32>, _: Event) -> Result<(), BoxError> {
///     **total += 1;
///     Ok(())
/// }
///
/// let (broker, inbox) = (MemoryBroker::new(), MemoryInbox::new());
/// for _ in 0..2 {
///     broker.publish(&Event::new("the same id", "orders")).await?;
/// }
/// inbox.consumer("counting").from(broker.source()).on(count).run_until_empty(std::future::pending()).await?;
/// assert_eq!(inbox.state().await, 1);
/// # Ok(()) }
/// ```
#[must_use = "a consumer does nothing until it is run"]
pub struct Consumer<I: Inbox> {
    received: Arc<dyn Received>,
    inbox: I,
    sources: Vec<Box<dyn Source>>,
    handlers: dispatch::Handlers<I::Transaction>,
    forward: Option<Arc<dyn Publisher>>,
    identify: Option<Identify>,
    layers: Layers,
    reject_unhandled: bool,
    isolation: Option<Isolation>,
    timeout: Option<Duration>,
    concurrency: Option<usize>,
    batch: usize,
    bounds: Bounds,
    settings: Settings,
    handle: RelayHandle,
}

impl<I: Inbox<Transaction: 'static> + 'static> Consumer<I> {
    /// A consumer of any adapters. Ours are put together by the outbox's `consumer` method.
    pub fn new(received: impl Received + 'static, inbox: I) -> Self {
        let consumer = Some(received.consumer().to_owned());
        Self {
            received: Arc::new(received),
            inbox,
            sources: Vec::new(),
            handlers: Vec::new(),
            forward: None,
            identify: None,
            layers: Layers::default(),
            reject_unhandled: false,
            isolation: None,
            timeout: None,
            concurrency: None,
            batch: 1,
            bounds: Bounds::default(),
            settings: Settings { consumer, retention: None, ..Settings::default() },
            handle: RelayHandle::new(),
        }
    }

    /// Adds a source. With none, it handles what an [`Intake`] stores.
    pub fn from(mut self, source: impl Source + 'static) -> Self {
        self.sources.push(Box::new(source));
        self
    }

    /// Adds the handler for one type of event. [`Input`] lists what it can take.
    ///
    /// Its work commits together with the event's marker. An error or a panic rolls both back, and counts
    /// an attempt; a [`HandlerError`] can say otherwise.
    pub fn on<K: Input>(
        mut self,
        handler: impl for<'a> Handler<'a, I::Transaction, K> + Clone + Send + Sync + 'static,
    ) -> Self {
        self.handlers.push((K::TYPE, handler::each(handler)));
        self
    }

    /// Like [`on`](Self::on), for a handler that takes a `Vec` of a [`batch`](Self::batch)'s events. Those of
    /// one key are in order.
    pub fn on_batch<K: Input>(
        mut self,
        handler: impl for<'a> Handler<'a, I::Transaction, Vec<K>> + Clone + Send + Sync + 'static,
    ) -> Self {
        self.handlers.push((K::TYPE, handler::together(handler)));
        self
    }

    /// Adds a layer before the handlers, and before their transaction. It gets as long as they do.
    pub fn layer(mut self, layer: impl Layer + 'static) -> Self {
        self.layers.0.push(Arc::new(layer));
        self
    }

    /// Hands every event to a publisher instead of handlers, with no transaction open. The marker is written
    /// after the answer, so a crash can repeat a request.
    pub fn forward(self, publisher: impl Publisher + 'static) -> Self {
        Self { forward: Some(Arc::new(publisher)), ..self }
    }

    /// Takes the ids of its sources' messages from this header, where they have it.
    pub fn id_header(self, name: impl Into<String>) -> Self {
        let name = name.into();
        self.id_from(move |event| event.header(&name).map(str::to_owned))
    }

    /// Takes the ids of its sources' messages from this function, where it gives one. Messages with the same
    /// id take effect once, whatever their topics.
    pub fn id_from(self, id: impl Fn(&Event) -> Option<String> + Send + Sync + 'static) -> Self {
        Self { identify: Some(Arc::new(id)), ..self }
    }

    /// A publisher that stores events for this consumer, as an HTTP intake needs. It is unavailable while the
    /// backlog is at a bound, so set those first.
    pub fn intake(&self) -> Intake {
        let mut intake = Intake::new([Arc::clone(&self.received)]);
        intake.door = Some(self.door());
        intake
    }

    /// A handle to ask for its health and to wake it.
    pub fn handle(&self) -> RelayHandle {
        self.handle.clone()
    }

    /// Consumes until `shutdown` resolves, then lets the running handlers finish and releases its shards.
    ///
    /// It fails, and waits out outages and refused logins, as [`Relay::run_until`](crate::Relay::run_until) does.
    /// Dropping the future is safe, and is like a crash.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        Box::pin(self.run(Box::pin(shutdown), false)).await.map(drop)
    }

    /// Like [`run_until`](Self::run_until), but also stops, with `true`, once its sources have had no more
    /// and only dead rows and rows held behind them remain.
    pub async fn run_until_empty(self, shutdown: impl Future<Output = ()>) -> Result<bool> {
        Box::pin(self.run(Box::pin(shutdown), true)).await
    }

    fn door(&self) -> Arc<Door> {
        Arc::new(Door {
            gate: Gate::new(Arc::clone(&self.received), self.bounds, &self.settings, self.handle()),
            handle: self.handle(),
            received: metrics::counter!("outbox_received_total", self.settings.labels([])),
        })
    }
}

impl<I: Inbox> fmt::Debug for Consumer<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").field("settings", &self.settings).finish_non_exhaustive()
    }
}

/// The consumer's own statements never fail an event.
fn outage(error: Error) -> PublishError {
    PublishError::unavailable(error)
}

async fn call<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    within(CALL_TIMEOUT, call).await
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Error::new(ErrorKind::Unavailable, format!("no answer came within {limit:?}"));
    tokio::time::timeout(limit, call).await.map_err(silent)?
}
