//! Which rows to send next, and what to do with their outcomes.

use tokio::time::Instant;

use super::state::Scheduler;
use crate::PublishError;
use crate::engine::agenda::Turn;
use crate::engine::budget::PATIENCE;
use crate::engine::load::Load;
use crate::engine::sending::{Outcome, PlannedSend};
use crate::engine::topics::Topics;
use crate::engine::window::{Front, LaneId};
use crate::publisher::FailureKind;
use crate::store::Change;

impl Scheduler<'_> {
    /// Queues an idle lane on the topic of its front.
    pub(super) fn offer(&mut self, id: LaneId, now: Instant) {
        let Some(lane) = self.window.lane_mut(id).filter(|lane| lane.front == Front::Idle) else { return };
        let Some(front) = lane.slots.front() else { return };
        self.last_ticket += 1;
        self.topics.enqueue(front.topic(), (id, self.last_ticket), &self.limits, now);
        lane.front = Front::Waiting(self.last_ticket);
    }

    /// Chooses what to send now. No key is in the result twice.
    pub(in crate::engine) fn next_sends(&mut self, now: Instant) -> Vec<PlannedSend> {
        let shortest_run = self.profile.shortest_run.unwrap_or(self.rows_per_key() / 2);
        let mut batch_lanes = Vec::new();
        let mut batch = Vec::new();
        let mut planned_sends = Vec::new();
        let Topics { by_name, paused_by_operator, shared } = &mut self.topics;
        // Topics that share a limit take turns at it, and each gets one place before any gets a second.
        let mut topics: Vec<_> = by_name.iter_mut().filter(|(_, topic)| topic.has_waiting()).collect();
        topics.sort_unstable_by_key(|(_, topic)| topic.last_used);
        for is_first_round in [true, false] {
            for (name, topic) in &mut topics {
                let paused = paused_by_operator.contains(name);
                while !is_first_round || topic.in_flight.rows == 0 {
                    let closed = paused || topic.is_closed(now);
                    if !closed && !topic.has_room(self.budget.free_to_send(), shared) {
                        break;
                    }
                    let may_retry = closed
                        || self.profile.retries_in_flight.is_none_or(|most| self.retries_in_flight < most);
                    let next =
                        topic.retries.pop_front_if(|_| may_retry).or_else(|| topic.waiting.pop_front());
                    let Some((id, ticket)) = next else { break };
                    let waiting =
                        self.window.lane_mut(id).filter(|lane| lane.front == Front::Waiting(ticket));
                    let Some(lane) = waiting else { continue };
                    let front =
                        lane.slots.front().filter(|slot| !closed && !self.budget.is_too_large(slot.bytes));
                    let Some(slot) = front else {
                        if !closed {
                            topic.unread_until = now + PATIENCE;
                        }
                        self.window.spill(id);
                        continue;
                    };
                    if slot.delivery.is_doubtful() && !may_retry {
                        topic.retries.push_back((id, ticket));
                        continue;
                    }
                    self.retries_in_flight += usize::from(slot.delivery.is_doubtful());
                    let mut run = Vec::new();
                    if topic.takes_runs() && !lane.last_died && lane.slots.len() >= shortest_run {
                        let share = self.budget.usual.fraction(4);
                        run = lane.run(name, Load { rows: share.rows.min(topic.limits.run), ..share });
                    }
                    let slots = run.len().max(1);
                    if let Some(fault) = &slot.fault {
                        let error = PublishError::of_kind(FailureKind::Unreadable, fault.as_str());
                        planned_sends.push(PlannedSend::Unreadable(id, slot.delivery.event.clone(), error));
                    } else if slots == 1 {
                        batch_lanes.push(id);
                        batch.push(slot.delivery.clone());
                    } else {
                        planned_sends.push(PlannedSend::Run(id, run));
                    }
                    lane.front = Front::InFlight(now, slots);
                    for slot in lane.slots.range(..slots) {
                        topic.sent(slot.bytes, shared, now);
                        self.budget.in_flight.add(slot.bytes);
                    }
                }
            }
        }
        if !batch.is_empty() {
            planned_sends.insert(0, PlannedSend::Batch(batch_lanes, batch));
        }
        planned_sends
    }

    /// A lane's send has ended.
    pub(in crate::engine) fn published(&mut self, id: LaneId, outcome: Outcome, now: Instant) {
        let Some(lane) = self.window.lane(id) else { return };
        let sent = lane.in_flight();
        let shard = lane.shard;
        let Some(event) = lane.slots.front().map(|slot| &slot.delivery.event) else { return };
        let Some(topic) = self.topics.by_name.get_mut(event.topic()) else { return };
        let acknowledged = outcome.as_ref().map_or(0, |&count| count.min(sent));
        for slot in lane.slots.range(..sent) {
            self.retries_in_flight -= usize::from(slot.delivery.is_doubtful());
            topic.returned(slot.bytes, outcome.is_ok(), &mut self.topics.shared, now);
            self.budget.in_flight.remove(slot.bytes);
        }
        // The layers will run again for these, and may decide otherwise.
        for slot in lane.slots.range(acknowledged..sent) {
            slot.delivery.event.take_diversion();
        }
        if let Some(outage) = outcome.as_ref().err().filter(|error| error.is_outage() && self.options.retries)
        {
            if topic.unanswered(event.id(), outage, now) {
                self.telemetry.paused(event.topic(), now);
            }
        } else if !outcome.as_ref().is_err_and(PublishError::is_deferral) && topic.answered() {
            self.telemetry.resumed(event.topic(), now);
            self.agenda.hurry(Turn::Due, now);
        }
        match outcome {
            Ok(_) => (0..acknowledged).for_each(|_| self.acknowledged(id, now)),
            Err(error) => self.refused(id, &error, now),
        }
        if sent > 1 && !self.active.contains(shard) {
            // The rest of the run is for the shard's next owner.
            self.window.unload(id);
            self.read_is_stale = true;
        }
        self.offer(id, now);
    }

    /// Records that the front of a lane is done.
    fn acknowledged(&mut self, id: LaneId, now: Instant) {
        let Some(slot) = self.window.pop(id) else { return };
        let event = &slot.delivery.event;
        self.telemetry.published(event, event.take_diversion(), slot.age_when_read + (now - slot.read_at));
        self.window.finish(id, &slot, Change::Published, false);
    }

    /// Records that the front of a lane has failed.
    fn refused(&mut self, id: LaneId, error: &PublishError, now: Instant) {
        let Some(slot) = self.window.pop(id) else { return };
        let change = self.options.verdict(error, slot.delivery.attempts, slot.reference.version);
        if !error.is_deferral() {
            self.telemetry.failed(&slot.delivery.event, error, matches!(change, Change::Dead { .. }), now);
        }
        self.window.finish(id, &slot, change, error.is_expiry());
    }
}
