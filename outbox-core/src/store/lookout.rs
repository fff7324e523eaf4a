use async_trait::async_trait;

use crate::Result;

/// Watches an outbox while its relay sleeps, at far less cost than the relay's own polls and leases.
#[async_trait]
pub trait Lookout: Send + Sync {
    /// Says what the outbox holds. **This call sets the pace**: it takes up to about half a second, so that many
    /// outboxes can be looked at together, and is made again at once.
    async fn look(&self) -> Result<Prospect>;
}

/// What a [`Lookout`] sees. A relay must handle each case, so none will be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prospect {
    /// No unpublished row.
    Empty,
    /// Only rows that wait for their time, or for an operator.
    Later,
    /// A row that is fresh or due.
    Work,
}
