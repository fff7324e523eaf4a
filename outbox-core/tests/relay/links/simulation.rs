//! Relays and consumers at both ends of a broker that shuffles, repeats, filters and loses, on virtual time.
//!
//! `SIMULATION_SEEDS=100000` runs more seeds, and `SIMULATION_SEED=7` tells the story of one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use txoutbox_core::consumer::{OnGap, Received};
use txoutbox_core::memory::{MemoryInbox, MemoryStore, MemoryTransaction, Uncommitted};
use txoutbox_core::{Consumer, Event, HandlerError, Layered, Message, Relay};

use super::broker::{Reader, apply_layer};
use super::world::{Defect, Entry, Kind, Process, SECOND, Shape, State, TOPICS, UNREAD, World, id, number};

const SEEDS: u64 = 400;
const GRACE: Duration = Duration::from_secs(12);
/// An early event whose predecessors have come is let go within this.
const PROMPTLY: Duration = Duration::from_secs(4);

struct Simulation {
    world: Arc<World>,
    running: Vec<(Process, JoinHandle<()>)>,
    keys: usize,
    bound: u64,
    has_a_source_for_each_topic: bool,
    /// Whether the consumer's processes meet no fault, so that nothing excuses a wait.
    is_calm: bool,
    /// A transaction that later ones overtake.
    open: Option<(usize, Uncommitted)>,
}

impl Simulation {
    fn new(defect: Option<Defect>) -> Self {
        let shape =
            fastrand::choice([Shape::Logs, Shape::Logs, Shape::QueueForEachTopic, Shape::OneQueue]).unwrap();
        let world = World {
            outbox: MemoryStore::new(),
            inbox: MemoryInbox::new(),
            shape,
            on_gap: fastrand::choice([OnGap::Record, OnGap::Record, OnGap::Hold, OnGap::Ignore]).unwrap(),
            keeps_links: fastrand::bool(),
            defect,
            state: State::default().into(),
        };
        world.state().broker.first_copies = world.has(Defect::OnlyTheFirstCopyCounts).then(BTreeMap::new);
        Self {
            world: Arc::new(world),
            running: Vec::new(),
            keys: fastrand::choice([1, 3, 8]).unwrap(),
            bound: fastrand::choice([8, 1000, 1000]).unwrap(),
            has_a_source_for_each_topic: shape == Shape::QueueForEachTopic
                || shape == Shape::Logs && fastrand::bool(),
            is_calm: fastrand::bool(),
            open: None,
        }
    }

    fn start(&mut self, is_relay: bool) {
        let process = Process {
            world: Arc::clone(&self.world),
            is_relay,
            frozen: Arc::default(),
            is_dying: Arc::default(),
        };
        let task = match is_relay {
            true => tokio::spawn(relay(process.clone())),
            false => tokio::spawn(self.consumer(process.clone())),
        };
        self.running.push((process, task));
    }

    fn count(&self, is_relay: bool) -> usize {
        self.running.iter().filter(|(process, _)| process.is_relay == is_relay).count()
    }

    fn consumer(&self, process: Process) -> impl Future<Output = ()> + use<> {
        let world = Arc::clone(&self.world);
        let handler = async move |_: &mut MemoryTransaction<()>, event: Event| {
            if !event.id().starts_with("bridged") {
                let number = number(event.id());
                if world.state().entries[number].kind == Kind::DiscardedByTheConsumer {
                    return Err(HandlerError::rejected("injected"));
                }
                world.take_effect(number);
            }
            Ok(())
        };
        let mut consumer = Consumer::new(process.clone(), self.world.inbox.clone())
            .layer(async |event: Event| Ok(Some(event).filter(|event| event.event_type() != Some("Ignored"))))
            .on(handler)
            .on_gap(self.world.on_gap)
            .lease(2 * SECOND)
            .publish_timeout(SECOND)
            .poll_interval(SECOND / 2)
            .backoff(SECOND / 10, SECOND)
            .hard_backlog(self.bound);
        if self.world.shape != Shape::Logs {
            consumer = consumer.gap_grace(GRACE);
        }
        for topics in
            Vec::from_iter(0..UNREAD).chunks(if self.has_a_source_for_each_topic { 1 } else { UNREAD })
        {
            consumer = consumer.from(Reader::new(process.clone(), topics.to_vec()));
        }
        async { consumer.run_until(std::future::pending()).await.unwrap() }
    }

