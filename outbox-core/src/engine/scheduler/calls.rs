//! Which call to make to the store next, and what to do with its reply.

use std::time::Duration;

use tokio::time::Instant;

use super::state::Scheduler;
use crate::engine::agenda::{RECHECK_INTERVAL, Turn};
use crate::engine::budget::{PATIENCE, stuck_since};
use crate::engine::hash_map::HashMap;
use crate::engine::load::Load;
use crate::engine::unwritten::Changes;
use crate::engine::window::{Front, Lane};
use crate::store::{Read, Readiness, Row, RowId, Scope};
use crate::{Error, ErrorKind, Event, Result};

/// While acknowledgements trickle in, they are written this often, or when enough have gathered.
const SETTLE_INTERVAL: Duration = Duration::from_millis(50);
/// The pause before a smaller part of a settle that the store refused.
const AFTER_REFUSAL: Duration = Duration::from_millis(5);
/// With this many rows in memory, a read costs the store much even if it finds nothing.
const LONG_SKIP: usize = 1000;

/// A call to make to the store.
pub(in crate::engine) enum Call {
    Settle(Changes),
    /// Runs beside the calls that take turns.
    SettleAside(Changes),
    Unblock(Scope),
    Due(Read),
    Fresh(Read),
    /// Asks which of these rows have been deleted since they were read.
    Recheck(Vec<RowId>),
    CheckDrained,
}

impl Call {
    pub(in crate::engine) fn turn(&self) -> Turn {
        match self {
            Self::Settle(_) | Self::SettleAside(_) => Turn::Settle,
            Self::Unblock(Scope::Keys(_)) => Turn::Unblock,
            Self::Unblock(Scope::Shards(_)) => Turn::Sweep,
            Self::Due(_) => Turn::Due,
            Self::Fresh(_) => Turn::Fresh,
            Self::Recheck(_) => Turn::Recheck,
            Self::CheckDrained => Turn::CheckDrained,
        }
    }

    /// Whether the error may be due to one of the rows that it writes, and so be no outage.
    pub(in crate::engine) fn may_blame_a_row(&self, error: &Error) -> bool {
        self.turn() == Turn::Settle && !matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Config)
    }
}

#[derive(Default)]
pub(in crate::engine) struct Reply {
    pub rows: Vec<Row>,
    pub deleted: Vec<RowId>,
    pub drained: bool,
}

