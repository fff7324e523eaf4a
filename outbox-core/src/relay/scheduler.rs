//! Decides what to read, send and write. It does no I/O: it is told what happened, and the time.

use std::time::Duration;

use tokio::time::Instant;

use super::HashMap;
use super::agenda::{Agenda, Turn};
use super::budget::{Budget, PATIENCE, stuck_since};
use super::echo::Echo;
use super::pace::Pace;
use super::policy::Settings;
use super::telemetry::Telemetry;
use super::topics::{Limits, Topics};
use super::unwritten::Changes;
use super::window::{Front, Lane, LaneId, Load, Slot, Window};
use crate::store::{Change, Read, Readiness, Row, Scope, Shards};
use crate::{Error, ErrorKind, Event, PublishError, Result};

/// While acknowledgements trickle in, they are written this often, or when enough have gathered.
const SETTLE_INTERVAL: Duration = Duration::from_millis(50);
/// The pause before a smaller part of a settle that the store refused.
const AFTER_REFUSAL: Duration = Duration::from_millis(5);
/// With this many rows in memory, a read costs the store much even if it finds nothing.
const LONG_SKIP: usize = 1000;

/// A call to make to the store.
pub(super) enum Call {
    Settle(Changes),
    /// Runs beside the calls that take turns.
    SettleAside(Changes),
    Unblock(Scope),
    Due(Read),
    Fresh(Read),
    CheckDrained,
}

impl Call {
    pub(super) fn turn(&self) -> Turn {
        match self {
            Self::Settle(_) | Self::SettleAside(_) => Turn::Settle,
            Self::Unblock(Scope::Keys(_)) => Turn::Unblock,
            Self::Unblock(Scope::Shards(_)) => Turn::Sweep,
            Self::Due(_) => Turn::Due,
            Self::Fresh(_) => Turn::Fresh,
            Self::CheckDrained => Turn::CheckDrained,
        }
    }

    /// Whether the error may be due to one of the rows that it writes, and so be no outage.
    pub(super) fn may_blame_a_row(&self, error: &Error) -> bool {
        self.turn() == Turn::Settle && !matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Config)
    }
}

#[derive(Default)]
pub(super) struct Reply {
    pub rows: Vec<Row>,
    pub drained: bool,
}

/// What to send. No key is in it twice.
#[derive(Default)]
pub(super) struct Sends {
    pub batch: Vec<(LaneId, Event)>,
    pub runs: Vec<(LaneId, Vec<Event>)>,
}

pub(super) struct Scheduler<'a> {
    settings: &'a Settings,
    limits: Box<dyn Fn(&str) -> Limits + Send + 'a>,
    telemetry: Telemetry<'a>,
    window: Window,
    topics: Topics,
    agenda: Agenda,
    active: Shards,
    budget: Budget,
    read_pace: Pace,
    write_pace: Pace,
    echo: Echo,
    last_ticket: u64,
    retries_in_flight: usize,
    /// Whether a call that takes turns is under way.
    calling: bool,
    /// Rows that the read under way skips have left memory, so its result may have gaps.
    read_is_stale: bool,
    /// While it is set, settling takes turns, so that nothing more is read.
    settle_failed: bool,
    next_settle: Instant,
    no_settle_before: Instant,
    fresh_rows_wait: bool,
    next_relief: Instant,
    until_empty: bool,
    pub drained: bool,
}

impl<'a> Scheduler<'a> {
    pub(super) fn new(
        settings: &'a Settings,
        limits: impl Fn(&str) -> Limits + Send + 'a,
        until_empty: bool,
        now: Instant,
    ) -> Self {
        Self {
            settings,
            limits: Box::new(limits),
            telemetry: Telemetry::new(settings),
            window: Window::default(),
            topics: Topics::default(),
            agenda: Agenda::new(settings.poll_interval, now),
            active: Shards::NONE,
            budget: Budget::new(Load { rows: settings.window_rows, bytes: settings.window_bytes }, now),
            read_pace: Pace::new(settings.window_rows),
            write_pace: Pace::new(settings.window_rows),
            echo: Echo::default(),
            last_ticket: 0,
            retries_in_flight: 0,
            calling: false,
            read_is_stale: false,
            settle_failed: false,
            next_settle: now,
            no_settle_before: now,
            fresh_rows_wait: false,
            next_relief: now,
            until_empty,
            drained: false,
        }
    }

