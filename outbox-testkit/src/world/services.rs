//! Several services in one test.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use txoutbox_core::admin::State;
use txoutbox_core::consumer::Input;
use txoutbox_core::memory::MemoryBroker;
use txoutbox_core::store::Rehearsal;
use txoutbox_core::testing::{self, Probe};
use txoutbox_core::{Event, Kind, Message, Publisher, Service};

use super::faults::Faults;
use super::rest::{end_leases, is_at_rest};
use crate::helpers::PATIENCE;

const LOOK_INTERVAL: Duration = Duration::from_millis(20);
/// Messages that are due this close together take one step of time.
const SHORTEST_STEP: Duration = Duration::from_secs(1);

/// Joins services through a broker in memory, on their real databases or in memory. They run only inside
/// [`settle`](Self::settle) and [`advance`](Self::advance), so in between a test can look at their tables and change them.
///
/// Use it under `#[tokio::test]`, whose runtime has one thread. Its methods panic if a service or a database fails.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use std::time::Duration;
/// use txoutbox::memory::{MemoryInbox, MemoryStore, MemoryTransaction};
/// use txoutbox::{Event, Message, Relay, Service};
/// use txoutbox_testkit::World;
///
/// async fn count(reminders: &mut MemoryTransaction<u32>, _: Event) -> txoutbox::Result<()> {
///     **reminders += 1;
///     Ok(())
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> txoutbox::Result<()> {
/// let (store, inbox) = (MemoryStore::new(), MemoryInbox::new());
/// let mut world = World::new();
/// world.deploy("shop", |broker| Service::new().relay(Relay::new(store.clone(), broker.clone())));
/// world.deploy("mail", |broker| Service::new().consumer(inbox.consumer("mail").from(broker.source()).on(count)));
///
/// store.enqueue(Message::new("reminders", "").deliver_after(Duration::from_secs(3600)))?;
/// world.settle().await;
/// assert_eq!((world.scheduled().await.len(), inbox.state().await), (1, 0));
/// world.advance(Duration::from_secs(3600)).await;
/// assert_eq!(inbox.state().await, 1);
/// # Ok(()) }
/// ```
#[derive(Default)]
pub struct World<'a> {
    broker: MemoryBroker,
    services: BTreeMap<String, Deployment<'a>>,
    faults: Option<Arc<Faults>>,
    allows_skipped: bool,
}

struct Deployment<'a> {
    start: Box<dyn Fn(&MemoryBroker) -> Service + 'a>,
    /// Those of a copy that never runs, since a store expects one reader.
    probes: Vec<Probe>,
}

impl<'a> World<'a> {
    /// One with no services.
    pub fn new() -> Self {
        Self::default()
    }

    /// Crashes a service after some of its handlers' work and before the commit, and delivers some events twice. So a handler
    /// runs again, which shows whether what it does outside its transaction is idempotent. A seed always strikes the same
    /// topics, types and keys.
    #[must_use]
    pub fn with_faults(self, seed: u64) -> Self {
        Self { faults: Some(Arc::new(Faults::new(seed))), ..self }
    }

    /// Lets a consumer skip events. By default that fails the test, since it usually means a forgotten handler.
    #[must_use]
    pub fn allow_skipped(self) -> Self {
        Self { allows_skipped: true, ..self }
    }

    /// Adds a service, or replaces the one of this name. `start` makes it anew each time that it starts: give its relays a clone
    /// of the broker, and its consumers `broker.source().topic(…)`.
    pub fn deploy(&mut self, name: &str, start: impl Fn(&MemoryBroker) -> Service + 'a) {
        let probes = testing::probes(&start(&self.broker));
        self.services.insert(name.to_owned(), Deployment { start: Box::new(start), probes });
    }

    /// Takes a service away, as for an outage.
    pub fn stop(&mut self, name: &str) {
        assert!(self.services.remove(name).is_some(), "no service named {name:?} is deployed");
    }

    /// Publishes a message, as a service outside the test would.
    pub async fn publish(&self, message: Message) {
        let event = message.into_row().expect("the message is within the limits").event;
        self.broker.publish(&event).await.expect("the broker is in memory");
    }

    /// Runs the services until all that is left waits for a time or for an operator.
    pub async fn settle(&self) {
        let settling = async { while !self.run_to_rest().await || self.repeat_deliveries().await {} };
        assert!(
            timeout(PATIENCE, Box::pin(settling)).await.is_ok(),
            "the services do not come to rest: {self:?}"
        );
        let skipped = if self.allows_skipped { Vec::new() } else { self.skipped().await };
        assert!(
            skipped.is_empty(),
            "no handler took these; add one with `on`, or `ignore` their types: {skipped:#?}"
        );
    }

    /// Moves time forward for delays, expiry and backoff, and [settles](Self::settle) on the way: when each delayed message is
    /// due, and at doubling intervals while any event waits for a retry. [`txoutbox::now`](txoutbox_core::now) moves too.
    pub async fn advance(&self, time: Duration) {
        self.settle().await;
        let mut left = time;
        let mut between_retries = SHORTEST_STEP;
        while !left.is_zero() {
            let delay = self.next_due(State::Scheduled).await.map(|wait| wait + SHORTEST_STEP);
            let retry = self.next_due(State::Failing).await.map(|wait| wait.max(between_retries));
            let step = delay.into_iter().chain(retry).fold(left, Duration::min);
            between_retries = if Some(step) == delay { SHORTEST_STEP } else { step.saturating_mul(2) };
            left -= step;
            self.jump(step).await;
            self.settle().await;
        }
    }

