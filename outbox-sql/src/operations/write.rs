//! The relay's and the operator's writes.
//!
//! The relay's never wait for a row that someone has locked. Those that settle fail at once, with
//! an error of kind `Conflict`. The others pass over such a row, which a later call finds again.

use std::time::Duration;

use txoutbox_core::Result;
use txoutbox_core::admin::{Action, Repair};
use txoutbox_core::store::{Key, Lease};

use super::rows::References;
use super::time::{micros, period_of};
use super::trail::Trail;
use crate::after_publish::AfterPublish;
use crate::database::Database;
use crate::holes;
use crate::statement::Value;

/// A clock that is set back by less delays nothing much.
const LEAST_SETBACK: Duration = Duration::from_secs(1);

pub(crate) struct Failure<'a> {
    /// `None` for a dead row.
    pub after: Option<Duration>,
    pub counted: bool,
    pub holds: bool,
    pub error: &'a str,
}

impl<D: 'static> Database<D> {
    /// Marks or deletes them, which every database can.
    pub async fn settle_published(&self, how: AfterPublish, rows: &References) -> Result<()> {
        match how {
            AfterPublish::Delete => self.execute("delete_published", &rows.holes([])).await,
            _ => self.execute("mark_published", &rows.holes([])).await,
        }
    }

    /// `after` is -1 for a dead row.
    pub(crate) async fn record_failures(&self, rows: &References<Failure<'_>>) -> Result<()> {
        let failures = || rows.0.iter().map(|(_, failure)| failure);
        let holes = holes![
            after = Value::each(failures(), |failure| failure.after.map_or(-1, micros)),
            counted = Value::each(failures(), |failure| failure.counted),
            holds = Value::each(failures(), |failure| failure.holds),
            error = Value::each(failures(), |failure| failure.error),
        ];
        self.execute("record_failures", &rows.holes(holes)).await
    }

    /// Each row says whether it becomes due.
    pub(crate) async fn park(&self, rows: &References<bool>) -> Result<()> {
        self.execute("park", &rows.holes(holes![due = Value::each(&rows.0, |&(_, due)| due)])).await
    }

    /// Moves up to `limit` rows whose time has come from a shelf to their topics.
    pub(crate) async fn take_from_shelf(&self, shelf: &[u8], limit: usize) -> Result<()> {
        self.execute("take_from_shelf", &holes![shelf, limit]).await
    }

    /// Makes those of these rows due that are parked with no time.
    pub(crate) async fn unblock(&self, ids: Vec<i64>) -> Result<()> {
        if ids.is_empty() {
            Ok(())
        } else {
            self.execute("unblock", &holes![count = ids.len(), id = ids]).await
        }
    }

    /// A live relay's row is written only by that relay, so relays never wait for each other.
    pub(crate) async fn claim(&self, claim: &Lease) -> Result<()> {
        if !claim.ttl.is_zero() && self.would_shorten(claim).await? {
            self.execute("end_waits", &[]).await?;
        }
        let holes = holes![
            relay = &*claim.relay,
            role = &*claim.role,
            shards = claim.shards.bits() as i64,
            ttl = micros(claim.ttl)
        ];
        self.execute("claim", &holes).await
    }

    /// That shows that the clock has been set back, so that parked rows would wait that much longer than they should.
    async fn would_shorten(&self, claim: &Lease) -> Result<bool> {
        let (leases, _) = self.leases().await?;
        Ok(leases
            .live
            .iter()
            .any(|lease| lease.relay == claim.relay && lease.ttl > claim.ttl + LEAST_SETBACK))
    }

    pub(crate) async fn forget_old_relays(&self) -> Result<()> {
        self.execute("forget_old_relays", &[]).await
    }

    /// Repairs those rows that are as they were listed, and returns how many.
    pub async fn repair(&self, repair: Repair, rows: &References, trail: &mut Trail) -> Result<u64> {
        self.change_on_record(Action::from(repair).as_str(), &rows.holes([]), trail).await
    }

    /// Has early rows wait for nothing, and returns how many. The consumer then admits them.
    pub(crate) async fn stop_waiting(&self, rows: &References, trail: &mut Trail) -> Result<u64> {
        self.change_on_record("stop_waiting", &rows.holes([]), trail).await
    }

    pub(crate) async fn erase_tail(&self, key: &str) -> Result<()> {
        self.execute("erase_tail", &holes![key_hash = Key::new(key).tail_hash()]).await
    }

    /// Times here are in microseconds since 1970.
    pub(crate) async fn delete_tails(&self, cutoff: i64, limit: usize) -> Result<u64> {
        self.change("delete_tails", &holes![cutoff, period = period_of(cutoff), limit]).await
    }

    pub(crate) async fn delete_links(&self, cutoff: i64, limit: usize) -> Result<u64> {
        self.change("delete_links", &holes![cutoff, limit]).await
    }

    pub(crate) async fn delete_expired(&self, ids: Vec<i64>, cutoff: i64) -> Result<u64> {
        self.change("delete_expired", &holes![count = ids.len(), id = ids, cutoff]).await
    }

    /// The markers of received rows are spared, because a row that is handled and not yet deleted would be handled
    /// again.
    pub(crate) async fn delete_markers(&self, from: Option<i64>, before: i64) -> Result<u64> {
        // The note comes first, so that no consumer trusts markers that have gone.
        let expiring: Vec<String> = self.column("expiring_consumers", &holes![from, before]).await?;
        if expiring.is_empty() {
            return Ok(0);
        }
        self.execute("note_expiry", &holes![expiring, before]).await?;
        self.change("delete_markers", &holes![from, before]).await
    }

    /// Deletes old claims of ids that have no marker and no row.
    pub(crate) async fn delete_claims(&self, before: i64, limit: usize) -> Result<u64> {
        self.change("delete_claims", &holes![before, limit]).await
    }

    /// Deletes the notes of skipped events that are as old as markers which their consumer has lost.
    pub(crate) async fn delete_skips(&self, before: i64, limit: usize) -> Result<u64> {
        self.change("delete_skips", &holes![before, limit]).await
    }

    /// Deletes notes of a discard whose markers have gone.
    pub(crate) async fn delete_discards(&self, limit: usize) -> Result<u64> {
        self.change("delete_discards", &holes![limit]).await
    }

    pub(crate) async fn delete_versions(&self, before: i64, limit: usize) -> Result<u64> {
        self.change("delete_versions", &holes![before, limit]).await
    }
}
