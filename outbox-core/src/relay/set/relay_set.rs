use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use metrics::gauge;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use tokio_util::sync::CancellationToken;

use super::member::{Member, Shared};
use crate::engine::{Sample, labels};
use crate::{Error, ErrorKind, Health, Relay, Result};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// The relays of many outboxes, which come and go while it runs. Cheap to clone.
///
/// Together they hold about two windows of rows, and their metrics are added up under the set's name. One that
/// fails is logged and started again. One whose store has a [`Lookout`](crate::store::Lookout) sleeps while it has
/// nothing to do, and then 64 are awake at a time.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::{Message, Relay, RelaySet, memory::{MemoryPublisher, MemoryStore}};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> txoutbox::Result<()> {
/// let (tenants, broker) = (RelaySet::new("tenants"), MemoryPublisher::new());
/// for tenant in ["acme", "globex"] {
///     let store = MemoryStore::new();
///     store.enqueue(Message::new("orders", "paid"))?;
///     tenants.insert(Relay::new(store, broker.clone()).name(tenant))?;
/// }
/// tenants.drain().await?;
/// assert_eq!(broker.events().len(), 2);
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "a set does nothing until it is run"]
pub struct RelaySet {
    shared: Arc<Shared>,
    members: Arc<Mutex<BTreeMap<String, Arc<Member>>>>,
    inserted: Arc<Notify>,
}

impl RelaySet {
    /// An empty set. `name` is the `outbox` label of its metrics.
    pub fn new(name: impl Into<String>) -> Self {
        Self { shared: Arc::new(Shared::new(name.into())), members: Arc::default(), inserted: Arc::default() }
    }

    /// Adds a relay under its [name](Relay::name). To replace one, [`remove`](Self::remove) it first.
    ///
    /// # Errors
    /// Those of [`Relay::check`], and one of kind [`Config`](ErrorKind::Config) if the name is taken.
    pub fn insert(&self, mut relay: Relay) -> Result<()> {
        relay.check()?;
        relay.engine.group = Some(Arc::clone(&self.shared.group));
        match self.members.lock().entry(relay.engine.options.name.clone()) {
            Entry::Vacant(place) => drop(place.insert(Arc::new(Member::new(relay)))),
            Entry::Occupied(taken) => {
                let message =
                    format!("the set has a relay named {:?}; give each its own with `name`", taken.key());
                return Err(Error::new(ErrorKind::Config, message));
            }
        }
        self.inserted.notify_one();
        Ok(())
    }

    /// Has a relay [hand over](crate::RelayHandle::hand_over), whether or not the result is awaited. That
    /// resolves once it has stopped, with whether there was one. Rows that it has not sent stay in its outbox.
    pub fn remove(&self, name: &str) -> impl Future<Output = bool> + Send + use<> {
        let member = self.members.lock().remove(name).inspect(|member| member.dismiss());
        async move {
            let Some(member) = member else { return false };
            member.stopped().await;
            true
        }
    }

    /// How each relay is doing, by name.
    pub fn health(&self) -> BTreeMap<String, Health> {
        self.members
            .lock()
            .iter()
            .map(|(name, member)| (name.clone(), member.relay.engine.handle.health()))
            .collect()
    }

    /// Relays until `shutdown` resolves, and then stops each relay as [`Relay::run_until`] does. Each has a task of
    /// its own. Dropping the future is safe, and is like a crash. A relay's failure is logged, and does not end this.
    pub async fn run_until(&self, shutdown: impl Future<Output = ()>) -> Result<()> {
        self.run(Box::pin(shutdown), false).await.map(drop)
    }

    /// Runs the relays that it has now until they are [empty](Self::run_until_empty).
    pub async fn drain(&self) -> Result<()> {
        self.run_until_empty(std::future::pending()).await.map(drop)
    }

    /// Runs the relays that it has now as [`Relay::run_until_empty`] does, and says whether all were emptied. If
    /// some fail, the others finish, and the first error is returned.
    pub async fn run_until_empty(&self, shutdown: impl Future<Output = ()>) -> Result<bool> {
        self.run(Box::pin(shutdown), true).await
    }

    async fn run(&self, shutdown: impl Future<Output = ()>, until_empty: bool) -> Result<bool> {
        let mut shutdown = pin!(shutdown);
        let stop = CancellationToken::new();
        let mut tasks = JoinSet::new();
        let start_the_new = |tasks: &mut JoinSet<_>| {
            for member in self.members.lock().values().filter(|member| !member.is_running()) {
                tasks.spawn(Arc::clone(member).run(Arc::clone(&self.shared), stop.clone(), until_empty));
            }
        };
        start_the_new(&mut tasks);
        let mut outcome = Ok(true);
        let mut reports = tokio::time::interval(REPORT_INTERVAL);
        loop {
            let takes_more = !until_empty && !stop.is_cancelled();
            if !takes_more && tasks.is_empty() {
                return outcome;
            }
            tokio::select! {
                biased;
                () = &mut shutdown, if !stop.is_cancelled() => stop.cancel(),
                () = self.inserted.notified(), if takes_more => start_the_new(&mut tasks),
                Some(ended) = tasks.join_next() => {
                    let cancelled = |cause| Err(Error::new(ErrorKind::Other, "a relay's task has ended").with_source(cause));
                    outcome = outcome.and_then(|all| Ok(all & ended.unwrap_or_else(cancelled)?));
                }
                _ = reports.tick() => self.report(),
            }
        }
    }

    fn report(&self) {
        let members = Vec::from_iter(self.members.lock().values().cloned());
        let labels = labels([("outbox", &*self.shared.group.name)]);
        let mut shards = 0;
        let mut asleep = 0;
        let mut failing = 0;
        let mut refused = Duration::ZERO;
        for Member { relay, .. } in members.iter().map(|member| &**member) {
            let health = relay.engine.handle.health();
            // Nothing waits for the shards of one that sleeps.
            shards += if health.asleep && health.store_available {
                relay.engine.store.shard_count().into()
            } else {
                health.shards
            };
            asleep += usize::from(health.asleep);
            failing += usize::from(!health.is_ready());
            refused = refused.max(health.refused_for.unwrap_or_default());
        }
        for (metric, value) in [
            ("outbox_set_relays", members.len() as f64),
            ("outbox_set_asleep", asleep as f64),
            ("outbox_set_not_ready", failing as f64),
            ("outbox_shards_owned", shards as f64),
            ("outbox_refused_seconds", refused.as_secs_f64()),
        ] {
            gauge!(metric, labels.clone()).set(value);
        }
        let samples = members.iter().filter_map(|member| *member.relay.engine.handle.sample.lock());
        samples
            .reduce(Sample::plus)
            .or(members.is_empty().then(Sample::empty))
            .inspect(|sum| sum.record(&labels));
    }
}

impl fmt::Debug for RelaySet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RelaySet").field("name", &self.shared.group.name).finish_non_exhaustive()
    }
}
