//! Keeps polling fast under an old snapshot, when the index entries of settled rows cannot be
//! removed and a scan from the start would walk them all.
//!
//! A transaction that has taken an id holds a lock on the sequence until it ends. So note the
//! sequence's value, then who holds that lock. Once they have all ended, no row at or below that
//! value can still appear.

use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;
use txoutbox_core::Result;
use txoutbox_core::store::Shards;
use txoutbox_sql::dialect::{Database, Dialect, Floor};

use crate::Postgres;
use crate::dialect::sequence;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A scan from the start finds rows that were restored, or made pending, by hand.
const FULL_SCAN_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct SequenceFloor {
    shards: Shards,
    /// No fresh row of `shards` is at or below this id.
    floor: i64,
    /// No row at or below this id can still appear.
    settled: i64,
    /// The sequence's value, and the transactions that may have taken ids up to it.
    awaited: Option<(i64, Vec<String>)>,
    last_value: i64,
    /// The floor is at the sequence's value, so a new row would have to move that. Each check clears
    /// this, which finds rows that were given an id by hand.
    caught_up: bool,
    /// The sequence's oid, and the value of [`era`].
    era: Option<(i64, String)>,
    checked: Option<Instant>,
    fully_scanned: Option<Instant>,
}

/// Changes at a restart, a crash, a failover and a reset of the sequence. Ids can repeat after any
/// of these, and a pool may reconnect without reporting an error.
fn era(sequence: &str) -> String {
    format!(
        "concat(date_part('epoch', pg_postmaster_start_time())::numeric, ' ',
                date_part('epoch', pg_stat_get_bgwriter_stat_reset_time())::numeric, ' ', pg_relation_filenode({sequence}))"
    )
}

impl SequenceFloor {
    async fn check(&mut self, database: &Database<Postgres>) -> Result<()> {
        let sql = format!(
            "SELECT CASE WHEN has_sequence_privilege(s, 'SELECT,USAGE') THEN pg_sequence_last_value(s) END,
                    s::oid::bigint, {} FROM (SELECT {} AS s) sequence",
            era("s"),
            sequence(&database.table)
        );
        let read =
            database.select(&sql, |mut record| (record.int(), (record.int(), record.text()))).await?.pop();
        let Some((value, era)) = read else { return Ok(()) };
        let oid = era.0;
        if self.era.as_ref() != Some(&era) || value < self.last_value {
            *self = Self { shards: self.shards, era: Some(era), ..Self::default() };
        }
        self.last_value = value;
        if value == self.settled {
            return Ok(());
        }
        // A prepared transaction has no process, and may have changed its name since we saw it.
        let sql = format!(
            "SELECT CASE WHEN pid IS NOT NULL THEN virtualtransaction END FROM pg_locks
             WHERE relation = {oid} AND mode = 'RowExclusiveLock' AND pid IS DISTINCT FROM pg_backend_pid()
               AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        );
        let holders = database.select(&sql, |mut record| record.optional_text()).await?;
        let Some(holders) = holders.into_iter().collect::<Option<Vec<_>>>() else { return Ok(()) };
        if holders.is_empty() {
            (self.settled, self.awaited) = (value, None);
        } else if let Some((then, _)) =
            self.awaited.take_if(|(_, awaited)| !awaited.iter().any(|id| holders.contains(id)))
        {
            self.settled = then;
        }
        if self.settled < value {
            self.awaited.get_or_insert((value, holders));
        }
        Ok(())
    }
}

#[async_trait]
impl Floor<Postgres> for SequenceFloor {
    async fn condition(&mut self, database: &Database<Postgres>, shards: Shards) -> Result<Option<String>> {
        if self.checked.is_none_or(|at| at.elapsed() >= CHECK_INTERVAL) {
            self.check(database).await?;
            (self.checked, self.caught_up) = (Some(Instant::now()), false);
        }
        if shards != self.shards || self.fully_scanned.is_none_or(|at| at.elapsed() >= FULL_SCAN_INTERVAL) {
            (self.shards, self.floor, self.fully_scanned) = (shards, 0, Some(Instant::now()));
        }
        Ok(self.era.as_ref().filter(|_| self.floor > 0).map(|(oid, then)| {
            let (now, then) = (era(&format!("{oid}::oid")), Postgres::text(then));
            format!("o.id > (SELECT CASE WHEN {now} = {then} THEN {} ELSE 0 END::bigint)", self.floor)
        }))
    }

    async fn has_news(&mut self, database: &Database<Postgres>) -> Result<Option<bool>> {
        let Some((oid, _)) = self.era.as_ref().filter(|_| self.caught_up && self.floor > 0) else {
            return Ok(None);
        };
        let value = database.int(&format!("SELECT pg_sequence_last_value({oid}::oid)")).await?.unwrap_or(0);
        self.last_value = self.last_value.max(value);
        Ok(Some(value != self.floor))
    }

    fn raise(&mut self, lowest: Option<i64>) {
        self.floor = self.floor.max(lowest.map_or(self.settled, |id| self.settled.min(id - 1)));
        self.caught_up = self.floor == self.last_value;
    }
}
