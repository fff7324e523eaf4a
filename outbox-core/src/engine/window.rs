//! The rows in memory, in one lane for each key.
//!
//! Two rules keep a key in order. A lane has one send at a time, from its front. And no row is
//! parked unless the fresh rows before it are parked first.

use std::collections::{HashSet, VecDeque};

use tokio::time::Instant;

use super::hash_map::HashMap;
use super::load::Load;
use super::sink::Delivery;
use super::unwritten::{Changes, Origin, Unwritten};
use crate::attempt::Attempt;
use crate::store::{Change, Key, Row, RowId, RowRef, Shards};
use crate::{Event, limits};

pub(super) type LaneId = u64;

pub(super) struct Slot {
    pub reference: RowRef,
    pub delivery: Delivery,
    /// Why the row cannot be read. Its event then has no more than an id and a topic.
    pub fault: Option<String>,
    pub bytes: usize,
    pub read_at: Instant,
    pub age_when_read: std::time::Duration,
    /// No parking of it is written or queued.
    fresh: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Front {
    Idle,
    /// The row waits in its topic's queue, under this ticket.
    Waiting(u64),
    /// Sent at this time, with this many slots: one, or a run.
    InFlight(Instant, usize),
    /// The row before it was skipped as dead. Until that is written, another relay could still send that row.
    AwaitsWrite,
}

impl Slot {
    fn new(row: Row, header: Option<&(String, String)>, fresh: bool, now: Instant) -> Self {
        let key = row.order_key.as_ref().map_or(&[][..], Key::as_bytes);
        let check = |event: &Event| event.check_limits().and_then(|()| limits::check_text("order key", key));
        let (mut event, fault) = match row.event {
            Ok(event) => match check(&event) {
                Ok(()) => (event, None),
                Err(fault) => (Event::new(event.id(), event.topic()), Some(fault)),
            },
            Err(fault) => (row.remains.unwrap_or_else(|| Event::new("", "")), Some(fault)),
        };
        if let Some((name, value)) = header {
            event = event.with_header(name, value);
        }
        let attempt = Attempt::new(row.attempts.saturating_add(1), row.order_key.clone());
        let delivery = Delivery {
            event: event.in_attempt(Attempt { step: row.step, ..attempt }),
            key: row.order_key,
            attempts: row.attempts,
            is_retry: row.reference.version > 0,
            unfinished_runs: row.unfinished_runs,
        };
        let bytes = delivery.event.size();
        Self { reference: row.reference, delivery, fault, bytes, read_at: now, age_when_read: row.age, fresh }
    }

    pub(super) fn topic(&self) -> &str {
        self.delivery.event.topic()
    }
}

pub(super) struct Lane {
    key: Option<Key>,
    pub shard: u8,
    pub slots: VecDeque<Slot>,
    pub front: Front,
    /// The key has held rows, or will once our changes are written. No fresh row may join.
    pub held: bool,
    /// The lane's rows came from `due`.
    pub from_due: bool,
    /// The last of its rows died. The next may die too, so it is not worth building a run.
    pub last_died: bool,
    unwritten: usize,
}

impl Lane {
    /// How many of its first slots are in flight.
    pub(super) fn in_flight(&self) -> usize {
        if let Front::InFlight(_, slots) = self.front { slots } else { 0 }
    }

    /// The first rows, as far as they are sound, on one topic and within `room`.
    pub(super) fn run(&self, topic: &str, room: Load) -> Vec<Delivery> {
        let mut load = Load::default();
        let run = self.slots.iter().take_while(|slot| {
            load.add(slot.bytes);
            slot.fault.is_none() && !slot.delivery.is_doubtful() && slot.topic() == topic && room.covers(load)
        });
        run.map(|slot| slot.delivery.clone()).collect()
    }
}

#[derive(Default)]
pub(super) struct Window {
    lanes: HashMap<LaneId, Lane>,
    by_key: HashMap<Key, LaneId>,
    last_lane: LaneId,
    loads: Loads,
    pub unwritten: Unwritten,
    /// Keys whose first held row may now lack a due time.
    pub to_unblock: Vec<Key>,
    /// A name and a value that every event gets.
    header: Option<(String, String)>,
}

/// The slots in memory, by the read that they came from.
#[derive(Default)]
struct Loads {
    fresh: Load,
    due: Load,
}

impl Loads {
    fn of(&mut self, lane: &Lane) -> &mut Load {
        if lane.from_due { &mut self.due } else { &mut self.fresh }
    }
}

impl Window {
    pub(super) fn new(header: Option<(String, String)>) -> Self {
        Self { header, ..Self::default() }
    }

