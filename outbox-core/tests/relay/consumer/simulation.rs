//! Up to three consumer processes under random faults, on virtual time.
//!
//! `SIMULATION_SEEDS=100000` runs more seeds, and `SIMULATION_SEED=7` runs one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use txoutbox_core::consumer::Received;
use txoutbox_core::memory::{MemoryInbox, MemoryReceived};
use txoutbox_core::{Consumer, Event, Source};

use super::database::Transaction;
use super::logs::{Backup, LogReader};
use super::world::{Defect, Entry, Member, PARTITIONS, Process, State, World, number};
use crate::ledger::Flaw;

const SECOND: Duration = Duration::from_secs(1);

struct Simulation {
    world: Arc<World>,
    running: Vec<(Process, oneshot::Sender<()>, JoinHandle<()>)>,
    keys: usize,
    window: usize,
    batch: usize,
    /// Whether the consumer keeps the positions, and not the broker.
    reads_logs: bool,
    backup: Option<Backup>,
}

impl Simulation {
    fn new(defect: Option<Defect>) -> Self {
        let world = World {
            received: MemoryInbox::<()>::new().received("c").into(),
            defect,
            max_attempts: fastrand::choice([None, Some(1), Some(3)]).unwrap(),
            hard_bound: fastrand::choice([8, 1000, 1000]).unwrap(),
            state: State { fault_rate: fastrand::choice([0, 3, 10]).unwrap(), ..State::default() }.into(),
        };
        let [keys, window, batch] =
            [[1, 3, 12], [4, 16, 256], [1, 3, 100]].map(|sizes| fastrand::choice(sizes).unwrap());
        Self {
            world: Arc::new(world),
            running: Vec::new(),
            keys,
            window,
            batch,
            reads_logs: fastrand::bool(),
            backup: None,
        }
    }

    fn start(&mut self) {
        let process = Process {
            world: Arc::clone(&self.world),
            id: fastrand::u64(..),
            frozen: Arc::default(),
            is_cut_off: Arc::default(),
        };
        let handler = process.clone();
        let (stop, stopped) = oneshot::channel();
        let source: Box<dyn Source> = match self.reads_logs {
            true => Box::new(LogReader::new(process.clone())),
            false => Box::new(Member::new(process.clone())),
        };
        let consumer = Consumer::new(process.clone(), process.clone())
            .from(source)
            .on(async move |transaction: &mut Transaction, event: Event| {
                handler.handle(transaction, event).await
            })
            .lease(2 * SECOND)
            .publish_timeout(2 * SECOND)
            .poll_interval(SECOND / 4)
            .backoff(SECOND / 10, SECOND)
            .window(self.window)
            .batch(self.batch)
            .concurrency(4)
            .backlog(40)
            .hard_backlog(self.world.hard_bound as u64)
            .hard_backlog_bytes(1 << 20);
        let consumer = self.world.max_attempts.into_iter().fold(consumer, Consumer::max_attempts);
        let task = tokio::spawn(async { consumer.run_until(async { drop(stopped.await) }).await.unwrap() });
        self.world.state().tasks.push(task.abort_handle());
        self.running.push((process, stop, task));
    }

    /// Some are copies of earlier messages, as a relay sends after a crash.
    fn produce(&self) {
        let mut state = self.world.state();
        for _ in 0..fastrand::usize(1..10) {
            let copy = fastrand::choice(0..state.entries.len()).filter(|_| fastrand::u8(..8) == 0);
            let number = copy.unwrap_or(state.entries.len());
            if copy.is_none() {
                let key = (fastrand::u8(..10) > 0).then(|| fastrand::usize(..self.keys));
                let flaw = [Flaw::Rejected, Flaw::Fails, Flaw::Hangs]
                    .get(fastrand::usize(..100))
                    .copied()
                    .unwrap_or(Flaw::None);
                state.entries.push(Entry {
                    key,
                    flaw,
                    stored: false,
                    effects: 0,
                    discarded: false,
                    was_dropped: false,
                    may_be_lost: false,
                    is_unreadable: self.reads_logs && fastrand::u8(..200) == 0,
                    failures: 0,
                    rejections: 0,
                });
            }
            let partition = state.entries[number].key.unwrap_or(number) % PARTITIONS;
            state.logs[partition].push(number);
        }
    }

