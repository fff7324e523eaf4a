//! A broker with partitions and a group, the handlers, and the six guarantees as checks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::sleep;
use txoutbox_core::consumer::{Batch, Subscription};
use txoutbox_core::memory::MemoryReceived;
use txoutbox_core::{BoxError, Error, ErrorKind, Event, HandlerError, Result, Source, async_trait};

use super::database::Transaction;
use super::logs::Past;
use crate::ledger::Flaw;

pub(super) const PARTITIONS: usize = 3;
pub(super) const LARGEST_BATCH: usize = 8;

/// A fault in an adapter, which the checks must catch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Defect {
    IntakeAnswersBeforeItCommits,
    IntakesDoNotTakeTurns,
    IntakeUndercounts,
    InboxForgetsMarkers,
    InboxBlamesHandlersForOutages,
    StoreLosesDueRows,
    SourceFindsNoMessage,
    SourcePassesOverWhatWasDropped,
}

/// A message's number is its event id.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub key: Option<usize>,
    pub flaw: Flaw,
    pub stored: bool,
    pub effects: u32,
    pub discarded: bool,
    /// A log has dropped a copy of it.
    pub was_dropped: bool,
    /// That was before the consumer's database had it.
    pub may_be_lost: bool,
    /// Only a source of logs finds any so. An operator must discard it.
    pub is_unreadable: bool,
    pub failures: u32,
    pub rejections: u32,
}

impl Entry {
    /// Whether it must still take effect.
    pub(super) fn is_open(&self) -> bool {
        self.effects == 0 && !self.discarded && !self.may_be_lost
    }
}

#[derive(Default)]
pub(super) struct State {
    pub entries: Vec<Entry>,
    pub logs: [Vec<usize>; PARTITIONS],
    /// What has happened to each of them, where the consumer keeps the positions.
    pub pasts: [Past; PARTITIONS],
    pub committed: [usize; PARTITIONS],
    pub members: Vec<u64>,
    pub generation: usize,
    /// The chance, in percent, that a call goes wrong.
    pub fault_rate: u8,
    pub database_down: bool,
    pub broker_down: bool,
    pub service_down: bool,
    pub flaws_mended: bool,
    /// How many processes have ended or frozen.
    pub interruptions: usize,
    pub inserting: BTreeSet<String>,
    /// By event, the transaction that has its marker and when the server ends that.
    pub locks: BTreeMap<usize, (u64, tokio::time::Instant)>,
    /// The processes, and their calls that the database has begun.
    pub tasks: Vec<tokio::task::AbortHandle>,
    pub breaches: Vec<String>,
    pub seen: BTreeMap<&'static str, u64>,
}

impl State {
    pub(super) fn note(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }

    pub(super) fn fault(&mut self, what: &'static str) -> bool {
        let happens = fastrand::u8(..100) < self.fault_rate;
        if happens {
            self.note(what);
        }
        happens
    }

    pub(super) fn require(&mut self, holds: bool, guarantee: &str, number: usize) {
        if !holds {
            self.breaches.push(format!("{guarantee}: message {number}, {:?}", self.entries[number]));
        }
    }

    pub(super) fn event(&self, number: usize) -> Event {
        let event = Event::new(number.to_string(), ["a", "b"][number % 2]);
        match self.entries[number].key {
            Some(key) => event.with_key(key.to_string()),
            None => event,
        }
    }

    pub(super) fn take_effect(&mut self, number: usize) {
        let key = self.entries[number].key;
        let in_order = self.entries[..number]
            .iter()
            .all(|earlier| key.is_none() || earlier.key != key || !earlier.is_open());
        self.require(self.entries[number].effects == 0, "effect once", number);
        self.require(in_order, "key order", number);
        self.entries[number].effects += 1;
    }
}

pub(super) struct World {
    /// A restore replaces it.
    pub received: Mutex<MemoryReceived>,
    pub defect: Option<Defect>,
    pub max_attempts: Option<u32>,
    pub hard_bound: usize,
    pub state: Mutex<State>,
}

