//! What the relay that reads the log has taken from it, and not yet settled.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use txoutbox_core::Event;
use txoutbox_core::Result;
use txoutbox_core::store::{Change, Read, Readiness, Row, RowId, RowRef};
use txoutbox_sql::database::Database;

use super::history::History;
use super::logged::Logged;
use super::reader::Reader;
use super::slot::Capture;
use super::standbys::Standbys;
use super::table::{self, Snapshot, ToStore, Writer};
use crate::Postgres;

/// Marks the id of a message from the log. A table row's id never has this bit.
const FROM_LOG: u128 = 1 << 127;
/// Above the position are the bits of `Session::histories`.
const POSITION_BITS: u32 = 112;
const LAST_CONFIRMATION: Duration = Duration::from_millis(250);
/// A parked message may still be in flight. If its row is forgotten by then, it is only sent again.
const REMEMBERED_PARKED: usize = 32_768;

pub(super) fn is_from_log(id: RowId) -> bool {
    id.0 & FROM_LOG != 0
}

struct Taken {
    logged: Logged,
    /// Its row in the table, once that is known.
    row: Option<RowRef>,
    /// The relay can have a message from an earlier session, which this one has not yet looked up.
    looked_up: bool,
}

#[derive(Default)]
pub(super) struct Session {
    pub reader: Option<Reader>,
    pub is_binary: bool,
    /// While rows from before the slot may be waiting: the highest id among them.
    pub backlog_to: Option<i64>,
    /// Whether some messages of the log have no id in our table: log-only ones, or a source table's.
    pub is_mixed: bool,
    pub capture: Capture,
    pub capture_checked: Option<Instant>,
    /// In log order.
    unsettled: BTreeMap<u128, Taken>,
    parked: BTreeMap<u128, RowRef>,
    last_taken: u128,
    complete_to: u64,
    standbys: Standbys,
    history: History,
    /// How many it has seen. The relay may still hold a message of an earlier one, from the same position.
    histories: u8,
}

impl Session {
    pub(super) fn is_new(&self) -> bool {
        self.last_taken == 0
    }

    /// Leaves a new session in its place.
    pub(super) fn end(&mut self) -> Self {
        std::mem::replace(
            self,
            Self { history: self.history.clone(), histories: self.histories, ..Self::default() },
        )
    }

    /// Sends the last confirmation, so that the next relay repeats nothing.
    pub(super) async fn close(mut self, database: &Database<Postgres>) {
        let settled = self.settled_to();
        let replicated = async {
            while self.standbys.allow(settled) < settled
                && self.standbys.look(database, settled).await.is_ok()
            {
                tokio::time::sleep(LAST_CONFIRMATION / 25).await;
            }
        };
        let _ = tokio::time::timeout(LAST_CONFIRMATION, replicated).await;
        self.confirm();
        if let Some(reader) = self.reader {
            reader.close().await;
        }
    }

    /// In another history it forgets what it has read, so that only the slot says where to go on.
    pub(super) fn enter(&mut self, history: History) {
        if history != self.history {
            *self = Self { history, histories: self.histories.wrapping_add(1), ..Self::default() };
        }
    }

    /// Drops the connection if the pool has moved to another server.
    pub(super) fn check_history(&mut self, started: Option<String>) -> Result<()> {
        self.history.check(started).inspect_err(|_| self.reader = None)
    }

    pub(super) async fn fresh(&mut self, database: &Database<Postgres>, read: &Read) -> Result<Vec<Row>> {
        if self.standbys.is_due() {
            self.standbys.look(database, self.settled_to()).await?;
        }
        loop {
            let ids = self.next_ids(read).await?;
            let before = self.unsettled.len();
            let rows = if ids.is_empty() { Vec::new() } else { self.rows(database, &ids).await? };
            self.confirm();
            // If all of them had been settled before, there may be more behind them.
            if !rows.is_empty() || self.unsettled.len() == before {
                return Ok(rows);
            }
        }
    }

    async fn rows(&mut self, database: &Database<Postgres>, ids: &[u128]) -> Result<Vec<Row>> {
        let mut snapshot = Snapshot::take(database).await?;
        self.check_history(snapshot.started.take())?;
        let rows = ids
            .iter()
            .map(|id| (*id, &self.unsettled[id].logged))
            .take_while(|(_, row)| snapshot.shows(row.origin.xid));
        let rows: Vec<_> = rows.collect();
        let stored = table::stored(database, rows.iter().filter_map(|(_, row)| row.id).collect()).await?;
        let keys = rows.iter().filter(|_| snapshot.any_held).filter_map(|(_, row)| row.key());
        let held = table::held_keys(database, keys.collect()).await?;

        let mut fresh = Vec::new();
        for id in rows.into_iter().map(|(id, _)| id).collect::<Vec<_>>() {
            let Some(Taken { logged, row: reference, looked_up }) = self.unsettled.get_mut(&id) else {
                continue;
            };
            *looked_up = true;
            match logged.id.and_then(|id| stored.get(&id)).filter(|row| row.is(logged)).map(|row| row.fresh) {
                Some(Some(row)) => *reference = Some(row),
                None if logged.deliver_at.is_none() || logged.id.is_none() => {}
                // It was settled before, or it was delayed and has been cancelled.
                _ => {
                    self.unsettled.remove(&id);
                    continue;
                }
            }
            let event = logged
                .defect
                .as_ref()
                .map_or_else(|| Ok(logged.event.clone()), |(reason, _)| Err(reason.clone()));
            let mut row = Row::new(RowRef { id: RowId(id), version: 0 }, 0, logged.key(), event);
            row.age = logged.origin.committed().elapsed().unwrap_or_default();
            row.remains = logged.defect.as_ref().map(|_| Event::new(logged.event.id(), logged.event.topic()));
            if logged.deliver_at.is_some() {
                row.readiness = Readiness::NotDue;
            } else if row.order_key.as_ref().is_some_and(|key| held.contains(key)) {
                row.readiness = Readiness::Held;
            }
            fresh.push(row);
        }
        Ok(fresh)
    }

