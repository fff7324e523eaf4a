//! What PostgreSQL adds to the shared operations: the floor, the archive and the slot.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Mutex;
use tokio::time::Instant;
use txoutbox_core::Result;
use txoutbox_core::admin::{Repair, State, Status};
use txoutbox_core::consumer::Batch;
use txoutbox_core::store::{Read, Row};
use txoutbox_sql::backend::Backend;
use txoutbox_sql::database::Database;
use txoutbox_sql::finding::Check;
use txoutbox_sql::operations::{References, Trail};
use txoutbox_sql::reader::Reader;
use txoutbox_sql::statement::Statement;
use txoutbox_sql::{AfterPublish, Finding, Severity, holes};

use crate::dialect::Postgres;
use crate::floor::Floor;
use crate::{arrivals, discard, engine, sequence, slot_status};

const EXTEND_ARCHIVE_EVERY: Duration = Duration::from_secs(3600);

#[derive(Debug, Default)]
pub struct Memory {
    floor: Mutex<Floor>,
    archive_extended: Mutex<Option<Instant>>,
    /// Whether new messages come from the log, and not from the table.
    pub(crate) reads_the_log: AtomicBool,
}

#[async_trait]
impl Backend for Postgres {
    type Memory = Memory;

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
        if how != AfterPublish::Archive {
            return how.apply(database, rows).await;
        }
        let mut extended = memory.archive_extended.lock().await;
        // Put back only on success, in case a missing partition was the cause.
        let at = extended.take().filter(|at| at.elapsed() < EXTEND_ARCHIVE_EVERY);
        if at.is_none() {
            database.execute("extend_archive", &[]).await?;
        }
        database.execute("archive_published", &rows.holes([])).await?;
        *extended = at.or(Some(Instant::now()));
        Ok(())
    }

    fn stage_arrivals(database: &Database<Self>, batch: &Batch) -> Result<Statement> {
        arrivals::stage(database, batch)
    }

    async fn before_discard(database: &Database<Self>, states: &[State]) -> Result<()> {
        discard::wait_for_the_slot(database, states).await
    }

    /// The archive comes second, because that is where a relay may move a row meanwhile.
    async fn repair(
        database: &Database<Self>,
        repair: Repair,
        rows: &References,
        trail: &mut Trail,
    ) -> Result<u64> {
        let discardable;
        let rows = if repair == Repair::Discard && database.consumer.is_none() {
            discardable = discard::without_unread(database, rows).await?;
            let Some(rows) = &discardable else { return Ok(0) };
            rows
        } else {
            rows
        };
        let live = database.repair(repair, rows, trail).await?;
        let holes = rows.holes([]);
        let archived = match repair {
            _ if live == rows.count() || database.consumer.is_some() => 0,
            Repair::Discard => database.change_on_record("discard_archived", &holes, trail).await?,
            Repair::Replay => {
                database.execute("restore_archived", &holes).await?;
                if let rows @ 1u64.. = database.value("count_archived", &holes).await? {
                    tracing::warn!(rows, "archived rows were not replayed, because live rows have their ids");
                }
                database.repair(repair, rows, trail).await?
            }
            _ => 0,
        };
        Ok(live + archived)
    }

    /// A relay that never archives needs no right to the function.
    async fn clean_up_elsewhere(database: &Database<Self>, cutoff: i64) -> Result<u64> {
        let holes = holes![cutoff];
        if database.exists("any_expired_in_archive", &holes).await? {
            database.value("trim_archive", &holes).await
        } else {
            Ok(0)
        }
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
        if database.consumer.is_some() { Ok(Vec::new()) } else { slot_status::findings(database).await }
    }
}