    fn begin(&self, key: usize, topic: usize, kind: Kind) -> (usize, Uncommitted) {
        let mut state = self.world.state();
        let number = state.entries.len();
        let begun = state.tick();
        state.entries.push(Entry {
            key,
            topic,
            kind,
            begun,
            committed: None,
            acknowledged: None,
            kept: None,
            last_sent: None,
            is_replayed: false,
            received: None,
            stored: None,
            is_applied: false,
        });
        let written_to = (topic + usize::from(kind == Kind::Moved)) % TOPICS.len();
        let message = Message::new(TOPICS[written_to], "").event_id(id(number)).key(key.to_string());
        let message = match kind {
            Kind::Delayed => message.deliver_after(SECOND),
            Kind::OrderedByAnotherKey => message.order_key(format!("of {number}")),
            Kind::Expired => message.expires_at(SystemTime::now() - SECOND),
            Kind::Forged => {
                message.header(Event::LINK_HEADER, format!("{} {topic} 2 2,never {topic} 1 1", id(number)))
            }
            Kind::Ignored => message.event_type("Ignored"),
            _ => message,
        };
        (number, self.world.outbox.begin([message]).unwrap())
    }

    fn commit(&self, (number, transaction): (usize, Uncommitted)) {
        transaction.commit().unwrap();
        let mut state = self.world.state();
        state.entries[number].committed = Some(state.tick());
    }

    fn begin_any(&self) -> (usize, Uncommitted) {
        use Kind::*;
        let odd = [
            Delayed,
            OrderedByAnotherKey,
            Expired,
            DiscardedByTheWriter,
            DroppedByALayer,
            Moved,
            TooLargeWithALink,
            Forged,
            Ignored,
            DiscardedByTheConsumer,
        ];
        let kind = odd.get(fastrand::usize(..60)).copied().unwrap_or(Plain);
        self.begin(fastrand::usize(..self.keys), fastrand::usize(..TOPICS.len()), kind)
    }

    fn crash(&mut self, at: usize) {
        let (process, task) = self.running.remove(at);
        task.abort();
        self.start(process.is_relay);
    }

    fn step(&mut self) {
        while let Some(at) = self.running.iter().position(|(process, _)| process.is_dying.load(SeqCst)) {
            self.crash(at);
        }
        let world = Arc::clone(&self.world);
        let may_fail = |at: &usize| self.running[*at].0.is_relay || !self.is_calm;
        let process = fastrand::choice(0..self.running.len()).filter(may_fail);
        let what = match (fastrand::u8(..100), process) {
            (0..45, _) => return (0..fastrand::u8(1..6)).for_each(|_| self.commit(self.begin_any())),
            (45..53, _) => match self.open.take() {
                Some(transaction) => (self.commit(transaction), "a late commit").1,
                None => return self.open = Some(self.begin_any()),
            },
            (53..61, _) if self.count(true) < 2 => return self.start(true),
            (61..67, _) if (1..3).contains(&self.count(false)) => return self.start(false),
            (67..72, Some(at)) => (self.crash(at), "a crash").1,
            (72..76, Some(at)) => (self.running[at].0.frozen.store(true, SeqCst), "a freeze").1,
            (76..84, Some(at)) => return self.running[at].0.frozen.store(false, SeqCst),
            (84..88, _) => {
                (world.state().broker.added_partitions[fastrand::usize(..UNREAD)] += 1, "a new partition").1
            }
            (88..92, _) => {
                let topic = fastrand::usize(..2 * UNREAD);
                world.state().broker.down = (topic < UNREAD).then_some(topic);
                "a topic was down"
            }
            (92..95, _) if world.on_gap != OnGap::Ignore => (self.replay_all_that_is_lost(), "a repair").1,
            _ => return self.discard_the_dead(),
        };
        world.state().note(what);
    }

    fn discard_the_dead(&self) {
        let kind_of = |event: &Event| self.world.state().entries[number(event.id())].kind;
        for event in
            self.world.outbox.dead().iter().filter(|event| kind_of(event) == Kind::DiscardedByTheWriter)
        {
            self.world.outbox.discard(event.id().parse().unwrap());
        }
        for event in self.world.received().dead() {
            let is_ours = !event.id().starts_with("bridged");
            let repair = if is_ours && kind_of(&event) == Kind::DiscardedByTheConsumer {
                txoutbox_core::memory::MemoryReceived::discard
            } else {
                txoutbox_core::memory::MemoryReceived::retry
            };
            repair(&self.world.received(), event.id());
        }
    }

