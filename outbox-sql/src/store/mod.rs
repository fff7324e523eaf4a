//! The relay's statements.
//!
//! The private columns: `state` is 0 for a fresh or published row, 1 for a parked one and 2 for a
//! dead one. `held_key` is set exactly while the row holds its key. `due_topic` and `due_at` say
//! when a parked row is next sent.

mod lease;
pub(crate) mod load;
mod read;
mod settle;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use async_trait::async_trait;
use tokio::sync::Mutex;
use tokio::time::Instant;
use txoutbox_core::store::{Change, Lease, Leases, Read, Row, RowRef, Scope};
use txoutbox_core::{Admin, Result, Store};

use crate::dialect::{Database, Dialect};

/// What becomes of a row once it is published.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AfterPublish {
    /// It gets a `published_at`, and can be replayed until cleanup deletes it.
    #[default]
    Mark,
    /// It is deleted. This is the fastest, and leaves nothing to replay.
    Delete,
    /// It moves to a table that is partitioned by day, whose old days are dropped whole. PostgreSQL only.
    Archive,
}

/// The [`Store`] and the [`Admin`] of a SQL outbox. Cheap to clone.
#[derive(Clone)]
pub struct SqlStore<D: Dialect> {
    pub(crate) database: Database<D>,
    after_publish: AfterPublish,
    memory: Arc<Memory<D>>,
}

/// What the store remembers between calls. Losing it costs only time.
#[derive(Default)]
struct Memory<D: Dialect> {
    schema_checked: AtomicBool,
    slot_checked: AtomicBool,
    leases_pruned: AtomicBool,
    floor: Mutex<D::Floor>,
    last_read_was_empty: AtomicBool,
    due_reads: AtomicUsize,
    /// How many rows each due key is expected to have.
    due_run: AtomicUsize,
    loader: load::Loader,
    archive_extended: Mutex<Option<Instant>>,
}

impl<D: Dialect> SqlStore<D> {
    pub(crate) fn new(database: Database<D>) -> Self {
        Self { database, after_publish: AfterPublish::Mark, memory: Arc::default() }
    }

    /// Chooses what becomes of published rows. By default they are marked.
    #[must_use]
    pub fn after_publish(self, after_publish: AfterPublish) -> Self {
        Self { after_publish, ..self }
    }

    /// For a store that reads the log too, so that its slot is no cause for a warning.
    #[doc(hidden)]
    #[must_use]
    pub fn beside_the_log(self) -> Self {
        self.memory.slot_checked.store(true, Ordering::Relaxed);
        self
    }

    /// The table and its pool, for an adapter's own statements.
    #[doc(hidden)]
    pub fn database(&self) -> &Database<D> {
        &self.database
    }
}

#[async_trait]
impl<D: Dialect> Store for SqlStore<D> {
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases> {
        self.check_once().await?;
        if let Some(claim) = claim {
            self.warn_of_slot_once().await?;
            self.write_lease(claim).await?;
        }
        self.read_leases().await
    }

    async fn fresh(&self, read: &Read) -> Result<Vec<Row>> {
        self.read_fresh(read).await
    }

    async fn due(&self, read: &Read) -> Result<Vec<Row>> {
        self.read_due(read).await
    }

    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        self.write_changes(changes).await
    }

    async fn unblock(&self, scope: &Scope) -> Result<()> {
        self.unblock_heads(scope).await
    }

    async fn is_drained(&self) -> Result<bool> {
        self.has_nothing_to_send().await
    }

    fn admin(&self) -> Option<&dyn Admin> {
        Some(self)
    }
}

impl<D: Dialect> fmt::Debug for SqlStore<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlStore")
            .field("table", &self.database.table)
            .field("after_publish", &self.after_publish)
            .finish_non_exhaustive()
    }
}
