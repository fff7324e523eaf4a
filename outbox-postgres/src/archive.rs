//! The archive: published rows in a table that is partitioned by day.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;
use txoutbox_core::Result;
use txoutbox_core::admin::Repair;
use txoutbox_sql::database::Database;
use txoutbox_sql::holes;
use txoutbox_sql::operations::{References, Trail};

use crate::postgres::Postgres;

const EXTEND_EVERY: Duration = Duration::from_secs(3600);

#[derive(Debug, Default)]
pub(crate) struct Archive {
    /// When the partitions of the coming days were last made.
    extended: Mutex<Option<Instant>>,
}

impl Archive {
    /// Moves published rows to it.
    pub(crate) async fn store(&self, database: &Database<Postgres>, rows: &References) -> Result<()> {
        let mut extended = self.extended.lock().await;
        // The time is put back only on success, in case a missing partition was the cause.
        let at = extended.take().filter(|at| at.elapsed() < EXTEND_EVERY);
        if at.is_none() {
            database.execute("extend_archive", &[]).await?;
        }
        database.execute("archive_published", &rows.holes([])).await?;
        *extended = at.or(Some(Instant::now()));
        Ok(())
    }
}

/// Repairs those of the rows that are archived, and returns how many it changed.
pub(crate) async fn repair(
    database: &Database<Postgres>,
    repair: Repair,
    rows: &References,
    trail: &mut Trail,
) -> Result<u64> {
    let holes = rows.holes([]);
    match repair {
        Repair::Discard => database.change_on_record("discard_archived", &holes, trail).await,
        Repair::Replay => {
            database.execute("restore_archived", &holes).await?;
            if let rows @ 1u64.. = database.value("count_archived", &holes).await? {
                tracing::warn!(rows, "archived rows were not replayed, because live rows have their ids");
            }
            database.repair(repair, rows, trail).await
        }
        _ => Ok(0),
    }
}

/// Deletes the rows from before `cutoff`. It looks first, so that a relay that never archives needs no right to the
/// function.
pub(crate) async fn trim(database: &Database<Postgres>, cutoff: i64) -> Result<u64> {
    let holes = holes![cutoff];
    if database.exists("any_expired_in_archive", &holes).await? {
        database.value("trim_archive", &holes).await
    } else {
        Ok(0)
    }
}
