//! What has happened to each event between the writer and the handler, and what links promise, as checks.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use txoutbox_core::consumer::OnGap;
use txoutbox_core::memory::{MemoryInbox, MemoryStore};
use txoutbox_core::{Error, ErrorKind, Result, Uuid};

use super::broker::Broker;

pub(super) const SECOND: Duration = Duration::from_secs(1);
/// The consumer reads all but the last.
pub(super) const TOPICS: [&str; 4] = ["0", "1", "2", "3"];
pub(super) const UNREAD: usize = 3;

/// An adapter that undoes one of the rules. The checks must catch each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Defect {
    LinksNameOnlyTheLatest,
    LinksLackWhatTheTailHasPassed,
    LinksLackWhatIsNotSettled,
    ReplaysHaveNoLink,
    EarlyEventsGoInOrderOfArrival,
    EventsWithNoLinkDoNotQueue,
    OnlyTheFirstCopyCounts,
    NobodySweeps,
    ABrokerThatIsDownSeemsEmpty,
    SkipsAreForgotten,
    LayersRunAfterLinks,
    ACopiedLinkCounts,
    EveryKeyedRowIsLinked,
    ALinkIsNeverLeftOut,
    EarlyEventsFillTheBound,
}

/// What sets an event apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Plain,
    Delayed,
    OrderedByAnotherKey,
    Expired,
    /// The broker rejects it, and an operator discards it.
    DiscardedByTheWriter,
    DroppedByALayer,
    /// A layer moves it to its topic from another.
    Moved,
    TooLargeWithALink,
    /// The writer has given it the link of another event.
    Forged,
    /// The consumer has no handler for it.
    Ignored,
    /// The handler rejects it, and an operator discards it.
    DiscardedByTheConsumer,
}

/// An event's number is its id. Times are ticks, so no two are equal.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub key: usize,
    pub topic: usize,
    pub kind: Kind,
    pub begun: u64,
    pub committed: Option<u64>,
    /// When the broker first acknowledged a copy, and when it first kept one.
    pub acknowledged: Option<u64>,
    pub kept: Option<u64>,
    pub last_sent: Option<u64>,
    pub is_replayed: bool,
    /// When a consumer first received a copy, and when it first stored one.
    pub received: Option<u64>,
    pub stored: Option<u64>,
    pub is_applied: bool,
}

impl Entry {
    pub(super) fn is_chained(&self) -> bool {
        use Kind::*;
        !matches!(self.kind, Delayed | OrderedByAnotherKey | Expired | DiscardedByTheWriter | DroppedByALayer)
    }

    /// Whether the consumer's links should name it.
    fn counts(&self) -> bool {
        self.is_chained() && self.topic != UNREAD
    }

    pub(super) fn has_an_effect(&self) -> bool {
        self.topic != UNREAD
            && !matches!(self.kind, Kind::Ignored | Kind::DiscardedByTheConsumer)
            && (self.is_chained() || self.kept.is_some())
    }

    /// Whether the broker lost or filtered out the first copy that it acknowledged.
    pub(super) fn was_lost(&self) -> bool {
        self.acknowledged != self.kept
    }

    /// Two relays have put these overlapping transactions in different orders, so its first copy does not name `other`.
    fn was_sent_on_both_sides_of(&self, other: &Self) -> bool {
        !other.precedes(self)
            && self.acknowledged.is_some()
            && self.acknowledged < other.acknowledged
            && other.acknowledged < self.last_sent
    }

    fn precedes(&self, other: &Self) -> bool {
        self.key == other.key && self.committed.is_some_and(|committed| committed < other.begun)
    }
}

