//! Puts a consumer's parts together, and runs them.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures::FutureExt;
use futures::future::try_join_all;
use metrics::{counter, gauge};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::calls::call;
use super::dispatch::Dispatch;
use super::forward::Forward;
use super::links::{Grace, Sweep};
use super::receiver::Receiver;
use super::route::{Body, Route};
use super::sink::{HandlerSink, Workers};
use super::skips::Skips;
use super::suspects::Suspects;
use super::transactor::{Transactor, WriterTurn, capacity};
use super::unhandled::{self, Unhandled};
use super::{Consumer, Feed, Intake, Subscription};
use crate::engine::Role;
use crate::engine::{DEFAULT_TIMEOUT, Engine, Until, check_duration, drive, with_housekeeping};
use crate::inbox::Capacity;
use crate::{Error, ErrorKind, Inbox, Result, Store, limits};

/// The lease, the reads and the intake each need one now and then.
const SPARE_CONNECTIONS: usize = 3;
const USUAL_CONCURRENCY: usize = 8;
const MOST_CONCURRENCY: usize = 10_000;
const DRAINED_INTERVAL: Duration = Duration::from_millis(50);

impl<I: Inbox + 'static> Consumer<I> {
    /// Consumes until `shutdown` resolves, then lets the running handlers finish and releases its shards.
    ///
    /// It fails, and waits out outages and refused logins, as [`Relay::run_until`](crate::Relay::run_until) does.
    /// Dropping the future is safe, and is like a crash.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        Box::pin(self.run_as(Box::pin(shutdown), false)).await.map(drop)
    }

    /// Like [`run_until`](Self::run_until), but also stops, with `true`, once its sources have had no more
    /// and only dead rows, and rows that those or a gap hold, remain.
    pub async fn run_until_empty(self, shutdown: impl Future<Output = ()>) -> Result<bool> {
        Box::pin(self.run_as(Box::pin(shutdown), true)).await
    }

    /// Consumes until [SIGTERM or Ctrl-C](crate::shutdown_signal).
    pub async fn run(self) -> Result<()> {
        self.run_until(crate::shutdown_signal()).await
    }

    /// Consumes until it is [empty](Self::run_until_empty).
    pub async fn drain(self) -> Result<()> {
        self.run_until_empty(std::future::pending()).await.map(drop)
    }

    /// Checks the settings now. Running the consumer does so too.
    pub fn check(&self) -> Result<()> {
        self.engine.options.check()?;
        check_duration("the handlers' timeout", self.timeout(), Duration::from_millis(1))?;
        check_duration("the calls' timeout", self.call_timeout, Duration::from_millis(1))?;
        self.routes.iter().try_for_each(|route| route.check(&self.states))?;
        check_duration("the grace for a gap", self.gap_grace.unwrap_or_default(), Duration::ZERO)?;
        self.engine.options.check_hooks(&Intake::new([Arc::clone(&self.received)]))?;
        if let Some(publisher) = &self.forward {
            self.engine.options.check_hooks(publisher)?;
        }
        let wrong = |message: &str| Err(Error::new(ErrorKind::Config, message));
        limits::check_name("consumer name", self.received.consumer()).map_err(Error::invalid)?;
        if let Some(fault) = &self.fault {
            return wrong(fault);
        }
        let types_of = |route: &Route<_>| if route.types.is_empty() { &["raw events"] } else { route.types };
        let mut types = Vec::from_iter(self.routes.iter().flat_map(types_of));
        types.sort_unstable();
        if let Some([twice, _]) = types.array_windows().find(|[a, b]| a == b) {
            return wrong(&format!("two handlers take {twice}; keep one"));
        } else if let Some(both) = types.iter().find(|name| self.unhandled.ignored.contains(***name)) {
            return wrong(&format!("{both} has a handler, and is ignored; choose one"));
        }
        let concurrency = self.workers();
        let transacts = self.forward.is_none();
        match capacity(&self.inbox) {
            _ if transacts && types.is_empty() => wrong("the consumer has no handler; add one with `on`"),
            _ if !transacts && (!types.is_empty() || self.batch > 1) => {
                wrong("a consumer that forwards has no handlers and no batches")
            }
            _ if [concurrency, self.call_concurrency]
                .iter()
                .any(|most| !(1..=MOST_CONCURRENCY).contains(most)) =>
            {
                wrong("the concurrency must be 1 to 10,000")
            }
            _ if !(1..=super::Batch::ROWS).contains(&self.batch) => {
                wrong("a batch must have 1 to 1,000 events")
            }
            _ if transacts
                && (self.batch > 1 || self.isolation.is_some())
                && self.inbox.transactions().is_none() =>
            {
                wrong("this inbox has no batches and no isolation levels")
            }
            _ if [self.bounds.runnable_rows, self.bounds.rows, self.bounds.bytes].contains(&0) => {
                wrong("a bound on the backlog must be at least 1")
            }
            Capacity::Connections(size) if transacts && concurrency >= size => wrong(&format!(
                "{concurrency} handlers at once would take all {size} of the pool's connections, and starve the lease; enlarge the pool"
            )),
            Capacity::OneWriter if transacts && concurrency > 1 => {
                wrong("this database runs one handler at a time")
            }
            Capacity::OneWriter if transacts && self.timeout() > self.engine.options.lease / 2 => wrong(
                "a handler here keeps the lease from being renewed, so its timeout can be half the lease at most",
            ),
            _ => Ok(()),
        }
    }

    fn workers(&self) -> usize {
        self.concurrency.unwrap_or_else(|| match (&self.forward, capacity(&self.inbox)) {
            (Some(publisher), _) => match publisher.limits("").in_flight {
                usize::MAX => 8 * USUAL_CONCURRENCY,
                of_one_topic => of_one_topic.saturating_mul(4).div_ceil(3).min(MOST_CONCURRENCY),
            },
            (_, Capacity::Connections(size)) => {
                size.saturating_sub(SPARE_CONNECTIONS).clamp(1, MOST_CONCURRENCY)
            }
            (_, Capacity::OneWriter) => 1,
            (_, Capacity::Unknown) => USUAL_CONCURRENCY,
        })
    }

    fn timeout(&self) -> Duration {
        let holds_the_lock = self.forward.is_none() && capacity(&self.inbox) == Capacity::OneWriter;
        self.timeout.unwrap_or(if holds_the_lock { self.engine.options.lease / 4 } else { DEFAULT_TIMEOUT })
    }

    async fn run_as(mut self, shutdown: impl Future<Output = ()>, until_empty: bool) -> Result<bool> {
        self.check()?;
        let _heartbeat = keep_the_runtime_awake();
        self.engine.duty.lock().role = Some(self.role());
        let subscription = self.subscription();
        let mut receiving = self.start_receiving(subscription.clone(), until_empty);
        let (engine, sink) = self.into_engine_and_sink(subscription);
        let mut ended = Ok(false);
        let stopping = async {
            ended = tokio::select! {
                biased;
                () = shutdown => Ok(false),
                drained = receiving.drain(&*engine.store, until_empty) => drained,
            };
            receiving.stop.cancel();
        };
        let driving = drive(&engine, &sink, stopping, Until::Stopped);
        let driven = Box::pin(with_housekeeping(&engine, driving)).instrument(engine.span()).await;
        drop(sink);
        receiving.end().await;
        driven.and(ended)
    }

    fn role(&self) -> Role {
        Role {
            types: self.routes.iter().flat_map(|route| route.types).map(|&name| name.to_owned()).collect(),
            takes_all: self.forward.is_some() || self.routes.iter().any(|route| route.types.is_empty()),
            stands_by: false,
        }
    }

    fn subscription(&self) -> Subscription {
        let mut subscription = Subscription::new(Arc::clone(&self.received), self.engine.options.lease);
        subscription.process.clone_from(&self.engine.id);
        subscription.identify.clone_from(&self.identify);
        subscription.grace = Grace::new(self.gap_grace, self.engine.options.lease);
        subscription
    }

    fn start_receiving(&mut self, mut subscription: Subscription, until_empty: bool) -> Receiving {
        let backpressure = self.backpressure();
        let grace = subscription.grace;
        let feed = |(place, source)| {
            subscription.source = place;
            Feed::new(source, subscription.clone())
        };
        let feeds = Vec::from_iter(self.sources.drain(..).enumerate().map(feed));
        let progress = feeds.iter().map(|feed| Arc::clone(&feed.progress)).collect();
        let sweep =
            Arc::new(Sweep::new(&self.engine, progress, Arc::clone(&backpressure), self.on_gap, grace));

        let span = tracing::info_span!("receiver", consumer = self.received.consumer());
        let stop = CancellationToken::new();
        let mut tasks = JoinSet::new();
        let mut drained = Vec::new();
        for feed in feeds {
            let (is_drained, told) = oneshot::channel();
            drained.push(told);
            let receiver = Receiver {
                feed,
                admission: Arc::clone(&sweep.admission),
                backpressure: Arc::clone(&backpressure),
                handle: self.engine.handle.clone(),
                identify: self.identify.clone(),
                unavailable: gauge!("outbox_sources_unavailable", self.engine.labels([])),
                until_empty,
                drained: Some(is_drained),
            };
            tasks.spawn(receiver.run(stop.clone()).instrument(span.clone()));
        }
        let mut chores = vec![Arc::clone(&sweep).run().boxed()];
        if self.forward.is_none() {
            let handle = self.engine.handle.clone();
            let trimming = unhandled::trim(Arc::clone(&self.received), self.skipped, handle.clone());
            let starting = async move {
                handle.health.wait_for(|health| health.has_lease).await;
                // A backup from before the first event should have the identity too. After an error, that event's worker asks.
                let _ = subscription.known_identity().await;
                trimming.await
            };
            chores.push(starting.boxed());
        }
        for chore in chores {
            tasks.spawn(
                stop.clone().run_until_cancelled_owned(chore).map(|_| Ok(())).instrument(span.clone()),
            );
        }
        Receiving { tasks, stop, sweep, drained }
    }

    fn into_engine_and_sink(self, subscription: Subscription) -> (Engine, HandlerSink) {
        let timeout = self.timeout();
        let skips = Skips::new(Arc::clone(&self.received));
        let makes_calls = self.routes.iter().any(|route| matches!(route.body, Body::Call(_)));
        let workers = Workers {
            calls: if makes_calls { self.call_concurrency } else { 0 },
            skips: skips.clone(),
            concurrency: self.workers(),
            batch: self.batch,
            limited_by: self.forward.clone().filter(|_| self.concurrency.is_none()),
            layers: self.layers,
            timeout,
            suspects: Suspects::new(
                Arc::clone(&self.received),
                self.engine.handle.clone(),
                self.engine.options.lease,
            ),
        };
        let duplicates = counter!("outbox_inbox_duplicates_total", self.engine.labels([]));
        let sink = match self.forward {
            Some(publisher) => {
                HandlerSink::new(Forward::new(publisher, &self.received, timeout, duplicates), workers)
            }
            None => {
                let count = counter!("outbox_unhandled_total", self.engine.labels([]));
                let duty = Arc::clone(&self.engine.duty);
                let dispatch = Dispatch {
                    unhandled: Unhandled::new(self.unhandled, &*self.received, skips, duty, count),
                    second_steps: Semaphore::new(if capacity(&self.inbox) == Capacity::OneWriter {
                        1
                    } else {
                        2
                    }),
                    subscription,
                    routes: self.routes,
                    states: self.states,
                    call_timeout: self.call_timeout,
                    transactor: Transactor {
                        inbox: self.inbox,
                        received: self.received,
                        isolation: self.isolation,
                        timeout,
                        before_commit: self.before_commit,
                        duplicates,
                        turn: WriterTurn::new().into(),
                    },
                };
                HandlerSink::new(dispatch, workers)
            }
        };
        (self.engine, sink)
    }
}

