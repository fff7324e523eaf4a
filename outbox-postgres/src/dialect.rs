//! PostgreSQL's SQL, and what it adds to the shared operations: the floor, the archive and the slot.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use tokio::sync::Mutex;
use txoutbox_core::admin::{Repair, State, Status};
use txoutbox_core::consumer::Batch;
use txoutbox_core::store::{Read, Row};
use txoutbox_core::{Error, ErrorKind, Result};
use txoutbox_sql::database::Database;
use txoutbox_sql::dialect::{Dialect, HasLog};
use txoutbox_sql::error_table::ErrorTable;
use txoutbox_sql::finding::Check;
use txoutbox_sql::operations::{References, Trail};
use txoutbox_sql::owner::Owner;
use txoutbox_sql::reader::Reader;
use txoutbox_sql::statement::{Statement, Statements, Syntax};
use txoutbox_sql::{AfterPublish, Finding, Severity};

use crate::archive::{self, Archive};
use crate::errors::ERRORS;
use crate::floor::Floor;
use crate::isolation::SETTINGS;
use crate::postgres::Postgres;
use crate::syntax::SYNTAX;
use crate::{arrivals, discard, engine, sequence, slot_status};

#[derive(Debug, Default)]
pub struct Memory {
    floor: Mutex<Floor>,
    archive: Archive,
    /// Whether new messages come from the log, and not from the table.
    pub(crate) reads_the_log: AtomicBool,
}

impl HasLog for Postgres {}

#[async_trait]
impl Dialect for Postgres {
    type Memory = Memory;

    const NAME: &str = "PostgreSQL";
    const SYNTAX: Syntax = SYNTAX;
    const ERRORS: ErrorTable = ERRORS;
    const MIGRATIONS: &[&str] = &[
        include_str!("../migrations/0001.sql"),
        include_str!("../migrations/0002.sql"),
        include_str!("../migrations/0003.sql"),
    ];
    const COMPANIONS: &[&str] = &["_cdc", "_relays", "_pauses", "_inbox", "_inbox_versions", "_archive"];
    const EVENT_ID_INDEX: &str = "_event_id_key";
    const HANG_UP: &str = "ROLLBACK; SELECT pg_terminate_backend(pg_backend_pid())";
    /// A statement that fails has failed the whole transaction.
    const ASK_FOR_THE_FAULT: &str = "SELECT 1";
    const AFTER_PUBLISH: &[AfterPublish] = &[AfterPublish::Mark, AfterPublish::Delete, AfterPublish::Archive];
    const CHECKS: &[Check] = &[
        Check { name: "primary", severity: Severity::Problem, fine: "takes writes" },
        Check { name: "durability", severity: Severity::Problem, fine: "the table is logged" },
        Check {
            name: "commits",
            severity: Severity::Warning,
            fine: "wait for the disk, and for a standby if there is one",
        },
        Check { name: "scan floor", severity: Severity::Warning, fine: "available" },
        Check { name: "archive", severity: Severity::Ok, fine: "this role may use it" },
        Check { name: "transactions", severity: Severity::Warning, fine: "none open for over a minute" },
        Check { name: "vacuum", severity: Severity::Warning, fine: "keeps up" },
    ];

