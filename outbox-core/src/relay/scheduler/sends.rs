//! Which events to send next, and what to do with their outcomes.

use tokio::time::Instant;

use super::Scheduler;
use crate::relay::agenda::Turn;
use crate::relay::budget::PATIENCE;
use crate::relay::topics::Topics;
use crate::relay::window::{Front, LaneId, Load, Slot};
use crate::store::Change;
use crate::{Event, PublishError};

/// What to send. No key is in it twice.
#[derive(Default)]
pub(in crate::relay) struct Sends {
    pub batch: Vec<(LaneId, Event)>,
    pub runs: Vec<(LaneId, Vec<Event>)>,
}

impl Scheduler<'_> {
    /// Queues an idle lane on the topic of its front.
    pub(super) fn offer(&mut self, id: LaneId, now: Instant) {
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
    pub(in crate::relay) fn next_sends(&mut self, now: Instant) -> Sends {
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
                if topic.takes_runs() && !lane.last_died && lane.slots.len() >= hot {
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
    pub(in crate::relay) fn published(
        &mut self,
        id: LaneId,
        outcome: Result<usize, PublishError>,
        now: Instant,
    ) {
        let Some(lane) = self.window.lane(id) else { return };
        let (sent, shard) = (lane.in_flight(), lane.shard);
        let Some(Ok(event)) = lane.slots.front().map(|slot| &slot.event) else { return };
        let Some(topic) = self.topics.by_name.get_mut(event.topic()) else { return };
        for slot in lane.slots.range(..sent) {
            self.retries_in_flight -= usize::from(slot.is_doubtful());
            topic.returned(slot.bytes, outcome.is_ok(), &mut self.topics.shared, now);
            self.budget.in_flight.remove(slot.bytes);
        }
        if let Some(outage) = outcome.as_ref().err().filter(|error| error.is_outage()) {
            if topic.unanswered(event.id(), outage, now) {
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

    /// Records what became of the front of a lane.
    fn conclude(&mut self, id: LaneId, outcome: Result<(), PublishError>, now: Instant) {
        let Some(slot) = self.window.pop(id) else { return };
        let event = slot.event.as_ref().ok().or(slot.remains.as_ref());
        let change = match &outcome {
            Ok(()) => Change::Published,
            Err(error) => self.settings.verdict(error, slot.attempts, slot.reference.version),
        };
        match &outcome {
            Ok(()) => self.telemetry.published(event, slot.age_when_read + (now - slot.read_at)),
            Err(error) => self.telemetry.failed(event, error, matches!(change, Change::Dead { .. }), now),
        }
        self.window.finish(id, &slot, change, outcome.is_err_and(|error| error.is_expiry()));
    }
}
