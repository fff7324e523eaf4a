//! A broker that shuffles, repeats and loses, as logs or as queues.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};
use txoutbox_core::consumer::{Arrival, Batch, Lookup, Offset, Stream, Streams, Subscription};
use txoutbox_core::publisher::Limits;
use txoutbox_core::{Event, PublishError, Publisher, Result, Source, async_trait};

use super::world::{Defect, Kind, Process, SECOND, Shape, State, TOPICS, UNREAD, World, injected, number};

const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(2);

/// A message, as it is on the wire.
#[derive(Clone)]
struct Copy {
    topic: usize,
    key: usize,
    headers: Vec<(String, String)>,
    /// Whether a consumer has acknowledged it.
    is_taken: bool,
    /// A queue gives it out from this time.
    visible_at: Instant,
}

impl Copy {
    fn event(&self) -> Event {
        let event = Event::from_wire(TOPICS[self.topic], self.headers.clone(), None).unwrap();
        event.with_key(self.key.to_string())
    }
}

#[derive(Default)]
pub(super) struct Broker {
    copies: Vec<Copy>,
    /// For each topic and partition, its copies.
    logs: BTreeMap<(usize, usize), Vec<usize>>,
    pub added_partitions: [usize; TOPICS.len()],
    /// The topic that consumers cannot read.
    pub down: Option<usize>,
    /// With a defect, the first copy of each event that was given out, which stands for all.
    pub first_copies: Option<BTreeMap<String, Event>>,
}

impl Broker {
    fn keep(&mut self, copy: Copy) {
        let partition = copy.key % (self.added_partitions[copy.topic] + 1);
        self.logs.entry((copy.topic, partition)).or_default().push(self.copies.len());
        self.copies.push(copy);
    }

    fn give_out(&mut self, copy: usize) -> Event {
        let event = self.copies[copy].event();
        match &mut self.first_copies {
            Some(first_copies) => first_copies.entry(event.id().to_owned()).or_insert(event).clone(),
            None => event,
        }
    }

    pub(super) fn has_more_of(&self, key: usize) -> bool {
        self.copies.iter().any(|copy| copy.key == key && copy.topic != UNREAD && !copy.is_taken)
    }
}

/// What the relay's layer does with an event.
pub(super) fn apply_layer(state: &State, event: Event) -> Option<Event> {
    let entry = &state.entries[number(event.id())];
    match entry.kind {
        Kind::DroppedByALayer => None,
        _ => Some(event.with_topic(TOPICS[entry.topic])),
    }
}

impl World {
    fn accept(&self, event: &Event) -> Result<(), PublishError> {
        let mut state = self.state();
        let number = number(event.id());
        let entry = state.entries[number].clone();
        match entry.kind {
            Kind::DiscardedByTheWriter => return Err(PublishError::rejected("injected")),
            Kind::TooLargeWithALink if event.link().is_some() && self.has(Defect::ALinkIsNeverLeftOut) => {
                return Err(PublishError::rejected("injected"));
            }
            Kind::TooLargeWithALink if event.link().is_some() => {
                return Err(PublishError::too_large("injected"));
            }
            // Only a defect lets it get here.
            Kind::DroppedByALayer => return Ok(()),
            _ => {}
        }
        let has_a_link = event.wire_headers().any(|(name, _)| name == Event::LINK_HEADER);
        state.require(entry.is_chained() || !has_a_link, "no place in a chain", number);

        let now = Some(state.tick());
        let loss_rate = state.loss_rate;
        let is_lost = entry.acknowledged.is_none() && state.happens(loss_rate, "an event was lost");
        state.tell(format_args!("sent {number}, key {}, {:?}: {:?}", entry.key, entry.kind, event.link()));
        state.entries[number].acknowledged = entry.acknowledged.or(now);
        state.entries[number].last_sent = now;
        if is_lost {
            return Ok(());
        }
        state.entries[number].kept = entry.kept.or(now);
        let headers = event.wire_headers().map(|(name, value)| match name {
            Event::LINK_HEADER => (name.to_owned(), self.weaken(&state, value)),
            _ => (name.to_owned(), value.to_owned()),
        });
        let headers = headers.collect();
        let longest_delay = if state.happens(10, "a queue hid an event for long") { 9000 } else { 1500 };
        let visible_at = Instant::now() + Duration::from_millis(fastrand::u64(..longest_delay));
        let copy = Copy { topic: entry.topic, key: entry.key, headers, is_taken: false, visible_at };
        if state.happens(5, "the broker repeated an event") {
            state.broker.keep(copy.clone());
        }
        if entry.topic == UNREAD && state.happens(30, "a bridge copied the headers") {
            state.broker.keep(self.bridged(copy.clone()));
        }
        state.broker.keep(copy);
        Ok(())
    }