    fn statements() -> &'static Statements {
        static STATEMENTS: LazyLock<Statements> = LazyLock::new(|| {
            Statements::new(
                SYNTAX,
                &[
                    include_str!("../sql/shared.sql"),
                    include_str!("../sql/records.sql"),
                    include_str!("../sql/read.sql"),
                    include_str!("../sql/write.sql"),
                    include_str!("../sql/links.sql"),
                    include_str!("../sql/service.sql"),
                    include_str!("../sql/inspect.sql"),
                    include_str!("../sql/schema.sql"),
                    include_str!("../sql/fleet.sql"),
                    include_str!("../sql/slot.sql"),
                ],
            )
        });
        &STATEMENTS
    }

    fn received_statements() -> &'static Statements {
        static STATEMENTS: LazyLock<Statements> = LazyLock::new(|| {
            Statements::new(
                SYNTAX,
                &[
                    include_str!("../sql/shared.sql"),
                    include_str!("../sql/records.sql"),
                    include_str!("../sql/received/intake.sql"),
                    include_str!("../sql/received/early.sql"),
                    include_str!("../sql/received/skipped.sql"),
                    include_str!("../sql/received/relay.sql"),
                    include_str!("../sql/received/operator.sql"),
                ],
            )
        });
        &STATEMENTS
    }

    /// The statements of one simple query are one transaction.
    fn isolate(sql: &str) -> String {
        format!("{SETTINGS} {sql}")
    }

    fn error_codes(cause: &(dyn std::error::Error + 'static)) -> Option<Vec<String>> {
        sqlstate(cause).map(|code| vec![code])
    }

    /// The server does not say again what the error was, so only the beginning of its message can tell.
    fn hidden_fault(_: &Error, cause: &str) -> Option<ErrorKind> {
        ERRORS.handler_fault_by_message(cause)
    }

    async fn fresh(
        database: &Database<Self>,
        memory: &Memory,
        reader: &Reader,
        read: &Read,
    ) -> Result<Vec<Row>> {
        let mut remembered = memory.floor.lock().await;
        // Put back only on success, so that an error or a cancellation resets it.
        let mut floor = std::mem::take(&mut *remembered);
        let rows = floor.fresh(database, reader, read).await?;
        *remembered = floor;
        Ok(rows)
    }

    async fn published(
        database: &Database<Self>,
        memory: &Memory,
        how: AfterPublish,
        rows: &References,
    ) -> Result<()> {
        match how {
            AfterPublish::Archive => memory.archive.store(database, rows).await,
            _ => database.settle_published(how, rows).await,
        }
    }

    fn stage_arrivals(database: &Database<Self>, batch: &Batch) -> Result<Statement> {
        arrivals::stage(database, batch)
    }

    async fn before_discard(database: &Database<Self>, states: &[State]) -> Result<()> {
        discard::wait_for_the_slot(database, states).await
    }

    async fn is_read_from_log(database: &Database<Self>) -> Result<bool> {
        Ok(discard::readable_slot(database).await?.is_some())
    }

    /// The archive comes second, because that is where a relay may move a row meanwhile.
    async fn repair(
        database: &Database<Self>,
        repair: Repair,
        rows: &References,
        trail: &mut Trail,
    ) -> Result<u64> {
        let discardable;
        let rows = if repair == Repair::Discard {
            discardable = discard::without_unread(database, rows).await?;
            let Some(rows) = &discardable else { return Ok(0) };
            rows
        } else {
            rows
        };
        let live = database.repair(repair, rows, trail).await?;
        if live == rows.count() {
            return Ok(live);
        }
        Ok(live + archive::repair(database, repair, rows, trail).await?)
    }

    async fn clean_up_elsewhere(database: &Database<Self>, cutoff: i64) -> Result<u64> {
        archive::trim(database, cutoff).await
    }

    async fn describe(database: &Database<Self>, status: &mut Status) -> Result<()> {
        status.problems.extend(sequence::behind(database, &database.name(""), false).await?);
        status.slot = slot_status::expected(database).await?;
        Ok(())
    }

    /// Polling would leave out the messages that are only in the log, and send their keys' later rows.
    fn refusal(memory: &Memory, described: &Status) -> Option<String> {
        let slot = described.slot.as_ref().filter(|_| !memory.reads_the_log.load(Relaxed))?;
        Some(format!(
            "this relay polls, and the outbox has the replication slot {}, whose log may hold messages that are not \
             in the table; give --source cdc, or to go back to polling run `outbox remove-slot`",
            slot.name
        ))
    }

    async fn engine_fault(database: &Database<Self>) -> Result<Option<String>> {
        engine::fault(database).await
    }

    async fn sequence_fault(database: &Database<Self>) -> Result<Option<String>> {
        sequence::fault(database).await
    }

    async fn diagnose(database: &Database<Self>) -> Result<Vec<Finding>> {
        match database.owner {
            Owner::Outbox => slot_status::findings(database).await,
            Owner::Consumer(_) => Ok(Vec::new()),
        }
    }
}

#[allow(unused_variables, reason = "there may be no driver")]
fn sqlstate(cause: &(dyn std::error::Error + 'static)) -> Option<String> {
    #[cfg(feature = "sqlx")]
    if let Some(answer) = txoutbox_sql::drivers::sqlx::refusal(cause) {
        return answer.code().map(String::from);
    }
    #[cfg(feature = "tokio-postgres")]
    if let Some(answer) = cause.downcast_ref::<tokio_postgres::error::DbError>() {
        return Some(answer.code().code().to_owned());
    }
    #[cfg(feature = "diesel-async")]
    if let Some(diesel::result::Error::DatabaseError(_, answer)) = cause.downcast_ref() {
        return answer.sqlstate().map(|state| state.to_string());
    }
    None
}
