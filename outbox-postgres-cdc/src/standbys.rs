//! Keeps the slot from getting ahead of what the standbys know about its messages.
//!
//! A failover slot's position reaches a standby by itself, and can overtake the rows that the relay has parked
//! or marked. After a promotion, a parked message would then be neither in the log nor in the table.

use std::time::{Duration, Instant};

use txoutbox_core::Result;
use txoutbox_postgres::Postgres;
use txoutbox_postgres::internal::waiting_for;
use txoutbox_sql::database::Database;
use txoutbox_sql::record::Record;

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
const LOOK_INTERVAL_WITH_NONE: Duration = Duration::from_secs(1);

/// The standbys in `synchronized_standby_slots`.
#[derive(Default)]
pub(crate) struct Standbys {
    are_listed: bool,
    /// The absent standbys that the last warning named.
    absent: Option<String>,
    looked: Option<Instant>,
    /// A settled position, and where the log ended once it was settled.
    awaited: Option<(u64, u64)>,
    safe: u64,
}

impl Standbys {
    /// How much of `settled` may be confirmed.
    pub(crate) fn allow(&self, settled: u64) -> u64 {
        if self.are_listed { self.safe.min(settled) } else { settled }
    }

    pub(crate) fn is_due(&self) -> bool {
        let interval = if self.are_listed { LOOK_INTERVAL } else { LOOK_INTERVAL_WITH_NONE };
        self.looked.is_none_or(|at| at.elapsed() >= interval)
    }

    pub(crate) async fn look(&mut self, database: &Database<Postgres>, settled: u64) -> Result<()> {
        let decode = |record: &mut Record| {
            Ok((
                record.get::<u64>("written")?,
                record.get::<u64>("replicated")?,
                record.get::<Option<String>>("absent")?,
            ))
        };
        let positions = database.select("standby_positions", &[], decode).await?.pop();
        self.are_listed = positions.is_some();
        self.looked = Some(Instant::now());
        let Some((written, replicated, absent)) = positions else {
            self.safe = settled;
            self.awaited = None;
            self.absent = None;
            return Ok(());
        };
        if let Some(absent) = absent.as_ref().filter(|_| absent != self.absent) {
            tracing::warn!("{}", waiting_for(absent));
        }
        self.absent = absent;
        if let Some((position, _)) = self.awaited.take_if(|(_, end)| *end <= replicated) {
            self.safe = position;
        }
        self.awaited.get_or_insert((settled, written));
        Ok(())
    }
}