    async fn next_due(&self, state: State) -> Option<Duration> {
        let waits = join_all(self.probes().map(|probe| rehearsal(probe).next_due(state))).await;
        waits.into_iter().filter_map(|wait| wait.expect("the database answers")).min()
    }

    async fn jump(&self, time: Duration) {
        // Several services may reach the same rows.
        let mut moved = HashSet::new();
        for probe in self.probes() {
            let rehearsal = rehearsal(probe);
            if moved.insert(rehearsal.place().await.expect("the database answers")) {
                rehearsal.pass_time(time).await.expect("the database answers");
            }
        }
        tokio::time::pause();
        tokio::time::advance(time).await;
        tokio::time::resume();
    }

    /// The events that have been published, in their order and without repeats.
    pub fn events(&self) -> Vec<Event> {
        let mut seen = HashSet::new();
        self.broker.events().into_iter().filter(|event| seen.insert(event.id().to_owned())).collect()
    }

    /// Those of them that are a `K`.
    pub fn published<K: Kind + DeserializeOwned + Send + 'static>(&self) -> Vec<K> {
        let is_one =
            |event: &Event| event.event_type().is_some_and(|name| <K as Kind>::TYPES.contains(&name));
        self.events()
            .into_iter()
            .filter(is_one)
            .map(|event| K::read(&event).expect("it can be read"))
            .collect()
    }

    /// The delayed messages whose time has not come.
    pub async fn scheduled(&self) -> Vec<Event> {
        self.events_in(State::Scheduled).await.into_iter().map(|(event, _)| event).collect()
    }

    /// The events that no handler took, and that are not ignored.
    pub async fn skipped(&self) -> Vec<Event> {
        self.events_in(State::Skipped).await.into_iter().map(|(event, _)| event).collect()
    }

    /// The events that wait for a retry, each with its error.
    pub async fn failing(&self) -> Vec<(Event, String)> {
        self.events_in(State::Failing).await
    }

    /// The dead events of all outboxes and consumers, each with its error. Those that have expired are among them.
    pub async fn dead(&self) -> Vec<(Event, String)> {
        self.events_in(State::Dead).await
    }

    fn probes(&self) -> impl Iterator<Item = &Probe> {
        self.services.values().flat_map(|service| &service.probes)
    }

    async fn events_in(&self, state: State) -> Vec<(Event, String)> {
        let mut events = Vec::new();
        let mut seen = HashSet::new();
        for rehearsal in self.probes().map(rehearsal) {
            if seen.insert(rehearsal.place().await.expect("the database answers")) {
                events.extend(rehearsal.events_in(state).await.expect("the database answers"));
            }
        }
        events
    }

    /// Runs the services until they seem to be at rest. Returns whether they still do once they have stopped.
    async fn run_to_rest(&self) -> bool {
        let stop = watch::Sender::new(false);
        let running = Vec::from_iter(self.services.values().map(|_| watch::Sender::new(Vec::new())));
        let services = self
            .services
            .iter()
            .zip(&running)
            .map(|((name, service), probes)| self.run(name, service, probes, &stop));
        let broken_circuits = || {
            Vec::from_iter(
                running
                    .iter()
                    .flat_map(|probes| probes.borrow().clone())
                    .flat_map(|probe| probe.broken_circuits()),
            )
        };
        let watching = async {
            sleep(LOOK_INTERVAL).await;
            while !self.all_are_at_rest(broken_circuits()).await.unwrap_or(false) {
                sleep(LOOK_INTERVAL).await;
            }
            stop.send_replace(true);
        };
        tokio::join!(join_all(services), watching);
        self.all_are_at_rest(broken_circuits()).await.expect("the databases answer")
    }

    async fn all_are_at_rest(&self, broken_circuits: Vec<String>) -> txoutbox_core::Result<bool> {
        let published = self.broker.events().len();
        for probe in self.probes() {
            if !is_at_rest(probe, published as u64, broken_circuits.clone()).await? {
                return Ok(false);
            }
        }
        Ok(self.broker.events().len() == published)
    }

    /// Runs one service, and starts it again after each crash.
    async fn run(
        &self,
        name: &str,
        deployment: &Deployment<'_>,
        probes: &watch::Sender<Vec<Probe>>,
        stop: &watch::Sender<bool>,
    ) {
        loop {
            let crash = Arc::new(Notify::new());
            let mut service = (deployment.start)(&self.broker);
            if let Some(faults) = self.faults.clone() {
                service = testing::before_commit(service, faults.crashes_of(name, Arc::clone(&crash)));
            }
            probes.send_replace(testing::probes(&service));
            let stopping = async { drop(stop.subscribe().wait_for(|&is_time| is_time).await) };
            tokio::select! {
                biased;
                () = crash.notified() => {}
                ended = service.run_until(stopping) => return ended.unwrap_or_else(|error| panic!("{name} has failed: {error:#}")),
            }
            for probe in &deployment.probes {
                end_leases(probe).await.expect("the database answers");
            }
        }
    }

    /// Returns whether it has repeated any.
    async fn repeat_deliveries(&self) -> bool {
        let Some(faults) = &self.faults else { return false };
        let repeats =
            Vec::from_iter(self.events().into_iter().filter(|event| faults.strikes("repeat", event)));
        for event in &repeats {
            self.broker.publish(event).await.expect("the broker is in memory");
        }
        !repeats.is_empty()
    }
}

fn rehearsal(probe: &Probe) -> &dyn Rehearsal {
    probe
        .store
        .rehearsal()
        .unwrap_or_else(|| panic!("the store of {probe:?} has no `rehearsal`, which a World needs"))
}

impl fmt::Debug for World<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.services.iter().map(|(name, service)| (name, &service.probes))).finish()
    }
}