    pub(super) fn active(&self) -> Shards {
        self.active
    }

    pub(super) fn set_active(&mut self, shards: Shards, now: Instant) {
        if !(self.active - shards).is_empty() {
            self.window.forget_outside(shards);
            self.read_is_stale = true;
        }
        if !(shards - self.active).is_empty() {
            for turn in [Turn::Sweep, Turn::Due, Turn::Fresh] {
                self.agenda.hurry(turn, now);
            }
        }
        self.active = shards;
    }

    pub(super) fn set_paused_by_operator(&mut self, topics: Vec<String>, now: Instant) {
        self.topics.paused_by_operator = topics;
        self.topics.forget_idle(now);
    }

    pub(super) fn wake(&mut self, now: Instant) {
        self.agenda.hurry(Turn::Fresh, now);
    }

    pub(super) fn busy_shards(&self) -> Shards {
        self.window.busy_shards()
    }

    pub(super) fn unavailable_topics(&self) -> usize {
        self.topics.unavailable()
    }

    pub(super) fn store_is_failing(&self) -> bool {
        self.agenda.is_failing() || (self.window.unwritten.has_set_aside() && self.room().is_none())
    }

    /// Whether nothing is in flight, and everything is written.
    pub(super) fn is_idle(&self) -> bool {
        self.window.is_empty() && self.window.to_unblock.is_empty()
    }