    /// Another producer's message, on a topic that the consumer reads, with the headers of ours.
    fn bridged(&self, mut copy: Copy) -> Copy {
        for (name, value) in &mut copy.headers {
            if name == Event::ID_HEADER || name == Event::LINK_HEADER && self.has(Defect::ACopiedLinkCounts) {
                value.insert_str(0, "bridged-");
            }
        }
        Copy { topic: 0, ..copy }
    }

    /// The link that a relay with the defect would have made.
    fn weaken(&self, state: &State, link: &str) -> String {
        let number_of = |entry: &str| number(entry.split(' ').next().unwrap());
        let own = number_of(link);
        let is_kept = |&(place, entry): &(usize, &str)| match self.defect {
            _ if place == 0 => true,
            Some(Defect::LinksNameOnlyTheLatest) => place == 1,
            Some(Defect::LinksLackWhatTheTailHasPassed) => number_of(entry) < own,
            Some(Defect::LinksLackWhatIsNotSettled) => state.written.contains(&number_of(entry)),
            _ => true,
        };
        Vec::from_iter(link.split(',').enumerate().filter(is_kept).map(|(_, entry)| entry)).join(",")
    }
}

#[async_trait]
impl Publisher for Process {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        self.call(async { Ok(self.world.accept(event)) }).await.map_err(PublishError::unavailable)?
    }

    fn limits(&self, topic: &str) -> Limits {
        let mut limits = Limits::default();
        limits.run = if topic == TOPICS[0] { 3 } else { 1 };
        limits
    }

    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        let sending = async {
            self.world.accept(&events[0])?;
            Ok(1 + events[1..].iter().take_while(|event| self.world.accept(event).is_ok()).count())
        };
        self.call(async { Ok(sending.await) }).await.map_err(PublishError::unavailable)?
    }
}

/// Reads some of the topics.
pub(super) struct Reader {
    process: Process,
    topics: Vec<usize>,
    /// For each log that it is assigned, its next offset.
    assigned: BTreeMap<(usize, usize), usize>,
    in_hand: Vec<usize>,
}

impl Reader {
    pub(super) fn new(process: Process, topics: Vec<usize>) -> Self {
        Self { process, topics, assigned: BTreeMap::new(), in_hand: Vec::new() }
    }

    /// Each log goes at a pace of its own.
    fn read_logs(&mut self, broker: &mut Broker, batch: &mut Batch) {
        for (&(topic, partition), next) in &mut self.assigned {
            let log = broker.logs.get(&(topic, partition)).map_or(&[][..], |log| &log[*next..]);
            let count =
                if broker.down == Some(topic) || fastrand::bool() { 0 } else { fastrand::usize(1..5) };
            for copy in Vec::from_iter(log.iter().copied().take(count)) {
                *next += 1;
                batch.push_at(&format!("{topic}/{partition}"), *next as u64, broker.give_out(copy));
                self.in_hand.push(copy);
            }
        }
    }