impl World {
    pub(super) fn received(&self) -> MemoryReceived {
        self.received.lock().unwrap().clone()
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

pub(super) fn number(event: &Event) -> usize {
    event.id().parse().unwrap()
}

pub(super) fn latency() -> Duration {
    Duration::from_millis(if fastrand::u8(..20) == 0 { fastrand::u64(..400) } else { fastrand::u64(1..20) })
}

pub(super) fn injected() -> Error {
    Error::new(ErrorKind::Unavailable, "injected")
}

/// One consumer process. While it is frozen, nothing that it does gets out, and no answer gets in.
#[derive(Clone)]
pub(super) struct Process {
    pub world: Arc<World>,
    pub id: u64,
    /// A channel would wake its waiters in an order that the seed does not decide.
    pub frozen: Arc<AtomicBool>,
    /// It has lost its database, and not its broker.
    pub is_cut_off: Arc<AtomicBool>,
}

impl Process {
    pub(super) async fn pause(&self, time: Duration) {
        sleep(time).await;
        while self.frozen.load(SeqCst) {
            sleep(Duration::from_millis(100)).await;
        }
    }

    pub(super) async fn handle(&self, transaction: &mut Transaction, event: Event) -> Result<(), BoxError> {
        self.pause(latency()).await;
        let number = number(&event);
        let flaw = Some(self.world.state())
            .filter(|state| !state.flaws_mended)
            .map_or(Flaw::None, |state| state.entries[number].flaw);
        if flaw == Flaw::Hangs {
            std::future::pending::<()>().await;
        }
        let mut state = self.world.state();
        if state.database_down {
            return Err(injected().into());
        } else if state.service_down {
            state.note("service unavailable");
            return Err(HandlerError::unavailable("injected").into());
        } else if flaw == Flaw::Rejected {
            state.entries[number].rejections += 1;
            return Err(HandlerError::rejected("injected").into());
        } else if flaw == Flaw::Fails || state.fault("handler failed") {
            state.entries[number].failures += 1;
            return Err("a failure".into());
        }
        transaction.effects.push(number);
        Ok(())
    }
}

/// As in Kafka, a member that has lost a partition reads on until it hears of that.
pub(super) struct Member {
    process: Process,
    generation: Option<usize>,
    positions: BTreeMap<usize, usize>,
    unacknowledged: Vec<usize>,
}

impl Member {
    pub(super) fn new(process: Process) -> Self {
        Self { process, generation: None, positions: BTreeMap::new(), unacknowledged: Vec::new() }
    }
}

#[async_trait]
impl Source for Member {
    async fn receive(&mut self, _: &Subscription) -> Result<Batch> {
        self.process.pause(5 * latency()).await;
        let mut state = self.process.world.state();
        let mut batch = Batch::new();
        if state.broker_down || state.fault("broker error") {
            self.generation = None;
            return Err(injected());
        } else if !state.members.contains(&self.process.id) && (self.generation.is_none() || fastrand::bool())
        {
            state.members.push(self.process.id);
            state.generation += 1;
        }
        if self.generation != Some(state.generation) {
            if self.generation.is_none() || fastrand::u8(..3) == 0 {
                let owner = |partition: usize| {
                    state.members.get((partition + state.generation) % state.members.len().max(1))
                };
                let own = (0..PARTITIONS).filter(|&partition| owner(partition) == Some(&self.process.id));
                self.positions = own.map(|partition| (partition, state.committed[partition])).collect();
                self.generation = Some(state.generation);
            } else {
                state.note("stale receiver");
            }
        }
        self.unacknowledged.clear();
        for (partition, position) in &mut self.positions {
            for &number in state.logs[*partition][*position..]
                .iter()
                .take(fastrand::usize(1..=LARGEST_BATCH / PARTITIONS + 1))
            {
                batch.push(&partition.to_string(), state.event(number));
                self.unacknowledged.push(number);
                *position += 1;
            }
        }
        Ok(batch)
    }

    async fn acknowledge(&mut self) -> Result<()> {
        self.process.pause(latency()).await;
        let mut state = self.process.world.state();
        for &number in &self.unacknowledged {
            let is_stored = state.entries[number].stored;
            state.require(is_stored, "stored before acknowledged", number);
        }
        if state.broker_down || state.fault("lost acknowledgement") {
            self.generation = None;
            return Err(injected());
        } else if self.generation == Some(state.generation) {
            self.positions.iter().for_each(|(&partition, &position)| state.committed[partition] = position);
        }
        Ok(())
    }

    async fn close(&mut self) {
        let mut state = self.process.world.state();
        state.members.retain(|&member| member != self.process.id);
        state.generation += 1;
        self.generation = None;
    }
}
