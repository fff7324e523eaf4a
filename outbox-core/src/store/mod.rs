//! Where the relay finds rows, and records what became of them.
//!
//! A row starts *fresh*. It ends *published*, perhaps by way of *parked* or *dead*, and never
//! becomes fresh again. **A key is held exactly while it has a parked row, or a dead row that
//! holds**; those are its *held rows*. A keyless or delayed row has no key, and waits for nothing
//! but its own due time.
//!
//! # Write a store
//!
//! You need your own [`Store`] only for a database that has no adapter. This walk-through writes one in five steps, over a
//! map in memory, so that the rules stand out from any driver. Its files are compiled and run as a test. They name the crate
//! `txoutbox_core`, which is all that an adapter depends on; `txoutbox` has the same items.
//!
//! ## 1. The rows
//!
//! A row needs an id in enqueue order, its event, and the little state that the relay keeps in it. Enqueue is not part of
//! the trait, because it belongs to your database's own transaction type. Begin it with
//! [`Message::into_row`](crate::Message::into_row), which checks the limits and gives the event its id.
//!
//! Most later steps ask one question, so it has a method: which row is the first held row of each key?
//!
#![cfg_attr(not(doctest), doc = concat!("```\n", include_str!("../../tests/relay/own_store/table.rs"), "```"))]
//!
//! ## 2. The reads
//!
//! `fresh` is the fast path. It returns the rows that nothing has touched, *including* those that cannot go yet, each with
//! its [`Readiness`]. The relay parks such rows, so they are read only once, however long they wait. It always starts from
//! the first fresh row: a cursor would pass over a transaction that got its id early and committed late.
//!
//! `due` is the slow path, for rows that have failed or waited. It may return several rows of a key, but the first alone is
//! enough.
//!
#![cfg_attr(not(doctest), doc = concat!("```\n", include_str!("../../tests/relay/own_store/reads.rs"), "```"))]
//!
//! ## 3. The writes
//!
//! The relay decides what becomes of a row, and the store only records it. A change names the version that was read, and
//! does nothing to any other. That makes it safe to repeat after a lost reply, and harmless when it comes from a relay that
//! froze while an operator repaired the row.
//!
//! When a key's first row has gone, the relay calls `unblock` to make the next one due. Unblocking more keys than it asked
//! for does no harm, so this store ignores the [`Scope`].
//!
#![cfg_attr(not(doctest), doc = concat!("```\n", include_str!("../../tests/relay/own_store/writes.rs"), "```"))]
//!
//! ## 4. The trait
//!
//! What remains is the lease, by which relays share the keys. Write the claim first and read afterwards, so that of two
//! relays which start at once, at least one sees the other. With one shard, one relay works while the others stand by. To
//! let several work, hash each key to one of up to 64.
//!
#![cfg_attr(not(doctest), doc = concat!("```\n", include_str!("../../tests/relay/own_store/adapter.rs"), "```"))]
//!
//! ## 5. The conformance suite
//!
//! Add `txoutbox-testkit` as a dev-dependency. Its `check_store` tries each rule above, ends with a real relay, and panics
//! with the rule that is broken. If your database has concurrent transactions, run `check_late_commit` too.
//!
#![cfg_attr(not(doctest), doc = concat!("```\n", include_str!("../../tests/relay/own_store/conformance.rs"), "```"))]
//!
//! This store reads every row for every call. One for production needs three indexes: fresh rows by id, held rows by key and
//! id, and parked rows by due time. Implement [`Admin`] as well, for cleanup, metrics and the dashboard.

mod lease;
mod lookout;
mod row;

use async_trait::async_trait;
use auto_impl::auto_impl;

pub use self::lease::{Lease, Leases, Shards};
pub use self::lookout::{Lookout, Prospect};
pub use self::row::{Change, Delivery, Key, NewRow, Readiness, Row, RowId, RowRef};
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
/// [The module](self) walks through writing one. This is what a relay does with it when all goes well:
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

    /// Those of these rows that no longer exist. The relay asks about rows that have waited in its memory, so that it
    /// does not send what an operator has discarded meanwhile.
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

    /// With one, a relay in a [`RelaySet`](crate::RelaySet) sleeps while it has nothing to do.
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
        let (skip, skip_topics) = Default::default();
        Self { shards, skip, skip_topics, rows, rows_per_key: rows, bytes: usize::MAX }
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
