//! Several relays, writers and an operator, under random faults. The system tests run it over SQL too.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use txoutbox_core::{Message, OnDead, Relay, RelayHandle, Uuid};

use super::faults::{Commit, Link, Table, World};
use super::ledger::{Entry, Flaw};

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

pub(crate) struct Simulation {
    world: Arc<World>,
    processes: Vec<Process>,
    open: Vec<(Commit, Vec<usize>)>,
    keys: usize,
    window: usize,
}

impl Simulation {
    pub(crate) fn new(table: impl Table + 'static) -> Self {
        let world = World {
            table: Box::new(table),
            max_attempts: fastrand::choice([None, Some(1), Some(3)]).unwrap(),
            max_in_flight: fastrand::choice([2, usize::MAX]).unwrap(),
            max_run: fastrand::choice([1, 1, 3, 100]).unwrap(),
            skips_dead: fastrand::u8(..4) == 0,
            ledger: Default::default(),
            weather: Default::default(),
        };
        world.weather().fault_rate = fastrand::choice([0, 3, 10]).unwrap();
        world.weather().split_brain = fastrand::u8(..3) == 0;
        let keys = fastrand::choice([1, 3, 12]).unwrap();
        let window = fastrand::choice([4, 16, 256]).unwrap();
        Self { world: Arc::new(world), processes: Vec::new(), open: Vec::new(), keys, window }
    }

    fn start_relay(&mut self) {
        let link =
            Link { world: Arc::clone(&self.world), store: self.world.table.store(), relay: Arc::default() };
        let relay = Relay::new(link.clone(), link)
            .lease(2 * SECOND)
            .publish_timeout(2 * SECOND)
            .poll_interval(SECOND / 4)
            .backoff(SECOND / 10, SECOND)
            .window(self.window)
            .on_dead(if self.world.skips_dead { OnDead::Skip } else { OnDead::Hold });
        let relay = self.world.max_attempts.into_iter().fold(relay, Relay::max_attempts);
        let handle = relay.handle();
        let (orders, mut told) = watch::channel(Order::Run);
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

    /// The messages of a new transaction, and their numbers.
    fn invent(&self) -> (Vec<Message>, Vec<usize>) {
        let mut ledger = self.world.ledger();
        let mut messages = Vec::new();
        let mut numbers = Vec::new();
        let rounding = if self.world.table.is_instant() { Duration::ZERO } else { SECOND / 100 };
        for _ in 0..fastrand::usize(1..6) {
            let number = ledger.entries.len();
            let topic = fastrand::choice(TOPICS).unwrap();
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
                not_before: Instant::now() + delay.unwrap_or_default() - rounding,
                committed: false,
                accepted: false,
                excused: false,
                rejections: 0,
                failures: 0,
            };
            ledger.entries.push(entry);
            numbers.push(number);
        }
        (messages, numbers)
    }

    async fn begin_transaction(&mut self) {
        let (messages, numbers) = self.invent();
        self.open.push((self.world.table.begin(messages).await, numbers));
    }

    async fn commit(&mut self, position: usize) {
        let (commit, numbers) = self.open.remove(position);
        numbers.into_iter().for_each(|number| self.world.ledger().entries[number].committed = true);
        commit.await;
    }

    /// It is excused first, because its follower may be sent before the answer comes.
    async fn discard(&self, number: usize) -> bool {
        let was_excused = std::mem::replace(&mut self.world.ledger().entries[number].excused, true);
        let is_gone = self.world.table.discard(Uuid::from_u128(number as u128)).await;
        self.world.ledger().entries[number].excused = was_excused || is_gone;
        is_gone
    }

    async fn step(&mut self) {
        let world = Arc::clone(&self.world);
        let process = fastrand::choice(0..self.processes.len());
        let transaction = fastrand::choice(0..self.open.len());
        let message = fastrand::choice(0..world.ledger().entries.len());
        let id = |number: usize| Uuid::from_u128(number as u128);
        let what = match (fastrand::u8(..100), process, transaction, message) {
            (0..25, ..) => {
                self.begin_transaction().await;
                return self.commit(self.open.len() - 1).await;
            }
            (25..33, ..) => return self.begin_transaction().await,
            (33..41, _, Some(position), _) => (self.commit(position).await, "late commit").1,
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
            (73..80, .., Some(number)) if world.table.send_again(id(number)).await => "retry or replay",
            (80..83, .., Some(number)) if self.discard(number).await => "discard",
            (83..88, .., Some(number)) => return world.weather().locked.push(number),
            (88..90, ..) => return world.weather().locked.clear(),
            _ => return,
        };
        world.ledger().note(what);
    }

    /// Waits for a condition, which gives what it is still waiting for.
    async fn within(&self, seconds: u32, guarantee: &str, waiting_for: impl AsyncFn() -> Option<String>) {
        let deadline = Instant::now() + SECOND * seconds;
        while let Some(what) = waiting_for().await {
            if Instant::now() > deadline {
                return self.world.ledger().breaches.push(format!("{guarantee}: {what}"));
            }
            sleep(SECOND / 2).await;
        }
    }

    pub(crate) async fn run(mut self) -> Arc<World> {
        self.start_relay();
        for _ in 0..60 {
            self.step().await;
            sleep(Duration::from_millis(fastrand::u64(..250))).await;
        }

        // The machines recover, while bad messages and down topics stay as they are.
        let world = Arc::clone(&self.world);
        {
            let mut weather = world.weather();
            weather.fault_rate = 0;
            weather.database_down = false;
            weather.split_brain = false;
            weather.locked.clear();
        }
        for process in &self.processes {
            process.orders.send_replace(Order::Run);
        }
        if self.processes.is_empty() {
            self.start_relay();
        }
        while !self.open.is_empty() {
            self.commit(0).await;
        }
        let overdue = async || {
            let dead = world.table.dead().await;
            let ledger = world.ledger();
            let weather = world.weather();
            let stuck = |number, entry: &Entry| {
                dead.contains(&number)
                    || entry.flaw != Flaw::None
                    || weather.down_topics.contains(&entry.topic)
            };
            ledger.overdue(stuck).map(|number| format!("message {number}, {:?}", ledger.entries[number]))
        };
        self.within(120, "isolation", overdue).await;

        world.weather().flaws_mended = true;
        world.weather().down_topics = Vec::new();
        let unsent = async || {
            for number in world.table.dead().await {
                assert!(world.table.send_again(Uuid::from_u128(number as u128)).await);
            }
            let unsent = world.table.first_unsent().await;
            unsent.or(world.ledger().overdue(|_, _| false)).map(|number| format!("message {number}"))
        };
        self.within(120, "everything drains", unsent).await;

        let all = usize::from(world.table.store().shard_count());
        let uneven = async || {
            let shards: Vec<_> =
                self.processes.iter().map(|process| process.handle.health().shards).collect();
            let even = shards.iter().sum::<usize>() == all
                && shards.iter().all(|&count| count >= all / shards.len());
            (!even).then(|| format!("{shards:?}"))
        };
        self.within(60, "shards spread evenly", uneven).await;
        assert!(self.processes.iter().all(|process| !process.task.is_finished()), "a relay ended by itself");
        world
    }
}
