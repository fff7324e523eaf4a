use std::sync::Arc;

use tokio::sync::{Notify, watch};

/// Reaches a [`Relay`](crate::Relay) while it runs. Cheap to clone.
#[derive(Clone, Debug)]
pub struct RelayHandle {
    pub(super) wake: Arc<Notify>,
    pub(super) health: watch::Sender<Health>,
}

impl RelayHandle {
    pub(super) fn new() -> Self {
        Self { wake: Arc::default(), health: watch::Sender::default() }
    }

    /// Makes the relay poll now. Call it after a commit to spare the wait for the next poll.
    pub fn wake(&self) {
        self.wake.notify_one();
    }

    /// How the relay is doing.
    pub fn health(&self) -> Health {
        *self.health.borrow()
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
    /// How many shards it works on. A relay that stands by has none.
    pub shards: usize,
    /// Whether it is the one relay that cleans up.
    pub(super) leads: bool,
}

impl Health {
    /// Whether it runs, and knows of no outage.
    pub fn is_ready(&self) -> bool {
        self.running && self.store_available && self.unavailable_topics == 0
    }
}