    /// As `outbox reconcile --repair` does.
    fn replay_all_that_is_lost(&self) {
        let entries = self.world.state().entries.clone();
        let is_lost = |number: &usize| entries[*number].was_lost() && entries[*number].kept.is_none();
        (0..entries.len()).filter(is_lost).for_each(|number| self.replay(number));
    }

    fn replay(&self, number: usize) {
        if self.world.outbox.unsent().iter().all(|event| event.id() != id(number).to_string()) {
            self.world.state().entries[number].is_replayed = true;
            self.world.outbox.send_again(id(number));
        }
    }

    /// Lets time pass. Meanwhile no key may have an early event once the consumer has all that the broker had of it.
    async fn wait(&self, time: Duration) {
        let until = Instant::now() + time;
        while Instant::now() < until {
            sleep((until - Instant::now()).min(SECOND)).await;
            let received = self.world.received();
            for key in received.early().keys(None, usize::MAX).await.unwrap().iter().filter(|_| self.is_calm)
            {
                let key = key.parse().unwrap();
                let mut state = self.world.state();
                let is_excused = state.broker.has_more_of(key)
                    || state.entries.iter().any(|entry| entry.key == key && entry.was_lost())
                    || state.last_stored[&key].elapsed() < PROMPTLY;
                let last = state.entries.iter().rposition(|entry| entry.key == key).unwrap();
                state.require(is_excused, "no false wait", last);
            }
        }
    }

    /// Waits until no event is `overdue`.
    async fn settle(&self, promise: &str, overdue: impl Fn() -> Option<usize>) {
        let deadline = Instant::now() + 300 * SECOND;
        while let Some(number) = overdue() {
            if Instant::now() > deadline || !self.world.state().breaches.is_empty() {
                return self.world.state().require(false, promise, number);
            }
            self.discard_the_dead();
            for gap in self.world.received().gaps() {
                self.replay(super::world::number(&gap.event_id.unwrap()));
            }
            self.wait(SECOND).await;
        }
    }

    /// An event that is on its way, or that waits.
    fn undone(&self) -> Option<usize> {
        let is_undone = |entry: &Entry| {
            entry.has_an_effect()
                && !entry.is_applied
                && (entry.kept.is_some() || entry.acknowledged.is_none())
        };
        let rows = [self.world.outbox.unsent(), self.world.received().waiting()].concat();
        let row = rows.first().map(|event| number(event.id().trim_start_matches("bridged-")));
        row.or_else(|| self.world.state().entries.iter().position(is_undone))
    }

    async fn run(mut self) -> State {
        let world = Arc::clone(&self.world);
        if std::env::var_os("SIMULATION_SEED").is_some() {
            world.state().told_since = Some(Instant::now());
            println!("{:?}, {:?}, a bound of {}", world.shape, world.on_gap, self.bound);
        }
        let reads_history = world.shape == Shape::Logs && fastrand::u8(..3) == 0;
        self.start(true);
        if reads_history {
            (0..60).for_each(|_| self.commit(self.begin_any()));
            self.settle("history is written", || {
                world.outbox.unsent().first().map(|event| number(event.id()))
            })
            .await;
            world.state().note("a consumer read history");
        }
        // The consumer has begun on each topic before the broker loses anything.
        self.start(false);
        (0..UNREAD).for_each(|topic| self.commit(self.begin(self.keys + topic, topic, Kind::Plain)));
        self.settle("everything drains", || self.undone()).await;
        self.wait(3 * SECOND).await;
        {
            let mut state = world.state();
            state.relay_fault_rate = fastrand::choice([0, 3, 10]).unwrap();
            state.consumer_fault_rate = if self.is_calm { 0 } else { 3 };
            state.loss_rate = fastrand::choice([0, 0, 5, 30]).unwrap();
        }
        for _ in 0..50 {
            self.step();
            let is_long = fastrand::u8(..50) == 0;
            self.wait(if is_long { 2 * GRACE } else { Duration::from_millis(fastrand::u64(..400)) }).await;
        }

        self.open.take().into_iter().for_each(|transaction| self.commit(transaction));
        self.running.iter().for_each(|(process, _)| process.frozen.store(false, SeqCst));
        {
            let mut state = world.state();
            state.relay_fault_rate = 0;
            state.consumer_fault_rate = 0;
            state.loss_rate = 0;
            state.broker.down = None;
        }
        self.settle("everything drains", || self.undone()).await;
        if world.on_gap == OnGap::Ignore {
            assert_eq!(world.received().gaps(), [], "a filtered subscription has no gaps");
        } else {
            // Only the events that gaps name are replayed.
            self.settle("every loss is named", || self.undone().or_else(|| world.unnamed_loss())).await;
            let open_gap = || Some(number(world.received().gaps().first()?.event_id.as_ref()?));
            self.settle("a replay mends its gap", open_gap).await;
        }
        assert!(self.running.iter().all(|(_, task)| !task.is_finished()), "a process ended by itself");
        let mut state = world.state();
        let mut outcome = State::default();
        outcome.breaches = std::mem::take(&mut state.breaches);
        outcome.seen = std::mem::take(&mut state.seen);
        outcome
    }
}