impl Scheduler<'_> {
    pub(in crate::engine) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let turn = (!self.calling).then(|| self.agenda.next_opening(now)).flatten();
        let settles =
            [Some(self.next_settle), Some(self.no_settle_before), self.window.unwritten.next_retry()];
        turn.into_iter()
            .chain(settles.into_iter().flatten().filter(|&at| self.has_changes() && at > now))
            .min()
    }

    /// The next call to the store that can start now.
    pub(in crate::engine) fn next_call(&mut self, now: Instant) -> Option<Call> {
        if let Some(share) = &mut self.share {
            self.budget.usual = share.adjust(self.window.load(), self.calling, now);
        }
        if let Some(changes) = self.next_changes(now).filter(|changes| !self.must_take_turn(changes)) {
            let enough = changes.list.len() >= self.write_size.rows().min(self.budget.usual.rows / 4);
            let no_more_come = self.budget.in_flight.rows == 0 && (!self.keeps_up || self.active.is_empty());
            if enough || changes.was_set_aside || no_more_come || now >= self.next_settle {
                self.next_settle = now + SETTLE_INTERVAL;
                return Some(Call::SettleAside(self.window.unwritten.take(self.write_size.rows(), now)));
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
                Some(Call::Settle(self.window.unwritten.take(self.write_size.rows(), now)))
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
            Turn::Recheck => {
                self.agenda.postpone(Turn::Recheck, now + RECHECK_INTERVAL);
                let rows = self.window.waiting_since(now.checked_sub(RECHECK_INTERVAL)?);
                (!rows.is_empty()).then_some(Call::Recheck(rows))
            }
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
    pub(in crate::engine) fn succeeded(
        &mut self,
        call: Call,
        reply: Reply,
        took: Duration,
        now: Instant,
    ) -> Result<()> {
        let turn = self.end(&call);
        self.agenda.succeeded(turn, took, now);
        if let Call::Fresh(read) | Call::Due(read) = &call {
            let bytes: usize = reply.rows.iter().flat_map(|row| &row.event).map(Event::size).sum();
            self.read_size.succeeded(took, 2 * reply.rows.len() >= read.rows || 2 * bytes >= read.bytes);
            let caught_up = turn == Turn::Fresh && reply.rows.len() < read.rows && 2 * bytes < read.bytes;
            if caught_up && !self.store_announces_rows && read.skip.len() + reply.rows.len() >= LONG_SKIP {
                self.agenda.rest_from_fresh(took * 5, now);
            } else if caught_up && !reply.rows.is_empty() {
                self.agenda.gather(took, reply.rows.len(), now);
            }
            if !reply.rows.is_empty() {
                self.keeps_up = caught_up;
            }
            self.settle_check.read(&reply.rows, turn == Turn::Fresh)?;
        }
        match call {
            Call::Settle(changes) | Call::SettleAside(changes) => {
                self.settle_failed = false;
                self.write_size.succeeded(took, 2 * changes.list.len() >= self.write_size.rows());
                self.settle_check.settled(&changes.list, now);
                for lane in self.window.written(&changes) {
                    self.offer(lane, now);
                }
            }
            Call::Recheck(_) => {
                for lane in self.window.forget_rows(&reply.deleted.into_iter().collect()) {
                    self.offer(lane, now);
                }
            }
            Call::Unblock(_) => self.agenda.hurry(Turn::Due, now),
            Call::CheckDrained => self.drained = reply.drained,
            Call::Fresh(_) | Call::Due(_) if self.read_is_stale => self.agenda.hurry(turn, now),
            Call::Fresh(_) => self.admit_fresh(reply.rows, now),
            Call::Due(_) => self.admit_due(reply.rows, now),
        }
        Ok(())
    }

    pub(in crate::engine) fn failed(&mut self, call: Call, error: &Error, now: Instant) {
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
                    self.write_size.failed(changes.list.len());
                    self.window.unwritten.restore(changes, now);
                }
            }
            Call::Fresh(read) | Call::Due(read) => self.read_size.failed(read.rows),
            // The sweep covers these keys, and keeps their list from growing.
            Call::Unblock(Scope::Keys(_)) => self.agenda.hurry(Turn::Sweep, now),
            Call::Unblock(Scope::Shards(_)) | Call::Recheck(_) | Call::CheckDrained => {}
        }
    }

    fn end(&mut self, call: &Call) -> Turn {
        self.calling &= matches!(call, Call::SettleAside(_));
        call.turn()
    }

    fn admit_fresh(&mut self, rows: Vec<Row>, now: Instant) {
        (self.fresh_rows_wait, self.has_read) = (!rows.is_empty(), true);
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

    /// When the window is full, parks the lanes that are going nowhere, so that other keys flow.
    fn relieve(&mut self, now: Instant) {
        if now < self.next_relief || self.room_for_due().is_some() {
            return;
        }
        let (since, free, share) = (stuck_since(now), self.budget.free_to_send(), self.rows_per_key());
        let crowded = self.room().is_none();
        let in_the_way = |lane: &Lane| {
            let Some(front) = lane.slots.front().filter(|_| crowded || lane.from_due) else { return false };
            let stuck = match lane.front {
                Front::InFlight(sent, slots) => sent < since && lane.slots.len() > slots,
                _ => self.topics.is_stuck(front.topic(), free, since),
            };
            let hot = || {
                let behind = lane.slots.iter().skip(lane.in_flight().max(1));
                behind.len() >= share
                    || behind.map(|slot| slot.bytes).sum::<usize>() > self.budget.usual.bytes / 4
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

    pub(super) fn room(&self) -> Option<Load> {
        self.budget.worth_reading(self.budget.capacity().minus(self.window.load()))
    }

    /// Due rows get at most half the window while fresh rows wait, or where they may have to queue.
    fn room_for_due(&self) -> Option<Load> {
        let kept = if self.fresh_rows_wait || self.profile.retries_in_flight.is_some() {
            self.budget.usual.fraction(2)
        } else {
            Load::default()
        };
        let allowance = self.budget.capacity().minus(kept);
        self.budget.worth_reading(self.room()?.min(allowance.minus(self.window.due_load())))
    }

    fn read_within(&self, room: Load) -> Read {
        let bytes = room.bytes.min(self.read_size.share_of(self.options.window_bytes));
        let read = Read::new(self.active, room.rows.min(self.read_size.rows()));
        Read { bytes, rows_per_key: self.rows_per_key(), ..read }
    }
}
