use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::backpressure::{Backpressure, Bounds};
use super::handler::{self, Call, Handler};
use super::identity::Identify;
use super::input::{Input, States};
use super::route::Route;
use super::unhandled::{Otherwise, Policy};
use super::{Intake, OnGap, Received, SkippedLimits, Source};
use crate::engine::{DEFAULT_TIMEOUT, Engine, option_setters};
use crate::inbox::Isolation;
use crate::layer::{Layer, Layers};
use crate::testing::{BeforeCommit, Probe};
use crate::{ConsumerHandle, Event, Inbox, Publisher, RateLimit};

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
/// inbox.consumer("counting").from(broker.source()).on(count).drain().await?;
/// assert_eq!(inbox.state().await, 1);
/// # Ok(()) }
/// ```
#[must_use = "a consumer does nothing until it is run"]
pub struct Consumer<I: Inbox> {
    pub(crate) engine: Engine,
    pub(super) received: Arc<dyn Received>,
    pub(super) inbox: I,
    pub(super) sources: Vec<Box<dyn Source>>,
    pub(super) routes: Vec<Route<I::Transaction>>,
    pub(super) states: States,
    pub(super) forward: Option<Arc<dyn Publisher>>,
    pub(super) identify: Option<Identify>,
    pub(super) layers: Layers,
    pub(super) unhandled: Policy,
    pub(super) skipped: SkippedLimits,
    pub(super) call_timeout: Duration,
    pub(super) call_concurrency: usize,
    pub(super) isolation: Option<Isolation>,
    pub(super) timeout: Option<Duration>,
    pub(super) concurrency: Option<usize>,
    pub(super) batch: usize,
    pub(super) bounds: Bounds,
    pub(super) on_gap: OnGap,
    pub(super) gap_grace: Option<Duration>,
    /// Why a setter could not be heeded, for `check` to report.
    pub(super) fault: Option<String>,
    pub(crate) before_commit: Option<BeforeCommit>,
}

impl<I: Inbox<Transaction: 'static> + 'static> Consumer<I> {
    /// A consumer of any adapters. Ours are put together by the outbox's `consumer` method.
    pub fn new(received: impl Received + 'static, inbox: I) -> Self {
        Self {
            engine: Engine::new(received.store(), Some(received.consumer().into())),
            received: Arc::new(received),
            inbox,
            sources: Vec::new(),
            routes: Vec::new(),
            states: Vec::new(),
            forward: None,
            identify: None,
            layers: Layers::default(),
            unhandled: Policy::default(),
            skipped: SkippedLimits::default(),
            call_timeout: DEFAULT_TIMEOUT,
            call_concurrency: 64,
            isolation: None,
            timeout: None,
            concurrency: None,
            batch: 1,
            bounds: Bounds::default(),
            on_gap: OnGap::default(),
            gap_grace: None,
            fault: None,
            before_commit: None,
        }
    }

    /// Adds a source. With none, it handles what an [`Intake`] stores.
    pub fn from(mut self, source: impl Source + 'static) -> Self {
        self.sources.push(Box::new(source));
        self
    }

    /// Takes over all that the consumer had under an earlier name: its markers, positions and waiting events. Processes of both
    /// names then work as one, so it is safe in a rolling deploy. Call it before [`intake`](Self::intake).
    pub fn formerly(mut self, name: &str) -> Self {
        match self.received.formerly(name) {
            Ok(received) => {
                self.engine.store = received.store();
                self.received = received;
            }
            Err(error) => self.fault = Some(error.to_string()),
        }
        self
    }

    /// Gives `state` to the handlers that take a [`State`](crate::State) of its type. Call it once for each type.
    pub fn with_state(mut self, state: impl Clone + Send + Sync + 'static) -> Self {
        self.states.push(Box::new(state));
        self
    }

    /// Adds the handler for one kind of event. [`Handler`] says what it can take.
    ///
    /// Its work commits together with the event's marker. An error or a panic rolls both back, and counts
    /// an attempt; a [`HandlerError`](super::HandlerError) can say otherwise.
    pub fn on<K: Input, C>(
        mut self,
        handler: impl for<'a> Handler<'a, I::Transaction, C, K> + Clone + Send + Sync + 'static,
    ) -> Self {
        self.routes.push(Route::each(handler));
        self
    }

    /// Like [`on`](Self::on), for a handler that takes a `Vec` of a [`batch`](Self::batch)'s events. Those of
    /// one key are in order.
    pub fn on_batch<K: Input, C>(
        mut self,
        handler: impl for<'a> Handler<'a, I::Transaction, C, Vec<K>> + Clone + Send + Sync + 'static,
    ) -> Self {
        self.routes.push(Route::together(handler));
        self
    }

    /// Adds a handler with no transaction, for a slow call. The marker is written after it returns, so a crash can repeat
    /// the call: send the event's id as its idempotency key.
    pub fn on_call<K: Input, C>(self, call: impl Call<C, K, ()> + Clone + Send + Sync + 'static) -> Self {
        self.on_call_then(call, handler::nothing)
    }

