use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::{Notify, watch};

/// Reaches a [`Relay`](crate::Relay) or a [`Consumer`](crate::Consumer) while it runs. Cheap to clone.
#[derive(Clone, Debug)]
pub struct RelayHandle {
    pub(super) wake: Arc<Notify>,
    pub(crate) health: watch::Sender<Health>,
    pub(crate) unavailable_sources: Arc<AtomicUsize>,
    /// How many of the next events may have been running in a process whose lease expired.
    pub(crate) inherited: Arc<AtomicUsize>,
}

impl RelayHandle {
    pub(crate) fn new() -> Self {
        let (wake, health, unavailable_sources, inherited) = Default::default();
        Self { wake, health, unavailable_sources, inherited }
    }

    /// Makes the relay poll now. Call it after a commit to spare the wait for the next poll.
    pub fn wake(&self) {
        self.wake.notify_one();
    }

    /// How the relay is doing.
    pub fn health(&self) -> Health {
        Health { unavailable_sources: self.unavailable_sources.load(Relaxed), ..*self.health.borrow() }
    }
}

/// How a relay is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// It has started and not ended, whatever the database and the broker do.
    pub running: bool,
    /// It holds a lease, and its last call to the store succeeded.
    pub store_available: bool,
    /// How many topics' last publish found the broker unavailable.
    pub unavailable_topics: usize,
    /// How many of a consumer's sources cannot be received from, or stored.
    pub unavailable_sources: usize,
    /// How many shards it works on. A relay that stands by has none.
    pub shards: usize,
    /// Whether it is the one relay that cleans up, and that receives from a source that allows only one.
    pub(crate) leads: bool,
}

impl Health {
    /// Whether it runs, and knows of no outage.
    pub fn is_ready(&self) -> bool {
        self.running && self.store_available && self.unavailable_topics + self.unavailable_sources == 0
    }
}
