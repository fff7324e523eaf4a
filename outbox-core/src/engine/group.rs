//! What several engines in one process have in common.

use std::collections::HashSet;

use parking_lot::Mutex;

#[derive(Debug)]
pub(crate) struct Group {
    /// The `outbox` label of their metrics.
    pub name: String,
    /// The topics that have a label of their own.
    pub(super) labelled_topics: Mutex<HashSet<String>>,
    pub(super) parts: Mutex<Parts>,
}

/// How much of the group's memory is given out.
#[derive(Debug, Default)]
pub(super) struct Parts {
    pub taken: usize,
    /// How many engines have more than a few.
    pub large: usize,
}

impl Group {
    pub(crate) fn new(name: String) -> Self {
        Self { name, labelled_topics: Mutex::default(), parts: Mutex::default() }
    }
}
