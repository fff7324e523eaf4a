//! What each topic may have in flight, and whether it is paused.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::hash_map::HashMap;
use super::load::Load;
use super::window::LaneId;
use crate::PublishError;
use crate::admin::Stall;
use crate::backoff::Backoff;
use crate::publisher::{Limits, SharedLimit};

/// This many keys in a row find the broker unavailable, and the topic pauses.
const KEYS_TO_PAUSE: usize = 3;
const PROBE_BACKOFF: Backoff = Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(2) };
/// A topic that has had nothing to send for this long is forgotten, with its failures.
const MEMORY: Duration = Duration::from_secs(10);
/// Operators hear of a topic whose sends have had no answer for this long.
const SILENCE: Duration = Duration::from_secs(5);

pub(super) struct Topic {
    /// Lanes whose front is on this topic, each with its ticket. A lane may have left since.
    pub waiting: VecDeque<(LaneId, u64)>,
    /// The lanes that came to the front of the queue while too many retries were in flight.
    pub retries: VecDeque<(LaneId, u64)>,
    pub in_flight: Load,
    /// The last acknowledgement, or the start of the work since.
    last_progress: Instant,
    pub last_used: Instant,
    /// The topic's due rows are not read before this time, because the first was too large for the room that is left.
    pub unread_until: Instant,
    /// The last events that found the broker unavailable. Events in a row are of different keys.
    unavailable: Vec<String>,
    /// How many sends have failed, in any way, since the last acknowledgement.
    failures_in_a_row: usize,
    /// The error of the last send that found the topic unavailable.
    outage: Option<String>,
    /// A topic has a probe while its circuit breaker is open.
    probe: Option<Probe>,
    pub limits: Limits,
}

/// Single messages try a topic that is paused.
#[derive(Clone, Copy)]
struct Probe {
    next_at: Instant,
    sent: u32,
}

/// How many messages are in flight under each shared limit.
type Shared = HashMap<SharedLimit, usize>;

impl Topic {
    /// A topic gets no more of the window than it leaves `free`, so one that hangs cannot fill it.
    pub(super) fn has_room(&self, free: Load, shared: &Shared) -> bool {
        let Load { rows, bytes } = self.in_flight;
        let all = self.limits.shared.and_then(|limit| shared.get(&limit)).copied().unwrap_or(0);
        self.limits.admits(rows, all) && (rows == 0 || (rows < free.rows && bytes < free.bytes))
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty() || !self.retries.is_empty()
    }

    /// Whether it is paused, and it is not yet time to probe it.
    pub(super) fn is_closed(&self, now: Instant) -> bool {
        self.probe.is_some_and(|probe| now < probe.next_at)
    }

    /// A probe goes alone.
    pub(super) fn takes_runs(&self) -> bool {
        self.limits.run > 1 && self.probe.is_none()
    }

    fn is_stuck(&self, free: Load, shared: &Shared, since: Instant) -> bool {
        !self.has_room(free, shared) && self.last_progress < since
    }

    pub(super) fn sent(&mut self, bytes: usize, shared: &mut Shared, now: Instant) {
        if let Some(limit) = self.limits.shared {
            *shared.entry(limit).or_default() += 1;
        }
        if self.in_flight.rows == 0 && now > self.last_used {
            self.last_progress = now;
        }
        self.in_flight.add(bytes);
        self.last_used = now;
        if let Some(probe) = &mut self.probe {
            probe.sent = probe.sent.saturating_add(1);
            probe.next_at = now + PROBE_BACKOFF.after(probe.sent);
        }
    }

    pub(super) fn returned(&mut self, bytes: usize, acknowledged: bool, shared: &mut Shared, now: Instant) {
        if let Some(count) = self.limits.shared.and_then(|limit| shared.get_mut(&limit)) {
            *count -= 1;
        }
        self.in_flight.remove(bytes);
        self.last_used = now;
        if acknowledged {
            self.last_progress = now;
            self.failures_in_a_row = 0;
        } else {
            self.failures_in_a_row += 1;
        }
    }