    pub(super) fn lane(&self, id: LaneId) -> Option<&Lane> {
        self.lanes.get(&id)
    }

    pub(super) fn lane_mut(&mut self, id: LaneId) -> Option<&mut Lane> {
        self.lanes.get_mut(&id)
    }

    pub(super) fn lanes_where(&self, wanted: impl Fn(&Lane) -> bool) -> Vec<LaneId> {
        self.lanes.iter().filter(|(_, lane)| wanted(lane)).map(|(&id, _)| id).collect()
    }

    pub(super) fn has_key(&self, key: &Key) -> bool {
        self.by_key.contains_key(key)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub(super) fn load(&self) -> Load {
        self.loads.fresh.plus(self.loads.due).plus(Load { rows: self.unwritten.len(), bytes: 0 })
    }

    /// Sums the sends that began before `since` and are still in flight.
    pub(super) fn sent_before(&self, since: Instant) -> Load {
        let old =
            self.lanes.values().filter(|lane| matches!(lane.front, Front::InFlight(at, _) if at < since));
        let mut load = Load::default();
        old.flat_map(|lane| lane.slots.range(..lane.in_flight())).for_each(|slot| load.add(slot.bytes));
        load
    }

    pub(super) fn due_load(&self) -> Load {
        self.loads.due
    }

    pub(super) fn busy_shards(&self) -> Shards {
        self.lanes.values().map(|lane| lane.shard).collect()
    }

    /// Lists the rows in memory that `fresh` would return again.
    pub(super) fn fresh_ids(&self) -> Vec<RowId> {
        let slots = self.lanes.values().flat_map(|lane| &lane.slots).filter(|slot| slot.fresh);
        self.with_unwritten(slots)
    }

    /// Lists the rows that `due` could take for the first held row of a key that is in memory.
    pub(super) fn held_ids(&self) -> Vec<RowId> {
        self.with_unwritten(
            self.lanes.values().filter(|lane| lane.held).filter_map(|lane| lane.slots.front()),
        )
    }

    fn with_unwritten<'a>(&'a self, slots: impl Iterator<Item = &'a Slot>) -> Vec<RowId> {
        slots.map(|slot| slot.reference.id).chain(self.unwritten.ids()).collect()
    }

    /// The lane of the row's key, opened if need be.
    pub(super) fn lane_for(&mut self, row: &Row, from_due: bool) -> LaneId {
        if let Some(&id) = row.order_key.as_ref().and_then(|key| self.by_key.get(key)) {
            return id;
        }
        self.last_lane += 1;
        let lane = Lane {
            key: row.order_key.clone(),
            shard: row.shard,
            slots: VecDeque::with_capacity(1),
            front: Front::Idle,
            held: from_due,
            from_due,
            last_died: false,
            unwritten: 0,
        };
        self.lanes.insert(self.last_lane, lane);
        if let Some(key) = &row.order_key {
            self.by_key.insert(key.clone(), self.last_lane);
        }
        self.last_lane
    }

    pub(super) fn push(&mut self, id: LaneId, mut row: Row, now: Instant) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        // A lane's rows share one copy of its key, which stays in the processor's cache.
        row.order_key.clone_from(&lane.key);
        let slot = Slot::new(row, self.header.as_ref(), !lane.from_due, now);
        self.loads.of(lane).add(slot.bytes);
        lane.slots.push_back(slot);
    }

    /// Takes the front of a lane, to record what became of it with [`finish`](Self::finish).
    pub(super) fn pop(&mut self, id: LaneId) -> Option<Slot> {
        let lane = self.lanes.get_mut(&id)?;
        let slot = lane.slots.pop_front()?;
        lane.front = Front::Idle;
        self.loads.of(lane).remove(slot.bytes);
        Some(slot)
    }

    /// The lane keeps its rows unless the key is now held. Reading them again after each death of a long backlog
    /// would cost far more than sending them.
    pub(super) fn finish(&mut self, id: LaneId, slot: &Slot, change: Change, has_expired: bool) {
        let is_published = change == Change::Published;
        let is_skipped = matches!(change, Change::Dead { hold: false, .. });
        self.record(Origin { lane: id, parks: slot.fresh && !is_published }, slot.reference, change);
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        lane.last_died = is_skipped;
        if !is_published && !is_skipped {
            self.park_slots(id, false);
            self.unload(id);
        } else if is_skipped && !has_expired {
            lane.front = Front::AwaitsWrite;
        }
    }