/// The receivers and the sweep, as they run.
struct Receiving {
    tasks: JoinSet<Result<()>>,
    stop: CancellationToken,
    sweep: Arc<Sweep>,
    /// Each receiver says when its broker has no more.
    drained: Vec<oneshot::Receiver<()>>,
}

impl Receiving {
    /// Resolves if a receiver fails, or with `until_empty` once the brokers and then the table are empty.
    async fn drain(&mut self, store: &dyn Store, until_empty: bool) -> Result<bool> {
        let emptied = async {
            // A receiver that fails says nothing.
            if !until_empty || try_join_all(&mut self.drained).await.is_err() {
                std::future::pending::<()>().await;
            }
            self.sweep.settle().await;
        };
        tokio::select! {
            biased;
            Some(ended) = self.tasks.join_next() => ended.map_err(|cause| {
                Error::new(ErrorKind::Other, "a source, or the function for ids, panicked").with_source(cause)
            })??,
            () = emptied => {}
        }
        self.end().await;
        // The engine reports the store's errors.
        while !call(store.is_drained()).map(|drained| drained.unwrap_or(false)).await {
            sleep(DRAINED_INTERVAL).await;
        }
        Ok(true)
    }

    async fn end(&mut self) {
        self.stop.cancel();
        while self.tasks.join_next().await.is_some() {}
    }
}

/// If the one worker that is awake runs a handler that blocks, no other serves Tokio's timers and sockets,
/// and the lease would lapse. A new task wakes one. The thread ends when the result is dropped.
fn keep_the_runtime_awake() -> Option<mpsc::Sender<()>> {
    let runtime =
        Some(Handle::current()).filter(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread)?;
    let (alive, dropped) = mpsc::channel();
    let nudge = move || {
        while dropped.recv_timeout(Duration::from_millis(50)) == Err(mpsc::RecvTimeoutError::Timeout) {
            runtime.spawn(async {});
        }
    };
    std::thread::Builder::new().name("txoutbox-nudge".into()).spawn(nudge).ok().map(|_| alive)
}