    fn step(&mut self) {
        let world = Arc::clone(&self.world);
        let rarely = fastrand::u8(..4) == 0;
        let process = fastrand::choice(0..self.running.len());
        let dead = fastrand::choice(world.received().dead());
        let what = match (fastrand::u8(..100), process, dead) {
            (0..40, ..) => return self.produce(),
            (40..50, ..) if self.running.len() < 3 => return self.start(),
            (50..53, Some(at), _) => (self.running.remove(at).2.abort(), "crash").1,
            (53..55, Some(at), _) => (self.running.remove(at).0.frozen.store(false, SeqCst), "stop").1,
            (55..58, Some(at), _) => (self.running[at].0.frozen.store(true, SeqCst), "freeze").1,
            (58..62, Some(at), _) => (self.running[at].0.frozen.store(false, SeqCst), "thaw").1,
            (62..64, Some(at), _) => (self.running[at].0.is_cut_off.fetch_not(SeqCst), "cut off").1,
            (62..67, ..) => return world.state().database_down = rarely,
            (67..71, ..) => return world.state().broker_down = rarely,
            (71..75, ..) => return world.state().service_down = rarely,
            (75..85, ..) | (95.., ..) if self.reads_logs => self.disturb_the_logs(),
            (75..85, ..) => (self.rebalance(), "rebalance").1,
            (85..90, _, Some(event)) if world.received().retry(event.id()) => "retry",
            (90..95, _, Some(event)) if world.received().discard(event.id()) => {
                (world.state().entries[number(&event)].discarded = true, "discard").1
            }
            _ => return,
        };
        let mut state = world.state();
        state.interruptions +=
            usize::from(matches!(what, "crash" | "stop" | "freeze" | "cut off" | "database restored"));
        state.note(what);
    }

