use async_trait::async_trait;
use auto_impl::auto_impl;

use super::{Change, Key, Lease, Leases, Lookout, Rehearsal, Row, RowId, RowRef, Shards, Tails};
use crate::{Admin, Result};

/// The relay's view of an outbox. A store only reads and writes: order, retries and leases are
/// decided by the relay.
///
/// The one rule for reads: **never show a key's later row while hiding an earlier one**, except as
/// [`Read::skip`] asks. In particular, do not resume from the last id seen, because a transaction
/// that commits late would be passed over.
///
/// A relay makes one call at a time, except that `lease`, and a `settle` of only published rows, run
/// beside the others.
///
/// The relay may drop any of these futures, and repeats a call that failed or that it dropped. So
/// every write is idempotent, and none may leave a lock behind if the process freezes.
///
/// [The module](super) walks through writing one. This is what a relay does with it when all goes well:
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::memory::MemoryStore;
/// use txoutbox::store::{Change, Read, Shards};
/// use txoutbox::{Message, Store};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let store = MemoryStore::new();
/// store.enqueue(Message::new("orders", "paid"))?;
/// let rows = store.fresh(&Read::new(Shards::ALL, 100)).await?;
/// // Here the relay publishes `rows[0].event`.
/// store.settle(&[(rows[0].reference, Change::Published)]).await?;
/// assert!(store.is_drained().await?);
/// # Ok(()) }
/// ```
#[async_trait]
#[auto_impl(Arc, Box)]
pub trait Store: Send + Sync {
    /// Records `claim` if there is one, and **afterwards** reads the unexpired leases, by the
    /// store's clock. Two relays that claim at once must not both miss the other's claim.
    ///
    /// The relay calls this first. An error of kind [`Schema`](crate::ErrorKind::Schema) ends it, and
    /// so does one of kind [`Config`](crate::ErrorKind::Config) before the first success.
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases>;

    /// The first fresh rows in enqueue order, from one snapshot, leaving out those in `read.skip`.
    async fn fresh(&self, read: &Read) -> Result<Vec<Row>>;

    /// Runs of held rows. A key is included when its first held row is parked, due, not in
    /// `read.skip` and not on one of `read.skip_topics`. Its run is its first held rows in enqueue
    /// order, as many as the store likes up to `read.rows_per_key`. Keys that have been due longest
    /// come first.
    async fn due(&self, read: &Read) -> Result<Vec<Row>>;

    /// Applies each change whose row still exists, is unpublished and has that version. It may stop
    /// midway, but then has applied a prefix of each key's changes.
    ///
    /// Do not wait for a row that another session has locked: fail with an error of kind
    /// [`Conflict`](crate::ErrorKind::Conflict). The relay then tries smaller parts, until that row is
    /// the only one left out.
    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()>;

    /// Where a key's first held row is parked with no due time, makes it due now.
    async fn unblock(&self, scope: &Scope) -> Result<()>;

    /// Whether only dead rows, rows held behind them and future rows remain, in any shard.
    async fn is_drained(&self) -> Result<bool>;

    /// Returns those of the rows that no longer exist. The relay asks about rows that have waited in its memory, so
    /// that it does not send what an operator has discarded meanwhile.
    async fn deleted(&self, rows: &[RowId]) -> Result<Vec<RowId>> {
        let _ = rows;
        Ok(Vec::new())
    }

    /// How many shards the keys are spread over: 1 to 64, the same for every relay.
    fn shard_count(&self) -> u8 {
        Shards::MAX
    }

    /// Resolves when fresh rows may have arrived, to spare the wait for the next poll.
    async fn notified(&self) {
        std::future::pending().await
    }

    /// The operator's queries. With them the relay also cleans up and reports the backlog.
    fn admin(&self) -> Option<&dyn Admin> {
        None
    }

    /// With these, the relay gives each event a [link](crate::Event::link).
    fn tails(&self) -> Option<&dyn Tails> {
        None
    }

    /// With this, a test of a service can move time forward and look at the rows.
    fn rehearsal(&self) -> Option<&dyn Rehearsal> {
        None
    }

    /// If the store has a lookout, a relay in a [`RelaySet`](crate::RelaySet) sleeps while it has nothing to do.
    fn lookout(&self) -> Option<&dyn Lookout> {
        None
    }
}

/// What to read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Read {
    /// Only rows of these shards.
    pub shards: Shards,
    /// Rows that the relay already has.
    pub skip: Vec<RowId>,
    /// Topics that cannot be sent to. Only [`Store::due`] heeds this.
    pub skip_topics: Vec<String>,
    /// The most rows.
    pub rows: usize,
    /// The most rows of one key. Only [`Store::due`] heeds this.
    pub rows_per_key: usize,
    /// Stop after the row that brings the payloads and headers to this many bytes.
    pub bytes: usize,
}

impl Read {
    /// Up to `rows` rows of `shards`, with no other bound.
    pub fn new(shards: Shards, rows: usize) -> Self {
        Self {
            shards,
            skip: Vec::new(),
            skip_topics: Vec::new(),
            rows,
            rows_per_key: rows,
            bytes: usize::MAX,
        }
    }
}

/// Which keys to unblock. A store must handle both cases, so none will be added.
#[derive(Clone, Debug)]
pub enum Scope {
    /// These keys.
    Keys(Vec<Key>),
    /// Every key of these shards.
    Shards(Shards),
}
