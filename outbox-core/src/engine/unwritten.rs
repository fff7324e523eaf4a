//! The changes that the store does not have yet.
//!
//! They are written in order. One that the store refuses by itself, because another session has locked
//! its row for example, is set aside and retried alone, so that it costs only its own key.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::hash_map::HashMap;
use crate::store::{Change, RowId, RowRef};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Where a change belongs.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub lane: u64,
    /// It takes a row out of the fresh ones, so the lane's later changes must not pass it.
    pub parks: bool,
}

/// Changes in the order in which they must be written.
#[derive(Default)]
pub(super) struct Changes {
    pub list: Vec<(RowRef, Change)>,
    pub origins: Vec<Origin>,
    /// Whether any of them holds a key. A read that overlapped with those could miss the hold. One that
    /// misses a release only parks a row for a moment.
    pub hold_keys: bool,
    pub was_set_aside: bool,
}

impl Changes {
    fn push(&mut self, change: (RowRef, Change), origin: Origin) {
        self.hold_keys |= change.1 != Change::Published;
        self.list.push(change);
        self.origins.push(origin);
    }

    fn into_entries(self) -> impl Iterator<Item = ((RowRef, Change), Origin)> {
        self.list.into_iter().zip(self.origins)
    }

    fn append(&mut self, later: Self) {
        later.into_entries().for_each(|(change, origin)| self.push(change, origin));
    }
}

#[derive(Default)]
pub(super) struct Unwritten {
    queue: Changes,
    being_written: Vec<RowId>,
    set_aside: VecDeque<Changes>,
    next_retry: Option<Instant>,
    /// By lane, the changes behind a parking that is set aside.
    behind: HashMap<u64, Changes>,
    count: usize,
}

impl Unwritten {
    pub(super) fn push(&mut self, reference: RowRef, change: Change, origin: Origin) {
        self.count += 1;
        self.enqueue((reference, change), origin);
    }

    fn enqueue(&mut self, change: (RowRef, Change), origin: Origin) {
        self.behind.get_mut(&origin.lane).unwrap_or(&mut self.queue).push(change, origin);
    }

    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn has_set_aside(&self) -> bool {
        !self.set_aside.is_empty()
    }

    pub(super) fn next_retry(&self) -> Option<Instant> {
        self.next_retry.filter(|_| self.has_set_aside())
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = RowId> {
        let waiting = self.set_aside.iter().chain(self.behind.values()).chain([&self.queue]);
        let waiting = waiting.flat_map(|changes| &changes.list).map(|(reference, _)| reference.id);
        waiting.chain(self.being_written.iter().copied())
    }

    fn retry_is_due(&self, now: Instant) -> bool {
        self.next_retry().is_some_and(|at| at <= now)
    }

    /// The changes to write next, unless earlier ones are still being written.
    pub(super) fn next(&self, now: Instant) -> Option<&Changes> {
        let next = if self.retry_is_due(now) { self.set_aside.front()? } else { &self.queue };
        (self.being_written.is_empty() && !next.list.is_empty()).then_some(next)
    }

    /// Takes the first of those, to report on with one of the methods below.
    pub(super) fn take(&mut self, most: usize, now: Instant) -> Changes {
        let mut taken = Changes::default();
        if self.retry_is_due(now) {
            taken = self.set_aside.pop_front().unwrap_or_default();
        } else if self.queue.list.len() <= most {
            taken = std::mem::take(&mut self.queue);
        } else {
            for (position, (change, origin)) in std::mem::take(&mut self.queue).into_entries().enumerate() {
                if position < most { &mut taken } else { &mut self.queue }.push(change, origin);
            }
        }
        self.being_written.extend(taken.list.iter().map(|(reference, _)| reference.id));
        taken
    }

    pub(super) fn written(&mut self, changes: &Changes) {
        self.being_written.clear();
        self.count -= changes.list.len();
        if let [Origin { lane, parks: true }] = changes.origins[..]
            && changes.was_set_aside
        {
            self.queue.append(self.behind.remove(&lane).unwrap_or_default());
        }
    }

    /// Puts changes that may not have been written back where they were.
    pub(super) fn restore(&mut self, mut changes: Changes, now: Instant) {
        self.being_written.clear();
        if changes.was_set_aside {
            self.set_aside.push_back(changes);
            self.next_retry = Some(now + RETRY_INTERVAL);
        } else {
            changes.append(std::mem::take(&mut self.queue));
            self.queue = changes;
        }
    }

    /// For a single change that the store has refused.
    pub(super) fn set_aside(&mut self, change: Changes, now: Instant) {
        if let [Origin { lane, parks: true }] = change.origins[..]
            && !change.was_set_aside
        {
            self.behind.insert(lane, Changes::default());
            for (later, origin) in std::mem::take(&mut self.queue).into_entries() {
                self.enqueue(later, origin);
            }
        }
        self.restore(Changes { was_set_aside: true, ..change }, now);
    }
}