    fn disturb_the_logs(&mut self) -> &'static str {
        let partition = fastrand::usize(..PARTITIONS);
        match (fastrand::u8(..12), &self.backup) {
            (0..3, _) => {
                self.world.trim(partition);
                "trimmed"
            }
            (3..5, _) => {
                self.world.restore_log(partition);
                "log restored"
            }
            (5..7, _) => {
                self.world.rewind();
                "rewound"
            }
            (7..9, _) => {
                self.world.state().pasts[partition].is_unreadable ^= true;
                "a log unreadable"
            }
            (9, Some(backup)) => {
                self.running.clear();
                self.world.restore_database(backup);
                "database restored"
            }
            _ => {
                self.backup = Some(self.world.back_up());
                "backed up"
            }
        }
    }

    /// The group drops the members that have died or frozen.
    fn rebalance(&self) {
        let mut state = self.world.state();
        state.members.retain(|&id| {
            self.running.iter().any(|(process, ..)| process.id == id && !process.frozen.load(SeqCst))
        });
        state.generation += 1;
    }

    /// Waits until no message is `overdue`.
    async fn settle(&self, guarantee: &str, overdue: impl AsyncFn() -> Option<usize>) {
        let deadline = Instant::now() + 300 * SECOND;
        while let Some(number) = overdue().await {
            if Instant::now() > deadline {
                return self.world.state().require(false, guarantee, number);
            }
            sleep(SECOND / 2).await;
        }
    }

    async fn run(mut self) -> State {
        self.start();
        for _ in 0..60 {
            self.step();
            sleep(Duration::from_millis(fastrand::u64(..250))).await;
        }

        // The machines recover, while bad messages stay as they are.
        let world = Arc::clone(&self.world);
        {
            let mut state = world.state();
            state.fault_rate = 0;
            state.database_down = false;
            state.broker_down = false;
            state.service_down = false;
            state.pasts.iter_mut().for_each(|past| past.is_unreadable = false);
        }
        self.running.iter().for_each(|(process, ..)| process.frozen.store(false, SeqCst));
        // A process that has lost its database stays so, and must keep nothing from the others.
        if self.running.iter().all(|(process, ..)| process.is_cut_off.load(SeqCst)) {
            self.start();
        }
        self.rebalance();
        let is_open = Entry::is_open;
        self.settle("isolation", async || {
            let is_full = world.received().load().await.unwrap().rows as usize >= world.hard_bound;
            let dead = Vec::from_iter(world.received().dead().iter().map(number));
            let state = world.state();
            let mut held = Vec::new();
            state.entries.iter().enumerate().position(|(number, entry)| {
                let is_stuck = dead.contains(&number)
                    || entry.flaw != Flaw::None && entry.effects == 0 && !entry.discarded;
                held.extend(entry.key.filter(|_| is_stuck));
                is_open(entry)
                    && !is_stuck
                    && (entry.stored || !is_full)
                    && entry.key.is_none_or(|key| !held.contains(&key))
            })
        })
        .await;

        world.state().flaws_mended = true;
        self.settle("everything drains", async || {
            for event in world.received().dead() {
                let entry = &mut world.state().entries[number(&event)];
                entry.discarded |= entry.is_unreadable;
                let repair =
                    if entry.is_unreadable { MemoryReceived::discard } else { MemoryReceived::retry };
                assert!(repair(&world.received(), event.id()));
            }
            world.state().entries.iter().position(is_open).or(world.received().waiting().first().map(number))
        })
        .await;
        self.settle("every loss is a gap", async || world.unowned_loss()).await;
        world.check_the_gaps_are_true();
        assert!(self.running.iter().all(|(.., task)| !task.is_finished()), "a consumer ended by itself");
        let mut state = world.state();
        State {
            breaches: std::mem::take(&mut state.breaches),
            seen: std::mem::take(&mut state.seen),
            ..State::default()
        }
    }
}

fn simulate(seed: u64, defect: Option<Defect>) -> State {
    fastrand::seed(seed);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async { Simulation::new(defect).run().await })
}

#[test]
fn each_of_the_consumers_guarantees_holds_under_random_faults() {
    let variable = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let seeds = variable("SIMULATION_SEED")
        .map_or(0..variable("SIMULATION_SEEDS").unwrap_or(500), |seed| seed..seed + 1);
    let mut seen = BTreeMap::<_, u64>::new();
    for seed in seeds.clone() {
        let state = simulate(seed, None);
        assert!(state.breaches.is_empty(), "{}; run it again with SIMULATION_SEED={seed}", state.breaches[0]);
        state.seen.into_iter().for_each(|(what, count)| *seen.entry(what).or_default() += count);
    }
    assert!(seeds.count() == 1 || seen.len() == 33, "some kind of fault or outcome never happened: {seen:?}");
}

#[test]
fn a_defect_in_an_adapter_breaks_its_guarantee() {
    for (defect, guarantee) in [
        (Defect::IntakeAnswersBeforeItCommits, "stored before acknowledged"),
        (Defect::InboxForgetsMarkers, "effect once"),
        (Defect::IntakesDoNotTakeTurns, "key order"),
        (Defect::StoreLosesDueRows, "isolation"),
        (Defect::InboxBlamesHandlersForOutages, "outages are free"),
        (Defect::IntakeUndercounts, "bounded"),
        (Defect::SourceFindsNoMessage, "key order"),
        (Defect::SourcePassesOverWhatWasDropped, "every loss is a gap"),
    ] {
        let is_caught =
            |seed| simulate(seed, Some(defect)).breaches.iter().any(|breach| breach.starts_with(guarantee));
        assert!((0..2000).any(is_caught), "{defect:?} was not caught");
    }
}

#[test]
fn a_seed_always_gives_the_consumer_the_same_run() {
    for seed in 0..10 {
        assert_eq!(simulate(seed, None).seen, simulate(seed, None).seen);
    }
}
