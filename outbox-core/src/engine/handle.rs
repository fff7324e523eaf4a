use parking_lot::Mutex;
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::gauges::Sample;
use super::refusals::{Access, Refusals};
use super::watched::Watched;
use crate::admin::Report;
use crate::{ErrorKind, Result};

/// Reaches a [`Relay`](crate::Relay) or a [`Consumer`](crate::Consumer) while it runs. Cheap to clone.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::memory::{MemoryPublisher, MemoryStore};
/// use txoutbox::{Message, Relay};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let store = MemoryStore::new();
/// let relay = Relay::new(store.clone(), MemoryPublisher::new());
/// let handle = relay.handle();
/// let service = async {
///     store.enqueue(Message::new("orders", "paid")).unwrap();
///     handle.wake();
///     // What a readiness probe asks.
///     while !handle.health().is_ready() {
///         tokio::task::yield_now().await;
///     }
/// };
/// relay.run_until(service).await?;
/// assert!(!handle.health().running);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct RelayHandle {
    pub(crate) wake: Arc<Notify>,
    pub(super) hand_over: Arc<Notify>,
    /// Has it stop once it has nothing left to send.
    pub(crate) finish: Arc<Notify>,
    pub(super) refusals: Arc<Mutex<Refusals>>,
    pub(crate) sample: Arc<Mutex<Option<Sample>>>,
    /// The report's counts go on while the relay sleeps and wakes.
    pub(super) report: watch::Sender<Report>,
    pub(crate) health: Watched<Health>,
    pub(crate) unavailable_sources: Arc<AtomicUsize>,
    /// How many of the next events may have been running in a process whose lease expired.
    pub(crate) inherited: Arc<AtomicUsize>,
    /// The topics on which nothing succeeds just now.
    pub(crate) failing_topics: Arc<Mutex<HashSet<String>>>,
    /// Those that only probes are sent to.
    pub(crate) broken_circuits: Arc<Mutex<Vec<String>>>,
}

/// What [`Consumer::handle`](crate::Consumer::handle) returns. One probe can ask relays and consumers alike.
pub type ConsumerHandle = RelayHandle;

impl RelayHandle {
    pub(crate) fn new() -> Self {
        Self {
            wake: Arc::default(),
            hand_over: Arc::default(),
            finish: Arc::default(),
            broken_circuits: Arc::default(),
            refusals: Arc::default(),
            sample: Arc::default(),
            report: watch::Sender::default(),
            health: Watched::default(),
            unavailable_sources: Arc::default(),
            inherited: Arc::default(),
            failing_topics: Arc::default(),
        }
    }

    /// Makes it poll now, unless a batch is gathering. Call it after a commit to spare the wait for the next poll.
    pub fn wake(&self) {
        self.wake.notify_one();
    }

    /// Stops the relay so that nothing is sent twice: it waits for every message in flight, up to the publish
    /// timeout. A shutdown meanwhile waits only for its grace. A set would start the relay again, so there use
    /// [`RelaySet::remove`](crate::RelaySet::remove).
    pub fn hand_over(&self) {
        self.hand_over.notify_one();
    }

    /// How it is doing.
    pub fn health(&self) -> Health {
        let unavailable_sources = self.unavailable_sources.load(Relaxed);
        let refused_for = self.refused_for();
        Health { unavailable_sources, refused_for, ..self.health.get() }
    }

    pub(super) fn refused_for(&self) -> Option<Duration> {
        self.refusals.lock().longest(Instant::now())
    }

    /// A source's login was refused, or it works again.
    pub(crate) fn note_source(&self, is_refused: bool) {
        let mut refusals = self.refusals.lock();
        if is_refused {
            refusals.refused(Access::Source, Instant::now())
        } else {
            refusals.admitted(Access::Source)
        }
    }

    /// An outage neither begins a refusal nor ends one.
    pub(crate) fn note<T>(&self, access: Access, result: &Result<T>) {
        match result {
            Ok(_) => self.refusals.lock().admitted(access),
            Err(error) if error.kind() == ErrorKind::Config => {
                self.refusals.lock().refused(access, Instant::now())
            }
            Err(_) => {}
        }
    }
}

/// How a relay or a consumer is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// The relay has started and not ended, whatever the database and the broker do.
    pub running: bool,
    /// The relay holds a lease, and its last call to the store succeeded.
    pub store_available: bool,
    /// How many topics' last publish found the broker unavailable.
    pub unavailable_topics: usize,
    /// How many of a consumer's sources cannot be received from, or stored.
    pub unavailable_sources: usize,
    /// How many shards it works on. A relay that stands by has none.
    pub shards: usize,
    /// Whether it is the one relay that cleans up, and that receives from a source that allows only one.
    pub(crate) leads: bool,
    /// Whether it has renewed its lease in time.
    pub(crate) has_lease: bool,
    /// How long the database or the broker has refused the relay's credentials. Waiting will not mend that.
    pub refused_for: Option<Duration>,
    /// The relay is in a [`RelaySet`](crate::RelaySet), and holds no lease until there is work.
    pub asleep: bool,
    /// The relay sleeps, and its outbox has no unpublished row.
    pub(crate) is_empty: bool,
}

impl Health {
    pub(crate) const ASLEEP: Self = Self {
        running: true,
        store_available: true,
        unavailable_topics: 0,
        unavailable_sources: 0,
        shards: 0,
        leads: false,
        has_lease: false,
        refused_for: None,
        asleep: true,
        is_empty: false,
    };

    /// Whether it runs, and knows of no outage.
    pub fn is_ready(&self) -> bool {
        self.running && self.store_available && self.unavailable_topics + self.unavailable_sources == 0
    }
}

/// Keeps the handle and the gauges true, even when the relay's future is dropped.
pub(super) struct HealthReporter<'a> {
    handle: &'a RelayHandle,
    last: Health,
    afterwards: Health,
    /// The gauges of shards and of refusals. A relay in a set has none, since the set reports the sum.
    gauges: Option<[metrics::Gauge; 2]>,
}

impl<'a> HealthReporter<'a> {
    pub(super) fn new(
        handle: &'a RelayHandle,
        labels: Option<Vec<metrics::Label>>,
        afterwards: Health,
    ) -> Self {
        let gauges = labels.map(|labels| {
            ["outbox_shards_owned", "outbox_refused_seconds"]
                .map(|name| metrics::gauge!(name, labels.clone()))
        });
        Self { handle, last: Health::default(), afterwards, gauges }
    }

    pub(super) fn report(&mut self, health: Health) {
        if let Some([shards, refused]) = &self.gauges {
            shards.set(health.shards as f64);
            refused.set(self.handle.refused_for().filter(|_| health.running).unwrap_or_default());
        }
        if std::mem::replace(&mut self.last, health) != health {
            self.handle.health.set(health);
        }
    }
}

impl Drop for HealthReporter<'_> {
    fn drop(&mut self) {
        self.report(self.afterwards);
    }
}
