//! Puts a consumer's parts together, and runs them.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use futures::FutureExt;
use metrics::{counter, gauge};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::dispatch::Dispatch;
use super::forward::Forward;
use super::layered::BehindLayers;
use super::receiver::Receiver;
use super::runner::{Options, Runner};
use super::suspects::Suspects;
use super::{Consumer, Intake, Subscription, call};
use crate::inbox::Capacity;
use crate::relay::{DAY, Settings};
use crate::{Error, ErrorKind, Inbox, Relay, Result, Store, limits};

/// The lease, the reads and the intake each need one now and then.
const SPARE_CONNECTIONS: usize = 3;
const USUAL_CONCURRENCY: usize = 8;
const MOST_CONCURRENCY: usize = 10_000;
const DRAINED_INTERVAL: Duration = Duration::from_millis(50);

impl<I: Inbox + 'static> Consumer<I> {
    /// Checks the settings now. Running the consumer does so too.
    pub fn check(&self) -> Result<()> {
        Settings { publish_timeout: self.timeout(), ..self.settings.clone() }.check()?;
        self.settings.check_hooks(&Intake::new([Arc::clone(&self.received)]))?;
        if let Some(publisher) = &self.forward {
            self.settings.check_hooks(publisher)?;
        }
        let wrong = |message: &str| Err(Error::new(ErrorKind::Config, message));
        limits::check_name("consumer name", self.received.consumer()).map_err(Error::invalid)?;
        let mut types: Vec<_> = self.handlers.iter().map(|(event_type, _)| event_type).collect();
        types.sort_unstable();
        if let Some([twice, _]) = types.array_windows().find(|[a, b]| a == b) {
            return wrong(&format!("two handlers take {}; keep one", twice.unwrap_or("raw events")));
        }
        let (concurrency, transacts) = (self.workers(), self.forward.is_none());
        match self.inbox.capacity() {
            _ if transacts && types.is_empty() => wrong("the consumer has no handler; add one with `on`"),
            _ if !transacts && (!types.is_empty() || self.batch > 1) => {
                wrong("a consumer that forwards has no handlers and no batches")
            }
            _ if !(1..=MOST_CONCURRENCY).contains(&concurrency) => {
                wrong("the concurrency must be 1 to 10,000")
            }
            _ if !(1..=super::Batch::ROWS).contains(&self.batch) => {
                wrong("a batch must have 1 to 1,000 events")
            }
            _ if transacts && (self.batch > 1 || self.isolation.is_some()) && !self.inbox.has_batches() => {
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
            Capacity::OneWriter if transacts && self.timeout() > self.settings.lease / 2 => wrong(
                "a handler here keeps the lease from being renewed, so its timeout can be half the lease at most",
            ),
            _ => Ok(()),
        }
    }

    fn workers(&self) -> usize {
        self.concurrency.unwrap_or_else(|| match (&self.forward, self.inbox.capacity()) {
            (Some(publisher), _) => match publisher.max_in_flight("") {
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
        let holds_the_lock = self.forward.is_none() && self.inbox.capacity() == Capacity::OneWriter;
        self.timeout.unwrap_or(if holds_the_lock {
            self.settings.lease / 4
        } else {
            self.settings.publish_timeout
        })
    }

    pub(super) async fn run(mut self, shutdown: impl Future<Output = ()>, until_empty: bool) -> Result<bool> {
        self.check()?;
        let _heartbeat = keep_the_runtime_awake();
        let (door, stop, store) = (self.door(), watch::Sender::new(false), self.received.store());
        let span = tracing::info_span!("receiver", consumer = self.received.consumer());
        let mut receivers = JoinSet::new();
        for source in self.sources.drain(..) {
            let receiver = Receiver {
                source,
                received: Arc::clone(&self.received),
                subscription: Subscription::new(Arc::clone(&self.received), self.settings.lease),
                door: Arc::clone(&door),
                identify: self.identify.clone(),
                unavailable: gauge!("outbox_sources_unavailable", self.settings.labels([])),
                until_empty,
            };
            receivers.spawn(receiver.run(stop.subscribe()).instrument(span.clone()));
        }
        let mut ended = Ok(false);
        let stopping = async {
            ended = tokio::select! {
                biased;
                () = shutdown => Ok(false),
                drained = drain(&mut receivers, &*store, until_empty) => drained,
            };
            stop.send_replace(true);
        };
        let relayed = self.into_relay().run_until(stopping).await;
        stop.send_replace(true);
        while receivers.join_next().await.is_some() {}
        relayed.and(ended)
    }

    fn into_relay(self) -> Relay {
        let (concurrency, timeout, labels) = (self.workers(), self.timeout(), self.settings.labels([]));
        let duplicates = counter!("outbox_inbox_duplicates_total", labels.clone());
        let limited_by = self.forward.clone().filter(|_| self.concurrency.is_none());
        let options = Options { concurrency, batch: self.batch, limited_by };
        let (received, layers) = (Arc::clone(&self.received), self.layers);
        let suspects = Suspects::new(Arc::clone(&received), self.handle.clone(), self.settings.lease);
        let runner = match self.forward {
            Some(publisher) => {
                let effect = Forward::new(publisher, &received, timeout, duplicates);
                Runner::new(BehindLayers { effect, layers, timeout }, suspects, options)
            }
            None => {
                let dispatch = Dispatch {
                    inbox: self.inbox,
                    received,
                    handlers: self.handlers,
                    reject_unhandled: self.reject_unhandled,
                    isolation: self.isolation,
                    timeout,
                    unhandled: counter!("outbox_unhandled_total", labels),
                    has_skipped: false.into(),
                    duplicates,
                    turn: Mutex::new((Instant::now(), Instant::now())),
                };
                Runner::new(BehindLayers { effect: dispatch, layers, timeout }, suspects, options)
            }
        };
        let mut relay = Relay::new(self.received.store(), runner);
        // Each transaction has its own deadline.
        relay.settings = Settings {
            publish_timeout: DAY,
            retries_in_flight: Some((concurrency / 2).max(1)),
            shortest_run: Some(2),
            ..self.settings
        };
        relay.handle = self.handle;
        relay
    }
}

/// Resolves if a receiver fails, or with `until_empty` once the brokers and then the table are empty.
async fn drain(receivers: &mut JoinSet<Result<()>>, store: &dyn Store, until_empty: bool) -> Result<bool> {
    while let Some(ended) = receivers.join_next().await {
        ended.map_err(|cause| {
            Error::new(ErrorKind::Other, "a source, or the function for ids, panicked").with_source(cause)
        })??;
    }
    if !until_empty {
        std::future::pending::<()>().await;
    }
    // The relay reports the store's errors.
    while !call(store.is_drained()).map(|drained| drained.unwrap_or(false)).await {
        sleep(DRAINED_INTERVAL).await;
    }
    Ok(true)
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
