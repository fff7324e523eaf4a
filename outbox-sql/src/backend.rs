//! The operations in which a database may do more than run one statement.

use async_trait::async_trait;
use txoutbox_core::Result;
use txoutbox_core::admin::{Repair, State, Status};
use txoutbox_core::consumer::Batch;
use txoutbox_core::store::{Read, Row};

use crate::database::Database;
use crate::dialect::Dialect;
use crate::finding::{Check, Finding};
use crate::operations::{References, Trail};
use crate::reader::Reader;
use crate::statement::Statement;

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

impl AfterPublish {
    /// Settles the rows in one of the ways that every database has.
    #[doc(hidden)]
    pub async fn apply<D: Dialect>(self, database: &Database<D>, rows: &References) -> Result<()> {
        if self == Self::Delete {
            database.delete_published(rows).await
        } else {
            database.mark_published(rows).await
        }
    }
}

/// A database that an outbox can be in.
#[async_trait]
pub trait Backend: Dialect {
    /// What a store keeps for it between calls.
    type Memory: Default + Send + Sync;

    /// What it can do with published rows.
    const AFTER_PUBLISH: &[AfterPublish] = &[AfterPublish::Mark, AfterPublish::Delete];
    /// Its own checks, for `doctor`.
    const CHECKS: &[Check];

    /// Reads the fresh rows.
    async fn fresh(
        database: &Database<Self>,
        _: &Self::Memory,
        reader: &Reader,
        read: &Read,
    ) -> Result<Vec<Row>> {
        reader.fresh(database, read, &[], reader.is_idle()).await
    }

    /// Settles published rows.
    async fn published(
        database: &Database<Self>,
        _: &Self::Memory,
        how: AfterPublish,
        rows: &References,
    ) -> Result<()> {
        how.apply(database, rows).await
    }

    /// The statement that takes a consumer's batch to the server.
    fn stage_arrivals(database: &Database<Self>, batch: &Batch) -> Result<Statement> {
        database.stage_as_json(batch)
    }

    /// Called before the outbox's rows in `states` are listed for a discard. It fails if such a message would be sent
    /// even with its row gone.
    async fn before_discard(_: &Database<Self>, _states: &[State]) -> Result<()> {
        Ok(())
    }

    /// Repairs rows that were listed, and returns how many it changed.
    async fn repair(
        database: &Database<Self>,
        repair: Repair,
        rows: &References,
        trail: &mut Trail,
    ) -> Result<u64> {
        database.repair(repair, rows, trail).await
    }

    /// Deletes the expired rows that it keeps outside the outbox table, and returns how many.
    async fn clean_up_elsewhere(_: &Database<Self>, _cutoff_micros: i64) -> Result<u64> {
        Ok(0)
    }

    /// Adds what only it knows.
    async fn describe(_: &Database<Self>, _: &mut Status) -> Result<()> {
        Ok(())
    }

    /// Why this relay must not send from the table, apart from the order of ids, and the fix.
    fn refusal(_: &Self::Memory, _described: &Status) -> Option<String> {
        None
    }

    /// Why this server's ids may not rise in commit order, which key order needs, and the fix if there is one.
    async fn engine_fault(_: &Database<Self>) -> Result<Option<String>> {
        Ok(None)
    }

    /// The same for the table's own source of ids. It is asked only of a table that exists.
    async fn sequence_fault(_: &Database<Self>) -> Result<Option<String>> {
        Ok(None)
    }

    /// The checks that take more than one statement.
    async fn diagnose(_: &Database<Self>) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }
}
