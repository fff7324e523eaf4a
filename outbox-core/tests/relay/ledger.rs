//! What was enqueued and what became of it, and the guarantees as checks on that.

use std::collections::{BTreeMap, HashMap};

use tokio::time::Instant;
use txoutbox_core::store::{Change, RowId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Flaw {
    None,
    Rejected,
    Fails,
    Hangs,
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub topic: String,
    /// `None` for an unordered message.
    pub key: Option<String>,
    pub flaw: Flaw,
    pub not_before: Instant,
    /// The messages of its key that it follows.
    pub follows: Vec<usize>,
    pub committed: bool,
    pub accepted: bool,
    /// Discarded, or dead and skipped.
    pub excused: bool,
    pub rejections: u32,
    pub failures: u32,
}

/// A message's number is its event id.
#[derive(Default)]
pub(crate) struct Ledger {
    pub entries: Vec<Entry>,
    pub rows: HashMap<RowId, usize>,
    pub breaches: Vec<String>,
    /// How often each kind of thing happened, to show that the runs reach it.
    pub seen: BTreeMap<&'static str, u64>,
}

impl Ledger {
    pub(crate) fn note(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }

    fn require(&mut self, holds: bool, guarantee: &str, number: usize) {
        if !holds {
            self.breaches.push(format!("{guarantee}: message {number}, {:?}", self.entries[number]));
        }
    }

    pub(crate) fn accept(&mut self, number: usize) {
        let entry = &self.entries[number];
        let passed = |&earlier: &usize| self.entries[earlier].accepted || self.entries[earlier].excused;
        let committed = entry.committed;
        let on_time = Instant::now() >= entry.not_before;
        let duplicate = entry.accepted;
        let in_order = entry.follows.iter().all(passed);
        self.require(committed, "atomic", number);
        self.require(on_time, "not before its time", number);
        self.require(in_order, "key order", number);
        self.note(if duplicate { "duplicate" } else { "accepted" });
        self.entries[number].accepted = true;
    }

    pub(crate) fn check_change(&mut self, row: RowId, change: &Change, max_attempts: Option<u32>) {
        let number = self.rows[&row];
        let Entry { accepted, rejections, failures, .. } = self.entries[number];
        let (kind, holds, guarantee) = match change {
            Change::Published => ("published", accepted, "at least once"),
            Change::Park { .. } => ("parked", true, ""),
            Change::Retry { counted, .. } => ("retried", !counted || failures > 0, "outages are free"),
            Change::Dead { .. } => (
                "dead",
                rejections > 0 || max_attempts.is_some_and(|max| failures >= max),
                "outages are free",
            ),
        };
        self.note(kind);
        self.require(holds, guarantee, number);
    }

    /// The first committed message that should have arrived by now, given which are `stuck`.
    pub(crate) fn overdue(&self, stuck: impl Fn(usize, &Entry) -> bool) -> Option<usize> {
        let open = || self.entries.iter().enumerate().filter(|(_, entry)| entry.committed);
        let stuck_keys: Vec<_> = open()
            .filter(|(number, entry)| stuck(*number, entry))
            .filter_map(|(_, entry)| entry.key.as_ref())
            .collect();
        let waits = |number, entry: &Entry| {
            stuck(number, entry) || entry.key.as_ref().is_some_and(|key| stuck_keys.contains(&key))
        };
        open()
            .find(|(number, entry)| !entry.accepted && !entry.excused && !waits(*number, entry))
            .map(|(number, _)| number)
    }
}