    /// The rows that have been in memory since before `since`, and are not in flight.
    pub(super) fn waiting_since(&self, since: Instant) -> Vec<RowId> {
        let waiting = self.lanes.values().flat_map(|lane| lane.slots.range(lane.in_flight()..));
        waiting.filter(|slot| slot.read_at < since).map(|slot| slot.reference.id).collect()
    }

    /// Forgets these rows, unless they are in flight. Returns their lanes, which may have a new front.
    pub(super) fn forget_rows(&mut self, rows: &HashSet<RowId>) -> Vec<LaneId> {
        let is_forgotten = |slot: &Slot| rows.contains(&slot.reference.id);
        let affected = self.lanes_where(|lane| lane.slots.iter().any(is_forgotten));
        for id in &affected {
            let Some(lane) = self.lanes.get_mut(id) else { continue };
            if matches!(lane.front, Front::Waiting(_)) {
                lane.front = Front::Idle;
            }
            for slot in lane.slots.split_off(lane.in_flight()) {
                if is_forgotten(&slot) {
                    self.loads.of(lane).remove(slot.bytes);
                } else {
                    lane.slots.push_back(slot);
                }
            }
            self.close_if_done(*id);
        }
        affected
    }

    /// Parks a fresh row that cannot join its lane, after the rows that are in it. Those still go
    /// out from memory.
    pub(super) fn park_newcomer(&mut self, id: LaneId, reference: RowRef, due: bool) {
        self.park_slots(id, false);
        self.record(Origin { lane: id, parks: true }, reference, Change::Park { due });
    }

    /// Moves a lane out of memory and into the store, from where `due` will bring it back.
    pub(super) fn spill(&mut self, id: LaneId) {
        self.park_slots(id, true);
        self.unload(id);
    }

    /// Forgets the rows that are not in flight, outside `keep`. They stay in the store as they are.
    pub(super) fn forget_outside(&mut self, keep: Shards) {
        for id in self.lanes_where(|lane| !keep.contains(lane.shard)) {
            self.unload(id);
        }
    }

    fn park_slots(&mut self, id: LaneId, first_is_due: bool) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        let mut due = first_is_due && !lane.held;
        lane.held = true;
        for slot in lane.slots.iter_mut().filter(|slot| slot.fresh) {
            slot.fresh = false;
            lane.unwritten += 1;
            let park = Change::Park { due: std::mem::take(&mut due) };
            self.unwritten.push(slot.reference, park, Origin { lane: id, parks: true });
        }
    }

    fn record(&mut self, origin: Origin, reference: RowRef, change: Change) {
        let Some(lane) = self.lanes.get_mut(&origin.lane) else { return };
        lane.unwritten += 1;
        self.unwritten.push(reference, change, origin);
    }

    pub(super) fn unload(&mut self, id: LaneId) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        let in_flight = lane.in_flight();
        let load = self.loads.of(lane);
        for slot in lane.slots.drain(in_flight..) {
            load.remove(slot.bytes);
        }
        if in_flight == 0 {
            lane.front = Front::Idle;
        }
        self.close_if_done(id);
    }

    /// Returns the lanes that were waiting for these changes.
    pub(super) fn written(&mut self, changes: &Changes) -> Vec<LaneId> {
        let mut released = Vec::new();
        self.unwritten.written(changes);
        for &Origin { lane: id, .. } in &changes.origins {
            if let Some(lane) = self.lanes.get_mut(&id) {
                lane.unwritten -= 1;
                if lane.unwritten == 0 && lane.front == Front::AwaitsWrite {
                    lane.front = Front::Idle;
                    released.push(id);
                }
            }
            self.close_if_done(id);
        }
        released
    }

    /// A lane outlives its rows until its changes are written, because until then the store would
    /// say that its key is not held.
    fn close_if_done(&mut self, id: LaneId) {
        let done = self.lanes.get(&id).is_some_and(|lane| lane.slots.is_empty() && lane.unwritten == 0);
        if done && let Some(Lane { key: Some(key), held, .. }) = self.lanes.remove(&id) {
            self.by_key.remove(&key);
            if held {
                self.to_unblock.push(key);
            }
        }
    }
}
