//! Where the engine's rows go.

use std::convert::Infallible;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;

use crate::key::Key;
use crate::publisher::{Limits, Outcomes};
use crate::store::{Change, Row, RowRef};
use crate::{Event, PublishError, Result};

/// A row on its way to a sink.
#[derive(Clone)]
pub(crate) struct Delivery {
    pub event: Event,
    /// The key that orders it, which need not be the event's.
    pub key: Option<Key>,
    /// How many attempts have been counted.
    pub attempts: u32,
    /// The row has failed in some way, or an operator has repaired it.
    pub is_retry: bool,
    /// How often a process has ended while it was running.
    pub unfinished_runs: u32,
}

impl Delivery {
    /// Whether it has given trouble before. It then goes alone, so that a failure is known to be its own.
    pub(crate) fn is_doubtful(&self) -> bool {
        self.is_retry || self.unfinished_runs > 0
    }
}

/// A relay's publisher, or a consumer's handlers. The engine never has two sends of one key in flight.
#[async_trait]
pub(crate) trait Sink: Send + Sync {
    fn profile(&self) -> Profile;

    fn limits(&self, topic: &str) -> Limits;

    /// Sends deliveries of different keys, and reports each outcome once, as it arrives.
    fn send_batch(&self, deliveries: Vec<Delivery>) -> Outcomes<'_>;

    /// Sends the next deliveries of one key. Returns how many of the first are done, or why the first is not.
    fn send_run(&self, deliveries: Vec<Delivery>) -> BoxFuture<'_, Result<usize, PublishError>>;

    /// Adds what it needs to rows that have just been read.
    async fn after_read(&self, _rows: &mut [Row]) -> Result<()> {
        Ok(())
    }

    /// Stores what must not be lost once these changes are written.
    async fn before_settle(&self, _changes: &[(RowRef, Change)]) -> Result<()> {
        Ok(())
    }

    /// What it does by itself while the engine runs.
    async fn work_beside(&self) -> Infallible {
        std::future::pending().await
    }
}

/// How a sink wants to be driven.
pub(crate) struct Profile {
    /// A send that takes longer is dropped. A sink with deadlines of its own has none.
    pub timeout: Option<Duration>,
    /// The most doubtful deliveries in flight.
    pub retries_in_flight: Option<usize>,
    /// A key with this many rows in memory sends a run. With none only a hot key does, as runs cost a broker more.
    pub shortest_run: Option<usize>,
    /// The name and value of a header that every event gets.
    pub header: Option<(String, String)>,
    /// The log's word for what an outage makes unavailable.
    pub destination: &'static str,
    /// The log's word for one send.
    pub send: &'static str,
}