async fn relay(process: Process) {
    let world = Arc::clone(&process.world);
    let layer = move |event: Event| {
        let is_late = world.has(Defect::LayersRunAfterLinks);
        std::future::ready(Ok(if is_late { Some(event) } else { apply_layer(&world.state(), event) }))
    };
    Relay::new(process.clone(), Layered::new(process).layer(layer))
        .lease(2 * SECOND)
        .publish_timeout(SECOND)
        .poll_interval(SECOND / 4)
        .backoff(SECOND / 10, SECOND)
        .run_until(std::future::pending())
        .await
        .unwrap();
}

fn simulate(seed: u64, defect: Option<Defect>) -> State {
    fastrand::seed(seed);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async { Simulation::new(defect).run().await })
}

#[test]
fn links_keep_order_and_name_losses_with_no_false_wait_or_gap() {
    let variable = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let seeds = variable("SIMULATION_SEED")
        .map_or(0..variable("SIMULATION_SEEDS").unwrap_or(SEEDS), |seed| seed..seed + 1);
    let mut seen = BTreeMap::<_, u64>::new();
    let mut failures = Vec::new();
    for seed in seeds.clone() {
        let state = simulate(seed, None);
        failures.extend(state.breaches.first().map(|breach| format!("SIMULATION_SEED={seed}: {breach}")));
        state.seen.into_iter().for_each(|(what, count)| *seen.entry(what).or_default() += count);
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(seeds.count() == 1 || seen.len() == 16, "some kind of fault or outcome never happened: {seen:?}");
}

#[test]
fn each_rule_is_missed_when_it_is_undone() {
    let mut missed = Vec::new();
    for (defect, promise) in [
        (Defect::LinksNameOnlyTheLatest, "key order"),
        (Defect::LinksLackWhatTheTailHasPassed, "key order"),
        (Defect::LinksLackWhatIsNotSettled, "key order"),
        (Defect::ReplaysHaveNoLink, "key order"),
        (Defect::EarlyEventsGoInOrderOfArrival, "key order"),
        (Defect::EventsWithNoLinkDoNotQueue, "key order"),
        (Defect::OnlyTheFirstCopyCounts, "no false wait"),
        (Defect::NobodySweeps, "everything drains"),
        (Defect::ABrokerThatIsDownSeemsEmpty, "no false gap"),
        (Defect::SkipsAreForgotten, "no false gap"),
        (Defect::LayersRunAfterLinks, "no false gap"),
        (Defect::ACopiedLinkCounts, "no false wait"),
        (Defect::EveryKeyedRowIsLinked, "no place in a chain"),
        (Defect::ALinkIsNeverLeftOut, "everything drains"),
        (Defect::EarlyEventsFillTheBound, "everything drains"),
    ] {
        let is_caught = |seed: &u64| {
            simulate(*seed, Some(defect)).breaches.iter().any(|breach| breach.starts_with(promise))
        };
        let seed = (0..5 * SEEDS).find(is_caught);
        println!("{defect:?} is caught by the seed {seed:?}");
        missed.extend(seed.is_none().then_some(defect));
    }
    assert_eq!(missed, [], "these were not caught");
}

#[test]
fn a_seed_always_gives_links_the_same_run() {
    for seed in 0..10 {
        assert_eq!(simulate(seed, None).seen, simulate(seed, None).seen);
    }
}
