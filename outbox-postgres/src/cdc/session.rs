//! What the relay that reads the log has taken from it, and not yet settled.

use std::collections::{BTreeMap, HashSet};

use txoutbox_core::Result;
use txoutbox_core::store::{Change, Read, Readiness, Row, RowId, RowRef};
use txoutbox_sql::dialect::Database;

use super::logged::Logged;
use super::reader::Reader;
use super::table::{self, Snapshot, Writer};
use crate::Postgres;

/// Marks the id of a message from the log. A table row's id never has this bit.
const FROM_LOG: u128 = 1 << 127;
/// A parked message may still be in flight. If its row is forgotten by then, it is only sent again.
const REMEMBERED_PARKED: usize = 32_768;

pub(super) fn is_from_log(id: RowId) -> bool {
    id.0 & FROM_LOG != 0
}

#[derive(Default)]
pub(super) struct Session {
    pub reader: Option<Reader>,
    /// While rows from before the slot may be waiting: the highest id among them.
    pub backlog_to: Option<i64>,
    /// In log order, each with its row in the table once that is known.
    unsettled: BTreeMap<u128, (Logged, Option<RowRef>)>,
    parked: BTreeMap<u128, RowRef>,
    last_taken: u128,
    complete_to: u64,
}

impl Session {
    pub(super) fn is_new(&self) -> bool {
        self.last_taken == 0
    }

    pub(super) async fn fresh(&mut self, database: &Database<Postgres>, read: &Read) -> Result<Vec<Row>> {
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
        let snapshot = Snapshot::take(database).await?;
        let rows = ids
            .iter()
            .map(|id| (*id, &self.unsettled[id].0))
            .take_while(|(_, row)| snapshot.shows(row.origin.xid));
        let rows: Vec<_> = rows.collect();
        let stored = table::stored(database, rows.iter().filter_map(|(_, row)| row.id).collect()).await?;
        let keys = rows.iter().filter(|_| snapshot.any_held).filter_map(|(_, row)| row.key());
        let held = table::held_keys(database, keys.collect()).await?;

        let mut fresh = Vec::new();
        for id in rows.into_iter().map(|(id, _)| id).collect::<Vec<_>>() {
            let Some((logged, reference)) = self.unsettled.get_mut(&id) else { continue };
            match logged.id.and_then(|id| stored.get(&id)).filter(|row| row.is(logged)).map(|row| row.fresh) {
                Some(Some(row)) => *reference = Some(row),
                None if !logged.delayed => {}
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
            row.age = logged.origin.age();
            if logged.delayed {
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
        let (mut ids, mut bytes, mut from) = (Vec::new(), 0, 0);
        loop {
            for (&id, (row, _)) in self.unsettled.range(from..).filter(|(id, _)| !skip.contains(id)) {
                ids.push(id);
                bytes += row.event.size();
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
                let id = FROM_LOG | row.origin.position();
                if id > self.last_taken {
                    self.last_taken = id;
                    self.unsettled.insert(id, (row, None));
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
        self.unsettled.get(&id).map_or_else(|| self.parked.get(&id).copied(), |(_, row)| *row)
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
        ids.retain(|id| self.unsettled.get(id).is_some_and(|(_, row)| row.is_none()));
        ids.sort_unstable();
        ids.dedup();
        let rows =
            table::store(database, writer, &ids.iter().map(|id| &self.unsettled[id].0).collect::<Vec<_>>())
                .await?;
        for (id, stored) in ids.into_iter().zip(rows) {
            self.unsettled.entry(id).and_modify(|(_, row)| *row = Some(stored));
        }
        Ok(())
    }

    pub(super) fn settled(&mut self, changes: &[(RowRef, Change)]) {
        for (reference, change) in changes {
            if let (Some((_, Some(row))), Change::Park { .. }) =
                (self.unsettled.remove(&reference.id.0), change)
            {
                self.parked.insert(reference.id.0, row);
            }
        }
        while self.parked.len() > REMEMBERED_PARKED {
            self.parked.pop_first();
        }
        self.confirm();
    }

    /// Confirms the log only as far as everything in it is published or durably parked.
    fn confirm(&self) {
        let position =
            self.unsettled.first_key_value().map_or(self.complete_to, |(_, (row, _))| row.origin.resume_from);
        if let Some(reader) = &self.reader {
            reader.confirm(position);
        }
    }
}
