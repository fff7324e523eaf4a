//! What a database's crate tells its drivers and the shared operations.

use std::fmt;

use async_trait::async_trait;
use txoutbox_core::admin::{Repair, State, Status};
use txoutbox_core::consumer::Batch;
use txoutbox_core::store::{Read, Row};
use txoutbox_core::{Error, ErrorKind, Result};

use crate::after_publish::AfterPublish;
use crate::database::Database;
use crate::error_table::ErrorTable;
use crate::finding::{Check, Finding};
use crate::operations::{References, Trail};
use crate::reader::Reader;
use crate::statement::{Statement, Statements, Syntax};

/// A database that an outbox can be in. Its crate implements this once, for all of its drivers.
///
/// The required items are data: its SQL and its error codes. The provided methods do what serves most databases, and
/// one that can do better replaces them in its own crate.
#[async_trait]
pub trait Dialect: Copy + Default + fmt::Debug + Send + Sync + 'static {
    /// What a store keeps for it between calls.
    type Memory: Default + Send + Sync;

    /// Its name, by which other crates choose their statements for it.
    const NAME: &str;
    /// How it writes names and values.
    const SYNTAX: Syntax;
    /// What its error codes mean.
    const ERRORS: ErrorTable;
    /// The numbered migrations, from 1.
    const MIGRATIONS: &[&str];
    /// Whether the migrations that are due run as one transaction. A process that is late repeats them, and others must not
    /// see the first set the version back.
    const MIGRATES_AT_ONCE: bool = false;
    /// The suffixes of the tables that the first one creates beside the outbox and its `_schema`.
    const COMPANIONS: &[&str];
    /// The part of an error's text that tells a repeated event id from another repeated value.
    const EVENT_ID_INDEX: &str;
    /// Its own checks, for `doctor`.
    const CHECKS: &[Check];

    /// What it can do with published rows.
    const AFTER_PUBLISH: &[AfterPublish] = &[AfterPublish::Mark, AfterPublish::Delete];
    /// Whether a transaction that writes keeps every other writer waiting.
    const ONE_WRITER: bool = false;
    /// Ends its own connection from inside a transaction, even a failed one. It is empty if there is no server.
    const HANG_UP: &str = "";
    /// A statement that fails, and shows whether the handler's last one did. `anyhow` hides the type of diesel's errors,
    /// so only the server can tell. It is empty where every driver's errors can be read.
    const ASK_FOR_THE_FAULT: &str = "";

    /// The statements for the outbox's rows.
    fn statements() -> &'static Statements;

    /// The statements of the same names for a consumer's received rows, and those that only a consumer needs.
    fn received_statements() -> &'static Statements;

    /// Makes `sql` a transaction of its own, at READ COMMITTED, with no lasting session setting.
    fn isolate(sql: &str) -> String {
        sql.to_owned()
    }

    /// The codes of `cause`, with the most exact first, if it is a server's answer as one of the drivers has it.
    fn error_codes(_cause: &(dyn std::error::Error + 'static)) -> Option<Vec<String>> {
        None
    }

    /// Whose fault the handler's `cause` is, given the server's `answer` to [`ASK_FOR_THE_FAULT`](Self::ASK_FOR_THE_FAULT).
    fn hidden_fault(_answer: &Error, _cause: &str) -> Option<ErrorKind> {
        None
    }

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
        database.settle_published(how, rows).await
    }

    /// The statement that takes a consumer's batch to the server.
    fn stage_arrivals(database: &Database<Self>, batch: &Batch) -> Result<Statement> {
        database.stage_as_json(batch)
    }

    /// Where migrations have no transaction, this keeps one that is repeated from lowering the version.
    fn never_lowering(migration: String) -> String {
        migration
    }

    /// Runs before the outbox's rows in `states` are listed for a discard. It fails if such a message would be sent
    /// even with its row gone.
    async fn before_discard(_: &Database<Self>, _states: &[State]) -> Result<()> {
        Ok(())
    }

    /// Whether a relay may send the outbox's messages from the database's log.
    async fn is_read_from_log(_: &Database<Self>) -> Result<bool> {
        Ok(false)
    }

    /// Repairs rows of the outbox that were listed, and returns how many it changed.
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

    /// Adds to the outbox's status what only this database knows.
    async fn describe(_: &Database<Self>, _: &mut Status) -> Result<()> {
        Ok(())
    }

    /// Why a relay must not send from a table with this status, and the fix.
    fn refusal(_: &Self::Memory, _: &Status) -> Option<String> {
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

    /// Runs the checks of `doctor` that take more than one statement.
    async fn diagnose(_: &Database<Self>) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }
}

/// A database with a log that a message can be written to.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no log-only messages",
    note = "only PostgreSQL has; use `enqueue`"
)]
pub trait HasLog: Dialect {}
