//! Several relays, writers and an operator, under random faults. A seed decides everything.
//!
//! `SIMULATION_SEEDS=100000` runs more seeds, and `SIMULATION_SEED=7` runs one.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use txoutbox_core::memory::Uncommitted;
use txoutbox_core::{Message, OnDead, Relay, RelayHandle, Uuid};

use crate::faults::{Link, World, number};
use crate::ledger::{Entry, Flaw};

const SECOND: Duration = Duration::from_secs(1);
const TOPICS: [&str; 3] = ["a", "b", "c"];

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Run,
    Freeze,
    Stop,
}

struct Process {
    orders: watch::Sender<Order>,
    handle: RelayHandle,
    task: JoinHandle<()>,
}

struct Simulation {
    world: Arc<World>,
    processes: Vec<Process>,
    open: Vec<(Uncommitted, Vec<usize>)>,
    keys: usize,
    window: usize,
}

impl Simulation {
    fn new() -> Self {
        let world = World {
            max_attempts: fastrand::choice([None, Some(1), Some(3)]).unwrap(),
            max_in_flight: fastrand::choice([2, usize::MAX]).unwrap(),
            max_run: fastrand::choice([1, 1, 3, 100]).unwrap(),
            skips_dead: fastrand::u8(..4) == 0,
            ..World::default()
        };
        world.weather().fault_rate = fastrand::choice([0, 3, 10]).unwrap();
        world.weather().split_brain = fastrand::u8(..3) == 0;
        let (keys, window) = (fastrand::choice([1, 3, 12]).unwrap(), fastrand::choice([4, 16, 256]).unwrap());
        Self { world: Arc::new(world), processes: Vec::new(), open: Vec::new(), keys, window }
    }

    fn start_relay(&mut self) {
        let link = Link { world: Arc::clone(&self.world), relay: Arc::default() };
        let relay = Relay::new(link.clone(), link)
            .lease(2 * SECOND)
            .publish_timeout(2 * SECOND)
            .poll_interval(SECOND / 4)
            .backoff(SECOND / 10, SECOND)
            .window(self.window)
            .on_dead(if self.world.skips_dead { OnDead::Skip } else { OnDead::Hold });
        let relay = self.world.max_attempts.into_iter().fold(relay, Relay::max_attempts);
        let (handle, (orders, mut told)) = (relay.handle(), watch::channel(Order::Run));
        let task = tokio::spawn(async move {
            let mut stop = told.clone();
            let mut running = pin!(
                relay.run_until(async move { drop(stop.wait_for(|order| *order == Order::Stop).await) })
            );
            loop {
                let frozen = *told.borrow_and_update() == Order::Freeze;
                tokio::select! {
                    biased;
                    Ok(()) = told.changed() => {}
                    result = &mut running, if !frozen => return result.unwrap(),
                }
            }
        });
        self.processes.push(Process { orders, handle, task });
    }

    fn begin_transaction(&mut self) {
        let (mut ledger, mut messages, mut numbers) = (self.world.ledger(), Vec::new(), Vec::new());
        for _ in 0..fastrand::usize(1..6) {
            let (number, topic) = (ledger.entries.len(), fastrand::choice(TOPICS).unwrap());
            let key = (fastrand::u8(..10) > 0).then(|| format!("k{}", fastrand::usize(..self.keys)));
            let delay = (fastrand::u8(..15) == 0).then(|| SECOND * fastrand::u32(..5));
            let message = Message::new(topic, "payload").event_id(Uuid::from_u128(number as u128));
            messages
                .push(delay.into_iter().fold(key.iter().fold(message, Message::key), Message::deliver_after));
            let key = key.filter(|_| delay.is_none());
            let follows = (0..number).filter(|earlier| {
                let entry = &ledger.entries[*earlier];
                key.is_some() && entry.key == key && (entry.committed || numbers.contains(earlier))
            });
            let entry = Entry {
                topic: topic.to_owned(),
                follows: follows.collect(),
                key,
                flaw: [Flaw::Rejected, Flaw::Fails, Flaw::Hangs]
                    .get(fastrand::usize(..80))
                    .copied()
                    .unwrap_or(Flaw::None),
                not_before: Instant::now() + delay.unwrap_or_default(),
                committed: false,
                accepted: false,
                excused: false,
                rejections: 0,
                failures: 0,
            };
            ledger.entries.push(entry);
            numbers.push(number);
        }
        self.open.push((self.world.store.begin(messages).unwrap(), numbers));
    }

    fn commit(&mut self, position: usize) {
        let (transaction, numbers) = self.open.remove(position);
        transaction.commit().unwrap();
        numbers.into_iter().for_each(|number| self.world.ledger().entries[number].committed = true);
    }