#[derive(Default)]
pub(super) struct State {
    pub entries: Vec<Entry>,
    pub broker: Broker,
    ticks: u64,
    pub told_since: Option<Instant>,
    /// The chances, in percent, that a relay's and a consumer's call go wrong, and that the broker loses an event.
    pub relay_fault_rate: u8,
    pub consumer_fault_rate: u8,
    pub loss_rate: u8,
    /// The events whose links the writer's database has.
    pub written: BTreeSet<usize>,
    /// When a copy of each key's events was last stored.
    pub last_stored: BTreeMap<usize, Instant>,
    pub breaches: Vec<String>,
    pub seen: BTreeMap<&'static str, u64>,
}

impl State {
    pub(super) fn tick(&mut self) -> u64 {
        self.ticks += 1;
        self.ticks
    }

    /// The story of a seed that is run alone.
    pub(super) fn tell(&mut self, what: fmt::Arguments<'_>) {
        if let Some(began) = self.told_since {
            println!("{:>8.2?} {what}", began.elapsed());
        }
    }

    pub(super) fn note(&mut self, what: &'static str) {
        self.tell(format_args!("{what}"));
        *self.seen.entry(what).or_default() += 1;
    }

    pub(super) fn happens(&mut self, rate: u8, what: &'static str) -> bool {
        let happens = fastrand::u8(..100) < rate;
        if happens {
            self.note(what);
        }
        happens
    }

    pub(super) fn require(&mut self, holds: bool, promise: &str, number: usize) {
        if !holds {
            self.tell(format_args!("BROKEN: {promise}"));
            self.breaches.push(format!("{promise}: event {number}, {:?}", self.entries[number]));
        }
    }

    /// The events that count and may come between these two in their key's order.
    fn between<'a>(&'a self, first: &'a Entry, last: &'a Entry) -> impl Iterator<Item = &'a Entry> {
        let is_inside = move |entry: &&Entry| {
            let is_an_end = [first.begun, last.begun].contains(&entry.begun);
            entry.key == first.key && !is_an_end && !entry.precedes(first) && !last.precedes(entry)
        };
        self.entries.iter().filter(|entry| entry.counts()).filter(is_inside)
    }

    /// Whether links lead from `last` back to `first`. An event that had no room for its link ends the trail, and has no
    /// place of its own if the event that names it is lost.
    fn leads_back(&self, first: &Entry, last: &Entry) -> bool {
        let has_a_link = |entry: &Entry| entry.kind != Kind::TooLargeWithALink;
        first.counts()
            && last.counts()
            && first.precedes(last)
            && has_a_link(last)
            && self.between(first, last).all(has_a_link)
            && !self.between(first, last).any(|entry| entry.was_sent_on_both_sides_of(first))
            && (has_a_link(first) || !self.between(first, last).any(Entry::was_lost))
    }
}

/// How the consumer gets its topics.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Shape {
    Logs,
    QueueForEachTopic,
    /// Its source names no topic, as with a queue that has bindings.
    OneQueue,
}

pub(super) struct World {
    pub outbox: MemoryStore,
    pub inbox: MemoryInbox,
    pub shape: Shape,
    pub on_gap: OnGap,
    /// Whether a row that is sent again after a crash finds its first link. It does not where published rows are deleted.
    pub keeps_links: bool,
    pub defect: Option<Defect>,
    pub state: Mutex<State>,
}

impl World {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(super) fn has(&self, defect: Defect) -> bool {
        self.defect == Some(defect)
    }

    pub(super) fn take_effect(&self, number: usize) {
        let mut state = self.state();
        let entry = &state.entries[number];
        let is_overtaken = |earlier: &Entry| {
            earlier.has_an_effect() && !earlier.is_applied && self.must_go_first(&state, earlier, entry)
        };
        let promise =
            state.entries.iter().position(is_overtaken).map(|it| format!("key order, ahead of {it}"));
        promise.into_iter().for_each(|promise| state.require(false, &promise, number));
        state.tell(format_args!("applied {number}"));
        state.entries[number].is_applied = true;
    }