    /// The broker answered. Returns whether that ends a pause.
    pub(super) fn answered(&mut self) -> bool {
        self.unavailable.clear();
        self.outage = None;
        self.probe.take().is_some()
    }

    /// The broker did not answer. Returns whether that starts a pause.
    pub(super) fn unanswered(&mut self, event_id: &str, error: &PublishError, now: Instant) -> bool {
        self.outage = Some(error.to_string());
        if self.probe.is_some() || self.unavailable.iter().any(|id| id == event_id) {
            return false;
        }
        self.unavailable.push(event_id.to_owned());
        if self.unavailable.len() >= KEYS_TO_PAUSE {
            self.probe = Some(Probe { next_at: now + PROBE_BACKOFF.first, sent: 0 });
        }
        self.probe.is_some()
    }
}

#[derive(Default)]
pub(super) struct Topics {
    pub by_name: HashMap<String, Topic>,
    pub paused_by_operator: Vec<String>,
    pub shared: Shared,
}

impl Topics {
    pub(super) fn enqueue(
        &mut self,
        name: &str,
        entry: (LaneId, u64),
        limits: impl FnOnce(&str) -> Limits,
        now: Instant,
    ) {
        if let Some(topic) = self.by_name.get_mut(name) {
            return topic.waiting.push_back(entry);
        }
        let topic = Topic {
            waiting: VecDeque::from([entry]),
            retries: VecDeque::new(),
            in_flight: Load::default(),
            last_progress: now,
            last_used: now,
            unread_until: now,
            unavailable: Vec::new(),
            failures_in_a_row: 0,
            outage: None,
            probe: None,
            limits: limits(name),
        };
        self.by_name.insert(name.to_owned(), topic);
    }

    pub(super) fn is_stuck(&self, name: &str, free: Load, since: Instant) -> bool {
        self.by_name.get(name).is_some_and(|topic| topic.is_stuck(free, &self.shared, since))
    }

    /// The topics whose rows there is no point in reading.
    pub(super) fn blocked(&self, free: Load, stuck_since: Instant, now: Instant) -> Vec<String> {
        let blocked = self.by_name.iter().filter(|(_, topic)| {
            topic.is_closed(now)
                || now < topic.unread_until
                || topic.is_stuck(free, &self.shared, stuck_since)
        });
        blocked.map(|(name, _)| name).chain(&self.paused_by_operator).cloned().collect()
    }

    pub(super) fn unavailable(&self) -> usize {
        self.by_name.values().filter(|topic| !topic.unavailable.is_empty()).count()
    }

    pub(super) fn broken_circuits(&self) -> impl Iterator<Item = &String> {
        self.by_name.iter().filter(|(_, topic)| topic.probe.is_some()).map(|(name, _)| name)
    }

    /// The topics that are paused by an outage, or whose sends all fail or time out.
    pub(super) fn failing(&self) -> impl Iterator<Item = &String> {
        let failing = self.by_name.iter().filter(|(_, topic)| topic.failures_in_a_row >= KEYS_TO_PAUSE);
        failing.map(|(name, _)| name)
    }

    pub(super) fn stall(&self, now: Instant) -> Option<Stall> {
        let is_silent = |topic: &Topic| topic.in_flight.rows > 0 && now >= topic.last_progress + SILENCE;
        let stalled = || self.by_name.iter().filter(|(_, topic)| topic.outage.is_some() || is_silent(topic));
        let (name, first) = stalled().min_by_key(|(name, _)| *name)?;
        Some(Stall { topic: name.clone(), topics: stalled().count(), error: first.outage.clone() })
    }

    pub(super) fn forget_idle(&mut self, now: Instant) {
        self.by_name.retain(|_, topic| {
            let remembered = !topic.unavailable.is_empty() && now < topic.last_used + MEMORY;
            remembered || now < topic.unread_until || topic.in_flight.rows > 0 || topic.has_waiting()
        });
        self.shared.retain(|_, count| *count > 0);
    }
}