    /// Like [`on_call`](Self::on_call). `then` takes what the call returned as its last parameter, and commits with the marker.
    pub fn on_call_then<K: Input, T: Clone + Send + Sync + 'static, C, D>(
        mut self,
        call: impl Call<C, K, T> + Clone + Send + Sync + 'static,
        then: impl for<'a> Handler<'a, I::Transaction, D, T> + Clone + Send + Sync + 'static,
    ) -> Self {
        self.routes.push(Route::call(call, then));
        self
    }

    /// Limits how often the handler that was added last runs. Its events then share no transaction.
    pub fn rate_limit(mut self, limit: RateLimit) -> Self {
        match self.routes.last_mut() {
            Some(route) => route.limit = Some(limit),
            None => self.fault = Some("`rate_limit` must follow the handler that it limits".to_owned()),
        }
        self
    }

    /// Adds a layer before the handlers, and before their transaction. It gets as long as they do.
    pub fn layer(mut self, layer: impl Layer + 'static) -> Self {
        self.layers.push(layer);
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
    /// id and contents take effect once, whatever their topics.
    pub fn id_from(self, id: impl Fn(&Event) -> Option<String> + Send + Sync + 'static) -> Self {
        Self { identify: Some(Arc::new(id)), ..self }
    }

    /// A publisher that stores events for this consumer, as an HTTP intake needs. It is unavailable while the
    /// backlog is at a bound, so set those first.
    pub fn intake(&self) -> Intake {
        let mut intake = Intake::new([Arc::clone(&self.received)]);
        intake.backpressure = Some(self.backpressure());
        intake
    }

    /// A handle to ask for its health and to wake it.
    pub fn handle(&self) -> ConsumerHandle {
        self.engine.handle.clone()
    }

    pub(crate) fn probe(&self) -> Probe {
        Probe::new(&self.engine, Some(Arc::clone(&self.received)), !self.sources.is_empty())
    }

    pub(super) fn backpressure(&self) -> Arc<Backpressure> {
        Arc::new(Backpressure::new(Arc::clone(&self.received), self.bounds, &self.engine))
    }
}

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

    /// Drops events of these types. By default one that no handler takes is kept as skipped, until an operator retries it.
    pub fn ignore(mut self, event_types: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.unhandled.ignored.extend(event_types.into_iter().map(Into::into));
        self
    }

    /// Drops every event that no handler takes.
    pub fn ignore_unhandled(mut self) -> Self {
        self.unhandled.otherwise = Otherwise::Ignore;
        self
    }

    /// Makes an event dead if no handler takes its type, and that is not [ignored](Self::ignore).
    pub fn reject_unhandled(mut self) -> Self {
        self.unhandled.otherwise = Otherwise::Reject;
        self
    }

    pub(crate) fn keeps_unhandled(&self) -> bool {
        self.unhandled.otherwise == Otherwise::Keep
    }

    /// How long skipped events are kept, or `None` for ever. Default: 7 days.
    pub fn skipped_retention(mut self, retention: impl Into<Option<Duration>>) -> Self {
        self.skipped.retention = retention.into();
        self
    }

    /// The most skipped events that are kept, and their size. Past either, the oldest go. Default: 100,000 and 256 MiB.
    pub fn skipped_backlog(mut self, events: u64, bytes: u64) -> Self {
        self.skipped.rows = events;
        self.skipped.bytes = bytes;
        self
    }

    /// The most [handlers with no transaction](Self::on_call) at once. Default: 64.
    pub fn call_concurrency(mut self, calls: usize) -> Self {
        self.call_concurrency = calls;
        self
    }

    /// How long one of those may take. Default: 30 s.
    pub fn call_timeout(mut self, timeout: Duration) -> Self {
        self.call_timeout = timeout;
        self
    }

    /// What it does when an event's [link](Event::link) names a predecessor that does not come. Default: it records a
    /// gap, and goes on.
    pub fn on_gap(mut self, on_gap: OnGap) -> Self {
        self.on_gap = on_gap;
        self
    }

    /// How long it waits for a predecessor after its sources have caught up. Default: not at all for logs, and for queues
    /// and webhooks two leases, at least 6 s. Raise it if a mirror or a gateway can hold an event back for longer.
    pub fn gap_grace(mut self, grace: Duration) -> Self {
        self.gap_grace = Some(grace);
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
    pub fn handler_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The [`handler_timeout`](Self::handler_timeout) of a consumer that [forwards](Self::forward) to a publisher.
    pub fn publish_timeout(self, timeout: Duration) -> Self {
        self.handler_timeout(timeout)
    }

    /// The `outbox` label of its metrics, as [`Relay::name`](crate::Relay::name) sets it. The consumer's own name is
    /// the label `consumer`.
    pub fn outbox_name(mut self, name: impl Into<String>) -> Self {
        self.engine.options.name = name.into();
        self
    }

    option_setters!();
}

impl<I: Inbox> fmt::Debug for Consumer<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Engine { consumer, options, .. } = &self.engine;
        f.debug_struct("Consumer").field("name", consumer).field("options", options).finish_non_exhaustive()
    }
}
