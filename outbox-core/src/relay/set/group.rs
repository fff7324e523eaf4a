//! What the relays of a set have in common.

use std::collections::HashSet;
use std::sync::Mutex;

use tokio::sync::Semaphore;

use super::share::Parts;
use crate::relay::Throttle;

/// Each one that is awake polls and renews a lease. Many more would starve each other of connections.
const MOST_AWAKE: usize = 64;

#[derive(Debug)]
pub(crate) struct Group {
    pub name: String,
    /// The topics that have a label of their own.
    pub labelled_topics: Mutex<HashSet<String>>,
    pub(super) parts: Mutex<Parts>,
    /// One for each relay that is awake, and could sleep.
    pub(super) places: Semaphore,
    /// An outage would otherwise be logged for every outbox.
    pub(super) complaints: Mutex<Throttle>,
}

impl Group {
    pub(super) fn new(name: String) -> Self {
        let (labelled_topics, parts, complaints) = Default::default();
        Self { name, labelled_topics, parts, places: Semaphore::new(MOST_AWAKE), complaints }
    }

    pub(in crate::relay) fn is_crowded(&self) -> bool {
        self.places.available_permits() == 0
    }
}
