//! The backlog's gauges, of one outbox or of a set's together.

use std::time::{SystemTime, UNIX_EPOCH};

use metrics::{Label, gauge};

use crate::admin::{Backlog, SlotStatus, Status};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    backlog: Backlog,
    problems: usize,
    gaps: u64,
    slot: Option<Slot>,
    taken: SystemTime,
}

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    lag_bytes: u64,
    retained_bytes: u64,
    is_unread: bool,
}

impl Sample {
    pub(crate) fn empty() -> Self {
        Self::new(&Status::default(), None)
    }

    /// A gauge cannot be removed, so those of a slot that has gone since the `last` are set to zero.
    pub(crate) fn new(status: &Status, last: Option<Self>) -> Self {
        let slot = |slot: &SlotStatus| Slot {
            lag_bytes: slot.lag_bytes,
            retained_bytes: slot.retained_bytes,
            is_unread: !slot.active,
        };
        let gone = last.and_then(|last| last.slot).map(|_| Slot::default());
        let slot = status.slot.as_ref().map(slot).or(gone);
        Self {
            backlog: status.backlog,
            problems: status.problems.len(),
            gaps: status.gaps,
            slot,
            taken: SystemTime::now(),
        }
    }

    /// Counts add up. Of the rest it takes the worse.
    pub(crate) fn plus(self, other: Self) -> Self {
        let mut backlog = self.backlog;
        backlog += other.backlog;
        let slot = self.slot.into_iter().chain(other.slot).reduce(|a, b| Slot {
            lag_bytes: a.lag_bytes.max(b.lag_bytes),
            retained_bytes: a.retained_bytes.max(b.retained_bytes),
            is_unread: a.is_unread || b.is_unread,
        });
        Self {
            backlog,
            problems: self.problems + other.problems,
            gaps: self.gaps + other.gaps,
            slot,
            taken: self.taken.min(other.taken),
        }
    }

    pub(crate) fn record(&self, labels: &[Label]) {
        let set = |metric: &'static str, value: f64| gauge!(metric, labels.to_vec()).set(value);
        set("outbox_oldest_pending_seconds", self.backlog.oldest_pending_seconds);
        set("outbox_pending", self.backlog.pending as f64);
        set("outbox_held", self.backlog.held as f64);
        set("outbox_early", self.backlog.early as f64);
        set("outbox_scheduled", self.backlog.scheduled as f64);
        set("outbox_dead", self.backlog.dead as f64);
        set("outbox_problems", self.problems as f64);
        set("outbox_gaps", self.gaps as f64);
        if let Some(slot) = self.slot {
            set("outbox_slot_lag_bytes", slot.lag_bytes as f64);
            set("outbox_slot_retained_bytes", slot.retained_bytes as f64);
            set("outbox_slot_unread", slot.is_unread.into());
        }
        set(
            "outbox_sampled_timestamp_seconds",
            self.taken.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
        );
    }
}