    fn must_go_first(&self, state: &State, earlier: &Entry, later: &Entry) -> bool {
        if later.kind == Kind::TooLargeWithALink {
            let came_first = earlier.stored.is_some() && earlier.stored < later.received;
            let is_orderly = |entry: &Entry| entry.kind != Kind::TooLargeWithALink && !entry.was_lost();
            // Events with no link keep the broker's order, so one that is awaited takes those before it along.
            let takes_it_along = |other: &Entry| {
                other.kind == later.kind
                    && other.key == later.key
                    && other.stored > later.stored
                    && !earlier.precedes(other)
            };
            return earlier.counts()
                && earlier.precedes(later)
                && !state.entries.iter().any(takes_it_along)
                && came_first
                && is_orderly(earlier)
                && state.between(earlier, later).all(is_orderly);
        }
        if !self.follows(state, earlier, later) {
            return false;
        }
        // Once a later event has gone on, only the lost events that are next to each other keep their order.
        let are_replayed_together = earlier.kept.is_some()
            && earlier.kept < later.kept
            && later.was_lost()
            && state.between(earlier, later).all(|entry| entry.was_lost() && entry.kept > earlier.kept);
        !earlier.was_lost()
            || are_replayed_together
            || self.on_gap == OnGap::Hold && self.is_named(earlier, later)
    }

    /// A topic that no source names is forgotten once one of its events has been awaited in vain.
    fn follows(&self, state: &State, earlier: &Entry, later: &Entry) -> bool {
        state.leads_back(earlier, later)
            && (self.is_named(earlier, later) || !state.entries.iter().any(Entry::was_lost))
    }

    fn is_named(&self, earlier: &Entry, later: &Entry) -> bool {
        self.shape != Shape::OneQueue || earlier.topic == later.topic
    }

    /// A lost event that a later one names, and that has not come since.
    pub(super) fn unnamed_loss(&self) -> Option<usize> {
        let state = self.state();
        state.entries.iter().position(|lost| {
            let shows_it = |later: &Entry| {
                let has_its_first_link = self.keeps_links || !later.was_lost();
                later.kept.is_some()
                    && has_its_first_link
                    && state.leads_back(lost, later)
                    && self.is_named(lost, later)
            };
            lost.kept.is_none() && state.entries.iter().any(shows_it)
        })
    }

    /// The consumer has given up on this event, or has recorded a gap for it.
    pub(super) fn require_lost(&self, event_id: &str, promise: &str) {
        let mut state = self.state();
        let number = number(event_id);
        state.tell(format_args!("gave up on {number}"));
        let entry = &state.entries[number];
        let is_true = entry.was_lost() && entry.counts();
        state.require(is_true, promise, number);
    }
}

pub(super) fn id(number: usize) -> Uuid {
    format!("{number:032}").parse().unwrap()
}

pub(super) fn number(event_id: &str) -> usize {
    event_id.replace('-', "").parse().unwrap()
}

pub(super) fn injected() -> Error {
    Error::new(ErrorKind::Unavailable, "injected")
}

/// A relay's or a consumer's process. While it is frozen, nothing that it does gets out, and no answer gets in.
#[derive(Clone)]
pub(super) struct Process {
    pub world: Arc<World>,
    pub is_relay: bool,
    pub frozen: Arc<AtomicBool>,
    /// It crashes at the next step.
    pub is_dying: Arc<AtomicBool>,
}

impl Process {
    pub(super) async fn pause(&self) {
        sleep(Duration::from_millis(fastrand::u64(1..30))).await;
        while self.frozen.load(SeqCst) {
            sleep(SECOND / 10).await;
        }
    }

    pub(super) fn fails(&self, what: &'static str) -> bool {
        let mut state = self.world.state();
        let rate = if self.is_relay { state.relay_fault_rate } else { state.consumer_fault_rate };
        state.happens(rate, what)
    }

    /// A call to a server, which may fail before or after it has taken effect.
    pub(super) async fn call<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.pause().await;
        if self.fails("a call failed") {
            return Err(injected());
        }
        let result = work.await;
        self.pause().await;
        if self.fails("an answer was lost") { Err(injected()) } else { result }
    }
}