    fn step(&mut self) {
        let world = Arc::clone(&self.world);
        let process = fastrand::choice(0..self.processes.len());
        let transaction = fastrand::choice(0..self.open.len());
        let message = fastrand::choice(0..world.ledger().entries.len());
        let id = |number: usize| Uuid::from_u128(number as u128);
        let what = match (fastrand::u8(..100), process, transaction, message) {
            (0..25, ..) => {
                self.begin_transaction();
                return self.commit(self.open.len() - 1);
            }
            (25..33, ..) => return self.begin_transaction(),
            (33..41, _, Some(position), _) => (self.commit(position), "late commit").1,
            (41..43, _, Some(position), _) => (drop(self.open.remove(position)), "rollback").1,
            (43..50, ..) if self.processes.len() < 3 => return self.start_relay(),
            (50..53, Some(position), ..) => (self.processes.remove(position).task.abort(), "crash").1,
            (53..55, Some(position), ..) => {
                (self.processes.remove(position).orders.send_replace(Order::Stop), "stop").1
            }
            (55..58, Some(position), ..) => {
                (self.processes[position].orders.send_replace(Order::Freeze), "freeze").1
            }
            (58..62, Some(position), ..) => {
                (self.processes[position].orders.send_replace(Order::Run), "thaw").1
            }
            (62..68, ..) => return world.weather().database_down = fastrand::u8(..4) == 0,
            (68..73, ..) => {
                let down = TOPICS.into_iter().filter(|_| fastrand::u8(..4) == 0);
                return world.weather().down_topics = down.map(str::to_owned).collect();
            }
            (73..80, .., Some(number)) if world.store.send_again(id(number)) => "retry or replay",
            (80..83, .., Some(number)) if world.store.discard(id(number)) => {
                world.ledger().entries[number].excused = true;
                "discard"
            }
            (83..88, .., Some(number)) => return world.weather().locked.push(number),
            (88..90, ..) => return world.weather().locked.clear(),
            _ => return,
        };
        world.ledger().note(what);
    }

    /// Waits for a condition, which gives what it is still waiting for.
    async fn within(&self, seconds: u32, guarantee: &str, waiting_for: impl Fn() -> Option<String>) {
        let deadline = Instant::now() + SECOND * seconds;
        while let Some(what) = waiting_for() {
            if Instant::now() > deadline {
                return self.world.ledger().breaches.push(format!("{guarantee}: {what}"));
            }
            sleep(SECOND / 2).await;
        }
    }

    async fn run(mut self) -> Arc<World> {
        self.start_relay();
        for _ in 0..60 {
            self.step();
            sleep(Duration::from_millis(fastrand::u64(..250))).await;
        }

        // The machines recover, while bad messages and down topics stay as they are.
        let world = Arc::clone(&self.world);
        {
            let mut weather = world.weather();
            (weather.fault_rate, weather.database_down, weather.split_brain) = (0, false, false);
            weather.locked.clear();
        }
        for process in &self.processes {
            process.orders.send_replace(Order::Run);
        }
        if self.processes.is_empty() {
            self.start_relay();
        }
        while !self.open.is_empty() {
            self.commit(0);
        }
        let overdue = || {
            let dead: Vec<_> = world.store.dead().iter().map(number).collect();
            let (ledger, weather) = (world.ledger(), world.weather());
            let stuck = |number, entry: &Entry| {
                dead.contains(&number)
                    || entry.flaw != Flaw::None
                    || weather.down_topics.contains(&entry.topic)
            };
            ledger.overdue(stuck).map(|number| format!("message {number}, {:?}", ledger.entries[number]))
        };
        self.within(120, "isolation", overdue).await;

        (world.weather().flaws_mended, world.weather().down_topics) = (true, Vec::new());
        let unsent = || {
            let dead = world.store.dead();
            dead.iter().for_each(|event| assert!(world.store.send_again(event.id().parse().unwrap())));
            let unsent = world.store.unsent().first().map(number);
            unsent.or(world.ledger().overdue(|_, _| false)).map(|number| format!("message {number}"))
        };
        self.within(120, "everything drains", unsent).await;

        let uneven = || {
            let shards: Vec<_> =
                self.processes.iter().map(|process| process.handle.health().shards).collect();
            let even =
                shards.iter().sum::<usize>() == 64 && shards.iter().all(|&count| count >= 64 / shards.len());
            (!even).then(|| format!("{shards:?}"))
        };
        self.within(60, "shards spread evenly", uneven).await;
        assert!(self.processes.iter().all(|process| !process.task.is_finished()), "a relay ended by itself");
        world
    }
}

fn simulate(seed: u64) -> BTreeMap<&'static str, u64> {
    let run = std::panic::catch_unwind(|| {
        fastrand::seed(seed);
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let world = runtime.block_on(async { Simulation::new().run().await });
        let mut ledger = world.ledger();
        assert!(ledger.breaches.is_empty(), "{}", ledger.breaches[0]);
        std::mem::take(&mut ledger.seen)
    });
    run.unwrap_or_else(|_| panic!("run it again with SIMULATION_SEED={seed}"))
}

#[test]
fn every_guarantee_holds_under_random_faults() {
    let variable = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    if let Some(seed) = variable("SIMULATION_SEED") {
        return println!("{:#?}", simulate(seed));
    }
    let seeds = variable("SIMULATION_SEEDS").unwrap_or(2000);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let mut seen = BTreeMap::<_, u64>::new();
    std::thread::scope(|scope| {
        let share =
            move |first| (first as u64..seeds).step_by(threads).flat_map(simulate).collect::<Vec<_>>();
        for worker in (0..threads).map(|first| scope.spawn(move || share(first))).collect::<Vec<_>>() {
            worker
                .join()
                .unwrap()
                .into_iter()
                .for_each(|(what, count)| *seen.entry(what).or_default() += count);
        }
    });
    println!("{seeds} seeds: {seen:?}");
    assert_eq!(seen.len(), 25, "some kind of fault or outcome never happened");
}

#[test]
fn a_seed_always_gives_the_same_run() {
    for seed in 0..20 {
        assert_eq!(simulate(seed), simulate(seed));
    }
}
