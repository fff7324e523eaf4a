//! Keeps polling fast under an old snapshot, when the index entries of settled rows cannot be
//! removed and a scan from the start would walk them all.
//!
//! A transaction that has taken an id holds a lock on the sequence until it ends. So note the
//! sequence's value, then who holds that lock. Once they have all ended, no row at or below that
//! value can still appear.

use std::time::Duration;

use tokio::time::Instant;
use txoutbox_core::Result;
use txoutbox_core::store::{Read, Row, Shards};
use txoutbox_sql::database::Database;
use txoutbox_sql::holes;
use txoutbox_sql::operations::id_and_stamp;
use txoutbox_sql::reader::Reader;
use txoutbox_sql::record::Record;

use crate::postgres::Postgres;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Each read walks the rows that were settled since the floor last rose, so a busy relay checks sooner.
const CHECK_ROWS: usize = 1000;
/// A scan from the start finds rows that were restored, or made pending, by hand.
const FULL_SCAN_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct Floor {
    shards: Shards,
    /// No fresh row of `shards` is at or below this id.
    floor: i64,
    /// No row at or below this id can still appear.
    settled: i64,
    awaited: Option<Awaited>,
    last_value: i64,
    /// The floor is at the sequence's value, so a new row would have to move that. Each check clears
    /// this, which finds rows that were given an id by hand.
    caught_up: bool,
    sequence: Option<Sequence>,
    checked: Option<Instant>,
    rows_since_check: usize,
    fully_scanned: Option<Instant>,
}

/// A value of the sequence, and the transactions that may have taken ids up to it.
#[derive(Debug)]
struct Awaited {
    value: i64,
    holders: Vec<String>,
}

#[derive(Debug, PartialEq)]
struct Sequence {
    oid: i64,
    /// The statement `sequence_state` describes it.
    era: String,
}

impl Floor {
    /// Reads the fresh rows above the floor, and raises it.
    pub(crate) async fn fresh(
        &mut self,
        database: &Database<Postgres>,
        reader: &Reader,
        read: &Read,
    ) -> Result<Vec<Row>> {
        if self.rows_since_check >= CHECK_ROWS || self.checked.is_none_or(|at| at.elapsed() >= CHECK_INTERVAL)
        {
            self.check(database).await?;
            self.checked = Some(Instant::now());
            self.rows_since_check = 0;
            self.caught_up = false;
        }
        if read.shards != self.shards
            || self.fully_scanned.is_none_or(|at| at.elapsed() >= FULL_SCAN_INTERVAL)
        {
            self.shards = read.shards;
            self.floor = 0;
            self.fully_scanned = Some(Instant::now());
        }
        let sequence = self.sequence.as_ref().map(|sequence| sequence.oid);
        let era = self.sequence.as_ref().map(|sequence| sequence.era.as_str());
        let floor = sequence.and(Some(self.floor)).filter(|&floor| floor > 0);
        // With this, the read finds nothing once the sequence is altered to break order. The relay is refused only later.
        let rising = sequence.filter(|_| !database.trusts_id_order);
        let holes = holes![floor, sequence, era, rising];
        let mut doubtful = reader.is_idle();
        if doubtful && self.caught_up && floor.is_some() {
            // This is most of an idle relay's load. It reads no table, so it needs none of our settings.
            let asked = database.pool.query_as_it_is(&database.sql("sequence_value", &holes)?).await?;
            let value: i64 = asked.into_iter().next().map_or(Ok(-1), |mut record| record.first())?;
            if value == self.floor {
                return Ok(Vec::new());
            }
            self.last_value = self.last_value.max(value);
            doubtful = false;
        }
        let rows = reader.fresh(database, read, &holes, doubtful).await?;
        self.rows_since_check += rows.len();

        let seen = rows.first().map(|row| row.reference.id).into_iter().chain(read.skip.iter().copied());
        let lowest = seen.map(|id| id_and_stamp(id).0).min();
        self.floor = self.floor.max(lowest.map_or(self.settled, |id| self.settled.min(id.saturating_sub(1))));
        self.caught_up = self.floor == self.last_value;
        Ok(rows)
    }

    async fn check(&mut self, database: &Database<Postgres>) -> Result<()> {
        let decode = |record: &mut Record| {
            Ok((
                record.get("last_value")?,
                Sequence { oid: record.get("sequence")?, era: record.get("era")? },
            ))
        };
        let Some((value, found)): Option<(i64, Sequence)> =
            database.select("sequence_state", &[], decode).await?.pop()
        else {
            return Ok(());
        };
        let sequence = found.oid;
        if self.sequence.as_ref() != Some(&found) || value < self.last_value {
            *self = Self { shards: self.shards, sequence: Some(found), ..Self::default() };
        }
        self.last_value = value;
        if value == self.settled {
            return Ok(());
        }
        let holders = database.column::<Option<String>>("sequence_users", &holes![sequence]).await?;
        let Some(holders) = holders.into_iter().collect::<Option<Vec<_>>>() else { return Ok(()) };
        if holders.is_empty() {
            self.settled = value;
            self.awaited = None;
        } else if let Some(ended) =
            self.awaited.take_if(|awaited| !awaited.holders.iter().any(|id| holders.contains(id)))
        {
            self.settled = ended.value;
        }
        if self.settled < value {
            self.awaited.get_or_insert(Awaited { value, holders });
        }
        Ok(())
    }
}
