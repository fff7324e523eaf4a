//! Divides two windows among a group's engines, by what each has use for.
//!
//! A relay that has `n` parts may fill `n / 256` of its window. Those that want many get equal amounts, and as much
//! again stays free, so that a newcomer need not wait for sends that hang.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::group::{Group, Parts};
use super::load::Load;

const IN_A_WINDOW: usize = 256;
const ALL: usize = 2 * IN_A_WINDOW;
/// What a few messages take. Relays that have no more do not lower the others' amounts.
const FEW: usize = 8;
/// The smallest window that a relay's settings allow.
const LEAST: Load = Load { rows: 2, bytes: 1024 };
/// Parts that have not been used for this long are given back.
const REVIEW_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Share {
    group: Arc<Group>,
    window: Load,
    parts: usize,
    most_used: usize,
    next_review: Instant,
}

impl Share {
    pub(super) fn new(group: Arc<Group>, window: Load, now: Instant) -> Self {
        Self { group, window, parts: 0, most_used: 0, next_review: now }
    }

    /// How much a relay that has `held` in memory may hold. It keeps its room while it `is_reading` into that.
    pub(super) fn adjust(&mut self, held: Load, is_reading: bool, now: Instant) -> Load {
        let parts_of = |held: usize, all: usize| held.saturating_mul(IN_A_WINDOW).div_ceil(all);
        let used = parts_of(held.rows, self.window.rows).max(parts_of(held.bytes, self.window.bytes));
        if !is_reading && now >= self.next_review {
            (self.most_used, self.next_review) = (0, now + REVIEW_INTERVAL);
        }
        self.most_used = self.most_used.max(used);

        let all = &mut *self.group.parts.lock();
        let others = all.large - usize::from(self.parts > FEW);
        let wanted = self.most_used.saturating_mul(4).min(ALL / (others + 2));
        let kept = if is_reading { self.parts } else { used.min(self.parts) };
        let parts = wanted.min(self.parts + ALL - all.taken).max(kept);
        *all = Parts { taken: all.taken - self.parts + parts, large: others + usize::from(parts > FEW) };
        self.parts = parts;

        // With none it still gets one, so that every relay moves.
        let of = |all: usize, least: usize| {
            ((all as u64 * parts.max(1) as u64 / IN_A_WINDOW as u64) as usize).max(least)
        };
        Load { rows: of(self.window.rows, LEAST.rows), bytes: of(self.window.bytes, LEAST.bytes) }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let all = &mut *self.group.parts.lock();
        *all = Parts { taken: all.taken - self.parts, large: all.large - usize::from(self.parts > FEW) };
    }
}