    pub(super) fn has_changes(&self) -> bool {
        self.window.unwritten.len() > 0
    }

    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let turn = (!self.calling).then(|| self.agenda.next_opening(now)).flatten();
        let settles =
            [Some(self.next_settle), Some(self.no_settle_before), self.window.unwritten.next_retry()];
        turn.into_iter()
            .chain(settles.into_iter().flatten().filter(|&at| self.has_changes() && at > now))
            .min()
    }

    /// The next call to the store that can start now.
    pub(super) fn next_call(&mut self, now: Instant) -> Option<Call> {
        if let Some(changes) = self.next_changes(now).filter(|changes| !self.must_take_turn(changes)) {
            let enough = changes.list.len() >= self.write_pace.rows().min(self.settings.window_rows / 4);
            if enough || changes.was_set_aside || self.budget.in_flight.rows == 0 || now >= self.next_settle {
                self.next_settle = now + SETTLE_INTERVAL;
                return Some(Call::SettleAside(self.window.unwritten.take(self.write_pace.rows(), now)));
            }
        }
        if self.calling {
            return None;
        }
        self.budget.count_hanging(&self.window, now);
        self.relieve(now);
        let call = self.agenda.open_turns(now).find_map(|turn| self.call_for(turn, now))?;
        self.agenda.take(call.turn(), now);
        (self.calling, self.read_is_stale) = (true, false);
        Some(call)
    }

    fn next_changes(&self, now: Instant) -> Option<&Changes> {
        self.window.unwritten.next(now).filter(|_| now >= self.no_settle_before)
    }

    fn must_take_turn(&self, changes: &Changes) -> bool {
        changes.hold_keys || self.settle_failed
    }

    fn call_for(&mut self, turn: Turn, now: Instant) -> Option<Call> {
        match turn {
            Turn::Settle => {
                self.next_changes(now).filter(|changes| self.must_take_turn(changes))?;
                Some(Call::Settle(self.window.unwritten.take(self.write_pace.rows(), now)))
            }
            Turn::Unblock => {
                let keys = std::mem::take(&mut self.window.to_unblock);
                (!keys.is_empty()).then_some(Call::Unblock(Scope::Keys(keys)))
            }
            Turn::CheckDrained => {
                (self.until_empty && !self.drained && self.is_idle() && !self.fresh_rows_wait)
                    .then_some(Call::CheckDrained)
            }
            _ if self.active.is_empty() => None,
            Turn::Sweep => Some(Call::Unblock(Scope::Shards(self.active))),
            Turn::Due => {
                let mut read = self.read_within(self.room_for_due()?);
                read.skip = self.window.held_ids();
                read.skip_topics = self.topics.blocked(self.budget.free_to_send(), stuck_since(now), now);
                Some(Call::Due(read))
            }
            Turn::Fresh => {
                let mut read = self.read_within(self.room()?);
                read.skip = self.window.fresh_ids();
                Some(Call::Fresh(read))
            }
        }
    }

    /// It fails if the store cannot be trusted.
    pub(super) fn succeeded(&mut self, call: Call, reply: Reply, took: Duration, now: Instant) -> Result<()> {
        let turn = self.end(&call);
        self.agenda.succeeded(turn, took, now);
        if let Call::Fresh(read) | Call::Due(read) = &call {
            let bytes: usize = reply.rows.iter().flat_map(|row| &row.event).map(Event::size).sum();
            self.read_pace.succeeded(took, 2 * reply.rows.len() >= read.rows || 2 * bytes >= read.bytes);
            let caught_up = reply.rows.len() < read.rows && 2 * bytes < read.bytes;
            if turn == Turn::Fresh && caught_up && read.skip.len() + reply.rows.len() >= LONG_SKIP {
                self.agenda.rest_from_fresh(took, now);
            }
            self.echo.read(&reply.rows, turn == Turn::Fresh)?;
        }
        match call {
            Call::Settle(changes) | Call::SettleAside(changes) => {
                self.settle_failed = false;
                self.write_pace.succeeded(took, 2 * changes.list.len() >= self.write_pace.rows());
                self.echo.settled(&changes.list, now);
                self.window.written(&changes);
            }
            Call::Unblock(_) => self.agenda.hurry(Turn::Due, now),
            Call::CheckDrained => self.drained = reply.drained,
            Call::Fresh(_) | Call::Due(_) if self.read_is_stale => self.agenda.hurry(turn, now),
            Call::Fresh(_) => self.admit_fresh(reply.rows, now),
            Call::Due(_) => self.admit_due(reply.rows, now),
        }
        Ok(())
    }

    pub(super) fn failed(&mut self, call: Call, error: &Error, now: Instant) {
        let (turn, refused) = (self.end(&call), call.may_blame_a_row(error));
        if refused {
            self.no_settle_before = now + AFTER_REFUSAL;
        } else {
            self.agenda.failed(turn, now);
        }
        match call {
            Call::Settle(changes) | Call::SettleAside(changes) => {
                self.settle_failed = !refused;
                if refused && changes.list.len() == 1 {
                    self.telemetry.set_aside(error, now);
                    self.window.unwritten.set_aside(changes, now);
                } else {
                    self.write_pace.failed(changes.list.len());
                    self.window.unwritten.restore(changes, now);
                }
            }
            Call::Fresh(read) | Call::Due(read) => self.read_pace.failed(read.rows),
            // The sweep covers these keys, and keeps their list from growing.
            Call::Unblock(Scope::Keys(_)) => self.agenda.hurry(Turn::Sweep, now),
            Call::Unblock(Scope::Shards(_)) | Call::CheckDrained => {}
        }
    }

    fn end(&mut self, call: &Call) -> Turn {
        self.calling &= matches!(call, Call::SettleAside(_));
        call.turn()
    }

    fn admit_fresh(&mut self, rows: Vec<Row>, now: Instant) {
        self.fresh_rows_wait = !rows.is_empty();
        if self.fresh_rows_wait {
            self.agenda.hurry(Turn::Fresh, now);
        }
        for row in rows {
            let id = self.window.lane_for(&row, false);
            let held_in_memory = self.window.lane(id).is_some_and(|lane| lane.held);
            if row.readiness == Readiness::Ready && !held_in_memory {
                self.window.push(id, row, now);
                self.offer(id, now);
            } else {
                self.window.park_newcomer(id, row.reference, row.order_key.is_none());
            }
        }
    }

    fn admit_due(&mut self, mut rows: Vec<Row>, now: Instant) {
        // A key that is in memory is not also started from the store.
        rows.retain(|row| !row.order_key.as_ref().is_some_and(|key| self.window.has_key(key)));
        let mut stopped = HashMap::default();
        let mut opened = Vec::new();
        for row in rows {
            let ready = row.readiness == Readiness::Ready;
            let stop = match &row.order_key {
                Some(key) if !ready => *stopped.entry(key.clone()).or_insert(true),
                Some(key) => stopped.contains_key(key),
                None => !ready,
            };
            if !stop {
                let id = self.window.lane_for(&row, true);
                if self.window.lane(id).is_some_and(|lane| lane.slots.is_empty()) {
                    opened.push((row.reference.version, id));
                }
                self.window.push(id, row, now);
            }
        }
        // Fewest failures first, so that a paused topic is probed with keys that it has not tried.
        opened.sort_unstable();
        for &(_, id) in &opened {
            self.offer(id, now);
        }
        if !opened.is_empty() {
            self.agenda.hurry(Turn::Due, now);
        }
    }

    /// Queues an idle lane on the topic of its front.
    fn offer(&mut self, id: LaneId, now: Instant) {
        let Some(lane) = self.window.lane_mut(id).filter(|lane| lane.front == Front::Idle) else { return };
        match lane.slots.front().map(|slot| &slot.event) {
            Some(Ok(event)) => {
                self.last_ticket += 1;
                self.topics.enqueue(event.topic(), (id, self.last_ticket), &self.limits, now);
                lane.front = Front::Waiting(self.last_ticket);
            }
            Some(Err(reason)) => {
                let error = PublishError::rejected(reason.clone());
                self.conclude(id, Err(error), now);
            }
            None => {}
        }
    }

    /// The events to send now.
    pub(super) fn next_sends(&mut self, now: Instant) -> Sends {
        let (hot, mut sends) =
            (self.settings.shortest_run.unwrap_or(self.rows_per_key() / 2), Sends::default());
        let Topics { by_name, paused_by_operator, shared } = &mut self.topics;
        // Topics that share a limit take turns at it, and each gets one place before any gets a second.
        let mut topics: Vec<_> = by_name.iter_mut().filter(|(_, topic)| topic.has_waiting()).collect();
        topics.sort_unstable_by_key(|(_, topic)| topic.last_used);
        let count = topics.len();
        for (is_first_round, position) in
            [true, false].into_iter().flat_map(|round| (0..count).map(move |at| (round, at)))
        {
            let (name, topic) = &mut topics[position];
            let paused = paused_by_operator.contains(name);
            while !is_first_round || topic.in_flight.rows == 0 {
                let closed = paused || topic.is_closed(now);
                if !closed && !topic.has_room(self.budget.free_to_send(), shared) {
                    break;
                }
                let may_retry = closed
                    || self.settings.retries_in_flight.is_none_or(|most| self.retries_in_flight < most);
                let next = topic.retries.pop_front_if(|_| may_retry).or_else(|| topic.waiting.pop_front());
                let Some((id, ticket)) = next else { break };
                let waiting = self.window.lane_mut(id).filter(|lane| lane.front == Front::Waiting(ticket));
                let Some(lane) = waiting else { continue };
                let front =
                    lane.slots.front().filter(|slot| !closed && !self.budget.is_too_large(slot.bytes));
                let Some(slot @ Slot { event: Ok(event), .. }) = front else {
                    if !closed {
                        topic.unread_until = now + PATIENCE;
                    }
                    self.window.spill(id);
                    continue;
                };
                if slot.is_doubtful() && !may_retry {
                    topic.retries.push_back((id, ticket));
                    continue;
                }
                self.retries_in_flight += usize::from(slot.is_doubtful());
                // A message that has failed goes alone, so that the failure is known to be its own.
                let mut run = Vec::new();
                if topic.takes_runs() && lane.slots.len() >= hot {
                    let share = self.budget.usual.fraction(4);
                    run = lane.run(name, Load { rows: share.rows.min(topic.limits.run), ..share });
                }
                let slots = run.len().max(1);
                if slots == 1 {
                    sends.batch.push((id, event.clone()))
                } else {
                    sends.runs.push((id, run))
                }
                lane.front = Front::InFlight(now, slots);
                for slot in lane.slots.range(..slots) {
                    topic.sent(slot.bytes, shared, now);
                    self.budget.in_flight.add(slot.bytes);
                }
            }
        }
        sends
    }

    /// A lane's send has ended: with how many of its slots are acknowledged, or why the first is not.
    pub(super) fn published(&mut self, id: LaneId, outcome: Result<usize, PublishError>, now: Instant) {
        let Some(lane) = self.window.lane(id) else { return };
        let (sent, shard) = (lane.in_flight(), lane.shard);
        let Some(Ok(event)) = lane.slots.front().map(|slot| &slot.event) else { return };
        let Some(topic) = self.topics.by_name.get_mut(event.topic()) else { return };
        for slot in lane.slots.range(..sent) {
            self.retries_in_flight -= usize::from(slot.is_doubtful());
            topic.returned(slot.bytes, outcome.is_ok(), &mut self.topics.shared, now);
            self.budget.in_flight.remove(slot.bytes);
        }
        if outcome.as_ref().is_err_and(PublishError::is_outage) {
            if topic.unanswered(event.id(), now) {
                self.telemetry.paused(event.topic(), now);
            }
        } else if topic.answered() {
            self.telemetry.resumed(event.topic(), now);
            self.agenda.hurry(Turn::Due, now);
        }
        match outcome {
            Ok(count) => (0..count.min(sent)).for_each(|_| self.conclude(id, Ok(()), now)),
            Err(error) => self.conclude(id, Err(error), now),
        }
        if sent > 1 && !self.active.contains(shard) {
            // The rest of the run is for the shard's next owner.
            self.window.unload(id);
            self.read_is_stale = true;
        }
        self.offer(id, now);
    }

    /// Records what became of the front of a lane. After a failure, the lane is empty.
    fn conclude(&mut self, id: LaneId, outcome: Result<(), PublishError>, now: Instant) {
        let Some(slot) = self.window.pop(id) else { return };
        let event = slot.event.as_ref().ok();
        let change = match &outcome {
            Ok(()) => Change::Published,
            Err(error) => self.settings.verdict(error, slot.attempts, slot.reference.version),
        };
        match &outcome {
            Ok(()) => self.telemetry.published(event, slot.age_when_read + (now - slot.read_at)),
            Err(error) => self.telemetry.failed(event, error, matches!(change, Change::Dead { .. }), now),
        }
        self.window.finish(id, &slot, change);
    }

    /// When the window is full, parks the lanes that are going nowhere, so that other keys flow.
    fn relieve(&mut self, now: Instant) {
        if now < self.next_relief || self.room_for_due().is_some() {
            return;
        }
        let (since, free, share) = (stuck_since(now), self.budget.free_to_send(), self.rows_per_key());
        let crowded = self.room().is_none();
        let in_the_way = |lane: &Lane| {
            let Some(front) = lane.slots.front().filter(|_| crowded || lane.from_due) else { return false };
            let stuck = match (lane.front, &front.event) {
                (Front::InFlight(sent, slots), _) => sent < since && lane.slots.len() > slots,
                (_, Ok(event)) => self.topics.is_stuck(event.topic(), free, since),
                _ => false,
            };
            let hot = || {
                let behind = lane.slots.iter().skip(lane.in_flight().max(1));
                behind.len() >= share
                    || behind.map(|slot| slot.bytes).sum::<usize>() > self.settings.window_bytes / 4
            };
            stuck || (!lane.from_due && front.read_at < since && hot())
        };
        let lanes = self.window.lanes_where(in_the_way);
        if lanes.is_empty() {
            self.next_relief = now + PATIENCE / 10;
        }
        for id in lanes {
            self.window.spill(id);
        }
    }

    fn rows_per_key(&self) -> usize {
        self.settings.window_rows.div_ceil(16).max(2)
    }

    fn room(&self) -> Option<Load> {
        self.budget.worth_reading(self.budget.capacity().minus(self.window.load()))
    }

    /// Due rows get at most half the window while fresh rows wait, or where they may have to queue.
    fn room_for_due(&self) -> Option<Load> {
        let kept = if self.fresh_rows_wait || self.settings.retries_in_flight.is_some() {
            self.budget.usual.fraction(2)
        } else {
            Load::default()
        };
        let allowance = self.budget.capacity().minus(kept);
        self.budget.worth_reading(self.room()?.min(allowance.minus(self.window.due_load())))
    }

    fn read_within(&self, room: Load) -> Read {
        let bytes = room.bytes.min(self.read_pace.share_of(self.settings.window_bytes));
        let read = Read::new(self.active, room.rows.min(self.read_pace.rows()));
        Read { bytes, rows_per_key: self.rows_per_key(), ..read }
    }
}