    fn read_queue(&mut self, broker: &mut Broker, batch: &mut Batch) -> Result<()> {
        if broker.down.is_some_and(|topic| self.topics.contains(&topic)) {
            return if self.process.world.has(Defect::ABrokerThatIsDownSeemsEmpty) {
                Ok(())
            } else {
                Err(injected())
            };
        }
        let now = Instant::now();
        let is_visible =
            |copy: &Copy| self.topics.contains(&copy.topic) && !copy.is_taken && copy.visible_at <= now;
        let mut visible =
            Vec::from_iter((0..broker.copies.len()).filter(|&copy| is_visible(&broker.copies[copy])));
        fastrand::shuffle(&mut visible);
        let count = fastrand::usize(1..=10);
        if visible.len() < count {
            batch.reach_the_end();
        }
        for &copy in visible.iter().take(count) {
            broker.copies[copy].visible_at = now + VISIBILITY_TIMEOUT;
            batch.push("", broker.give_out(copy));
            self.in_hand.push(copy);
        }
        Ok(())
    }
}

fn log_named(name: &str) -> (usize, usize) {
    let (topic, partition) = name.split_once('/').unwrap();
    (topic.parse().unwrap(), partition.parse().unwrap())
}

#[async_trait]
impl Source for Reader {
    async fn receive(&mut self, _: &Subscription) -> Result<Batch> {
        sleep(SECOND / 5).await;
        let process = self.process.clone();
        let receiving = async {
            let mut batch = Batch::new();
            let mut state = process.world.state();
            self.in_hand.clear();
            match process.world.shape {
                Shape::Logs => self.read_logs(&mut state.broker, &mut batch),
                _ => self.read_queue(&mut state.broker, &mut batch)?,
            }
            let now = state.tick();
            let event_ids = batch.arrivals().iter().map(|arrival| arrival.event().id());
            for event_id in event_ids.filter(|id| !id.starts_with("bridged")) {
                state.entries[number(event_id)].received.get_or_insert(now);
            }
            Ok(batch)
        };
        process.call(receiving).await
    }

    async fn acknowledge(&mut self) -> Result<()> {
        let acknowledging = async {
            let broker = &mut self.process.world.state().broker;
            self.in_hand.iter().for_each(|&copy| broker.copies[copy].is_taken = true);
            Ok(())
        };
        self.process.call(acknowledging).await
    }

    async fn close(&mut self) {
        self.assigned.clear();
    }

    fn topics(&self) -> Vec<String> {
        let named = self.topics.iter().filter(|_| self.process.world.shape != Shape::OneQueue);
        named.map(|&topic| TOPICS[topic].to_owned()).collect()
    }

    fn streams(&mut self) -> Option<&mut dyn Streams> {
        (self.process.world.shape == Shape::Logs).then_some(self)
    }
}

#[async_trait]
impl Streams for Reader {
    async fn survey(&mut self, _: &Subscription) -> Result<Vec<Stream>> {
        let surveying = async {
            let broker = &self.process.world.state().broker;
            let mut streams = Vec::new();
            for &topic in &self.topics {
                for partition in 0..=broker.added_partitions[topic] {
                    let name = format!("{topic}/{partition}");
                    let end = broker.logs.get(&(topic, partition)).map_or(0, Vec::len) as u64;
                    streams.push(match broker.down == Some(topic) {
                        true => Stream::unreadable(name, injected()),
                        false => Stream::log(name, 0.into()..end.into()),
                    });
                }
            }
            Ok(streams)
        };
        self.process.call(surveying).await
    }

    async fn assign(&mut self, stream: &str, from: Option<&Offset>) -> Result<()> {
        self.assigned.remove(&log_named(stream));
        self.assigned.extend(from.map(|offset| (log_named(stream), offset.number as usize)));
        Ok(())
    }

    async fn message_before(&mut self, stream: &str, offset: &Offset) -> Result<Lookup> {
        let broker = &self.process.world.state().broker;
        let copy = broker.logs[&log_named(stream)][offset.number as usize - 1];
        Ok(Lookup::Found(Arrival::from(broker.copies[copy].event()).into()))
    }

    async fn offset_at(&mut self, _: &str, _: SystemTime) -> Result<Offset> {
        unreachable!("nobody rewinds")
    }
}
