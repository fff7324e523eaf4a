//! How far one source has got, as a time: all that its broker held by then is stored.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::consumer::arrival::storable;
use crate::consumer::position::Position;
use crate::link::{self, encode_topic};

const MOST_SURVEYS: usize = 16;
/// A queue's end is noted at most this often within one grace period.
const ENDS_PER_GRACE: u32 = 32;
/// SQS hides a message for at least half of this.
const SHORTEST_GRACE: Duration = Duration::from_secs(6);

/// How long a predecessor may take to come after its source seems to have caught up.
#[derive(Clone, Copy, Debug)]
pub(in crate::consumer) struct Grace {
    pub of_logs: Duration,
    pub of_queues: Duration,
}

impl Grace {
    /// A process that loses its database keeps a queue's messages for a lease, and they stay hidden for another.
    pub(in crate::consumer) fn new(chosen: Option<Duration>, lease: Duration) -> Self {
        Self {
            of_logs: chosen.unwrap_or_default(),
            of_queues: chosen.unwrap_or(lease.saturating_mul(2).max(SHORTEST_GRACE)),
        }
    }
}

/// What a stream's stored position must reach for all that the stream holds now to be stored.
#[derive(Clone, Copy)]
pub(in crate::consumer) enum Goal {
    /// This offset.
    Log(u64),
    /// This many [`Position::ends_seen`].
    Queue(u64),
}

/// The receiver writes to it, and the sweep reads it.
pub(in crate::consumer) struct Progress {
    /// What the source names, as links spell it.
    pub(super) names: Vec<String>,
    grace: Grace,
    is_awaited: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    began: Option<Began>,
    /// For a source with streams, where those have ended, the oldest first.
    surveys: VecDeque<Survey>,
    /// For any other, when it has found its queue's end since it last stalled.
    ends: VecDeque<Instant>,
    caught_up: Option<Instant>,
}

#[derive(Clone, Copy)]
pub(super) struct Began {
    pub at: i64,
    pub at_latest: bool,
}

struct Survey {
    at: Instant,
    goals: Vec<(String, Goal)>,
}

/// A source's progress at one time.
pub(super) struct Standing {
    pub caught_up: Option<Instant>,
    /// Whether no message is absent between the earliest that it has read and the latest.
    pub is_unbroken: bool,
}

impl Progress {
    pub(in crate::consumer) fn new(topics: &[String], grace: Grace) -> Self {
        let names = topics.iter().map(|topic| encode_topic(topic).into_owned()).collect();
        Self { names, grace, is_awaited: false.into(), state: Mutex::default() }
    }

    /// Whether an early event waits, so that it is worth storing where a queue ends.
    pub(in crate::consumer) fn is_awaited(&self) -> bool {
        self.is_awaited.load(Relaxed)
    }

    pub(super) fn set_awaited(&self, is_awaited: bool) {
        self.is_awaited.store(is_awaited, Relaxed);
    }

    pub(super) fn began(&self) -> Option<Began> {
        self.state.lock().began
    }

    /// The source has been getting every message since `time`.
    pub(in crate::consumer) fn note_reading(&self, time: SystemTime, at_latest: bool) {
        self.state.lock().began.get_or_insert(Began { at: link::micros(time), at_latest });
    }

    /// Every stream has answered a survey that began `at` this time.
    pub(in crate::consumer) fn note_survey(&self, at: Instant, goals: Vec<(String, Goal)>) {
        let surveys = &mut self.state.lock().surveys;
        // The oldest stays, so that a consumer that lags reaches one.
        if surveys.len() == MOST_SURVEYS {
            surveys.remove(1);
        }
        surveys.push_back(Survey { at, goals });
    }

    /// A receive that began `at` this time has found the queue's end. Another process may have had messages then, so it
    /// counts once the end has been found again after the grace period.
    pub(in crate::consumer) fn note_end(&self, at: Instant) {
        let State { ends, caught_up, .. } = &mut *self.state.lock();
        if ends.back().is_none_or(|&last| at - last >= self.grace.of_queues / ENDS_PER_GRACE) {
            ends.push_back(at);
        }
        while let Some(end) = ends.pop_front_if(|end| at - *end >= self.grace.of_queues) {
            *caught_up = Some(end);
        }
    }

    /// The source has failed or has had to wait, and so may the other processes, with messages in hand.
    pub(in crate::consumer) fn note_stall(&self) {
        self.state.lock().ends.clear();
    }

    /// It goes by the positions that the database has now, which a restore or a rewind can have taken back.
    pub(super) fn standing(&self, positions: &BTreeMap<String, String>) -> Standing {
        let State { surveys, caught_up, .. } = &mut *self.state.lock();
        let Some(latest) = surveys.back() else {
            return Standing { caught_up: *caught_up, is_unbroken: true };
        };
        let decoded = |(name, _): &(String, Goal)| {
            Some((name.clone(), Position::decode(positions.get(&storable(name.as_bytes()))?)?))
        };
        let positions = BTreeMap::from_iter(latest.goals.iter().filter_map(decoded));
        let has_queues = latest.goals.iter().any(|(_, goal)| matches!(goal, Goal::Queue(_)));
        let grace = if has_queues { self.grace.of_queues } else { self.grace.of_logs };

        let is_reached =
            |(name, goal): &(String, Goal)| positions.get(name).is_some_and(|it| goal.is_reached_by(it));
        let reached = surveys.iter().rposition(|survey| survey.goals.iter().all(is_reached));
        surveys.drain(..reached.unwrap_or(0));
        Standing {
            caught_up: reached.and_then(|_| surveys.front()?.at.checked_sub(grace)),
            is_unbroken: positions.values().all(|position| !position.has_holes),
        }
    }
}

impl Goal {
    fn is_reached_by(self, position: &Position) -> bool {
        match self {
            Self::Log(end) => {
                let is_being_read = !position.is_stopped && position.rewind.is_none();
                is_being_read && position.next.as_ref().is_some_and(|next| next.number >= end)
            }
            Self::Queue(ends) => position.ends_seen >= ends,
        }
    }
}