    /// The first messages that the relay does not have, taking more from the reader as needed.
    async fn next_ids(&mut self, read: &Read) -> Result<Vec<u128>> {
        let skip: HashSet<_> = read.skip.iter().map(|id| id.0).collect();
        // The relay bounds the memory of what it has, but it is given only the reason for a defect.
        let defective =
            self.unsettled.iter().filter(|(id, taken)| taken.logged.defect.is_some() && skip.contains(id));
        let (mut ids, mut bytes, mut from) =
            (Vec::new(), defective.map(|(_, taken)| taken.logged.size()).sum::<usize>(), 0);
        if bytes > read.bytes {
            return Ok(ids);
        }
        loop {
            for (&id, taken) in self.unsettled.range(from..).filter(|(id, _)| !skip.contains(id)) {
                ids.push(id);
                bytes +=
                    taken.logged.defect.as_ref().map_or(taken.logged.event.size(), |_| taken.logged.size());
                if ids.len() >= read.rows || bytes >= read.bytes {
                    return Ok(ids);
                }
            }
            from = self.last_taken + 1;
            let Some(reader) = &mut self.reader else { return Ok(ids) };
            let Some(batch) = reader.next().await.inspect_err(|_| self.reader = None)? else {
                return Ok(ids);
            };
            for row in batch.rows {
                // A new connection starts again from the last confirmation.
                let id = FROM_LOG | u128::from(self.histories) << POSITION_BITS | row.origin.position();
                if id > self.last_taken {
                    (self.last_taken, self.is_mixed) = (id, self.is_mixed || row.id.is_none());
                    self.unsettled.insert(id, Taken { logged: row, row: None, looked_up: false });
                }
            }
            self.complete_to = self.complete_to.max(batch.complete_to);
        }
    }

    /// The row in the table that the relay means by `reference`, if there is one.
    pub(super) fn in_table(&self, reference: RowRef) -> Option<RowRef> {
        let id = reference.id.0;
        if !is_from_log(reference.id) {
            return Some(reference);
        }
        self.unsettled.get(&id).map_or_else(|| self.parked.get(&id).copied(), |taken| taken.row)
    }

    /// Gives a row in the table to each message that is to be parked or dead.
    pub(super) async fn store_unpublished(
        &mut self,
        database: &Database<Postgres>,
        writer: &dyn Writer,
        changes: &[(RowRef, Change)],
    ) -> Result<()> {
        let unpublished = changes.iter().filter(|(_, change)| *change != Change::Published);
        let mut ids: Vec<_> = unpublished.map(|(reference, _)| reference.id.0).collect();
        ids.sort_unstable();
        ids.dedup();
        let mut rows = Vec::new();
        ids.retain(|id| {
            let Some(Taken { logged, row, .. }) = self.unsettled.get(id) else { return false };
            // Held rows are ordered by id, and a message that has none would get a later one than those behind it.
            let renumbers = self.is_mixed && logged.key().is_some();
            let (id, moves) = (logged.id.filter(|_| !renumbers), logged.id.filter(|_| row.is_some()));
            let is_needed = row.is_none_or(|row| renumbers && row.version == 0);
            rows.extend(is_needed.then_some(ToStore { logged, id, moves }));
            is_needed
        });
        let rows = table::store(database, writer, &rows).await?;
        for (id, stored) in ids.into_iter().zip(rows) {
            self.unsettled.entry(id).and_modify(|taken| taken.row = Some(stored));
        }
        Ok(())
    }

    /// A message that was not looked up may have a row that is still pending, so it is offered again.
    pub(super) fn settled(&mut self, changes: &[(RowRef, Change)]) {
        for (reference, change) in changes {
            if let Entry::Occupied(taken) = self.unsettled.entry(reference.id.0)
                && taken.get().looked_up
                && let (Some(row), Change::Park { .. }) = (taken.remove().row, change)
            {
                self.parked.insert(reference.id.0, row);
            }
        }
        while self.parked.len() > REMEMBERED_PARKED {
            self.parked.pop_first();
        }
        self.confirm();
    }

    /// Everything in the log up to here is published or durably parked.
    fn settled_to(&self) -> u64 {
        self.unsettled
            .first_key_value()
            .map_or(self.complete_to, |(_, taken)| taken.logged.origin.resume_from)
    }

    fn confirm(&self) {
        if let Some(reader) = &self.reader {
            reader.confirm(self.standbys.allow(self.settled_to()));
        }
    }
}
