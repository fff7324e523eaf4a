//! What the relay that reads the log has taken from it, and not yet settled.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use txoutbox_core::Event;
use txoutbox_core::Result;
use txoutbox_core::store::{Change, Read, Readiness, Row, RowId, RowRef};
use txoutbox_postgres::Postgres;
use txoutbox_sql::database::Database;
use txoutbox_sql::operations::id_and_stamp;

use crate::emitted::Forgeries;
use crate::history::History;
use crate::logged::Logged;
use crate::reader::Reader;
use crate::signatures::Secrets;
use crate::slot::Capture;
use crate::snapshot::Snapshot;
use crate::standbys::Standbys;
use crate::table::{self, Placement, ToPark, Writer};
use crate::unsettled::Unsettled;

/// Marks the id of a message from the log. A table row's id never has this bit.
const FROM_LOG: u128 = 1 << 127;
/// Between the position and that bit is the session's number.
const POSITION_BITS: u32 = 112;
const SESSION_NUMBERS: u16 = 1 << (127 - POSITION_BITS);
/// Freeing this many messages would hold up the next sends for longer than handing them to another thread does.
const FREED_ELSEWHERE: usize = 256;
const LAST_CONFIRMATION: Duration = Duration::from_millis(250);
/// A parked message may still be in flight. If its row is forgotten by then, it is only sent again.
const REMEMBERED_PARKED: usize = 32_768;

pub(crate) fn is_from_log(id: RowId) -> bool {
    id.0 & FROM_LOG != 0
}

struct Taken {
    logged: Logged,
    /// Its row in the table, once that is known.
    row: Option<RowRef>,
}

#[derive(Default)]
pub(crate) struct Session {
    pub reader: Option<Reader>,
    pub is_binary: bool,
    /// The highest id among the rows from before the slot, while any of them may be waiting.
    pub backlog_to: Option<i64>,
    /// Whether some messages of the log have no id in our table: log-only ones, or a source table's.
    pub is_mixed: bool,
    pub capture: Capture,
    pub capture_checked: Option<Instant>,
    /// The unsettled messages, in log order.
    unsettled: Unsettled<Taken>,
    /// Whether any of them has had a defect.
    has_had_defects: bool,
    parked: BTreeMap<u128, RowRef>,
    last_taken: u128,
    complete_to: u64,
    standbys: Standbys,
    history: History,
    /// It is in the id of each message, so that a change to a message of an earlier session does nothing. Such changes
    /// have gaps, where that session had ended, and would park a key's later message before an earlier one. This session
    /// offers those messages again, in order.
    number: u16,
    pub secrets: Secrets,
    forgeries: Forgeries,
}

impl Session {
    pub(crate) fn is_new(&self) -> bool {
        self.last_taken == 0
    }

    /// Leaves a new session in its place.
    pub(crate) fn end(&mut self) -> Self {
        let number = if self.is_new() { self.number } else { (self.number + 1) % SESSION_NUMBERS };
        std::mem::replace(self, Self { history: self.history.clone(), number, ..Self::default() })
    }

    /// Sends the last confirmation, so that the next relay repeats nothing.
    pub(crate) async fn close(mut self, database: &Database<Postgres>) {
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

    /// If the history is another, the session forgets what it has read, so that only the slot says where to go on.
    pub(crate) fn enter(&mut self, history: History) {
        if history != self.history {
            self.end();
            self.history = history;
        }
    }

    /// Drops the connection if the pool has moved to another server.
    pub(crate) fn check_history(&mut self, started: Option<String>) -> Result<()> {
        self.history.check(started).inspect_err(|_| self.reader = None)
    }

    pub(crate) async fn fresh(&mut self, database: &Database<Postgres>, read: &Read) -> Result<Vec<Row>> {
        if self.standbys.is_due() {
            self.standbys.look(database, self.settled_to()).await?;
        }
        loop {
            let ids = self.next_ids(read).await?;
            let before = self.unsettled.len();
            let rows = if ids.is_empty() { Vec::new() } else { self.rows(database, ids).await? };
            self.confirm();
            // If all of them had been settled before, there may be more behind them.
            if !rows.is_empty() || self.unsettled.len() == before {
                return Ok(rows);
            }
        }
    }

    async fn rows(&mut self, database: &Database<Postgres>, mut ids: Vec<u128>) -> Result<Vec<Row>> {
        let mut snapshot = Snapshot::take(database).await?;
        self.check_history(snapshot.started.take())?;
        let in_table = self.keep_the_genuine(database, &snapshot, &mut ids).await?;
        let stored = table::stored(database, in_table).await?;
        // Another relay may have parked one of them since the snapshot, and that one is left out below.
        let any_held = snapshot.any_held || stored.values().any(|row| row.fresh.is_none());
        let keys = self.unsettled.among(if any_held { &ids } else { &[] });
        let keys = keys.filter_map(|(_, taken)| taken.logged.key()).collect();
        let held = table::held_keys(database, keys).await?;

        let now = SystemTime::now();
        let mut settled = Vec::new();
        let mut fresh = Vec::with_capacity(ids.len());
        for (id, Taken { logged, row: reference }) in self.unsettled.among(&ids) {
            match logged.id.and_then(|id| stored.get(&id)).filter(|row| row.is(logged)).map(|row| row.fresh) {
                Some(Some(row)) => *reference = Some(row),
                None if logged.deliver_at.is_none() || logged.id.is_none() => {}
                // The message was settled before, or it was delayed and has been cancelled.
                _ => {
                    settled.push(id);
                    continue;
                }
            }
            let event = logged
                .defect
                .as_ref()
                .map_or_else(|| Ok(logged.event.clone()), |(reason, _)| Err(reason.clone()));
            let mut row = Row::new(RowRef { id: RowId(id), version: 0 }, 0, logged.key(), event);
            row.age = now.duration_since(logged.origin.committed()).unwrap_or_default();
            row.remains = logged.defect.as_ref().map(|_| Event::new(logged.event.id(), logged.event.topic()));
            if logged.deliver_at.is_some() {
                row.readiness = Readiness::NotDue;
            } else if row.order_key.as_ref().is_some_and(|key| held.contains(key)) {
                row.readiness = Readiness::Held;
            }
            fresh.push(row);
        }
        for id in settled {
            self.unsettled.remove(id);
        }
        Ok(fresh)
    }

    /// Cuts `ids` short at the first message that is not visible yet, and forgets those that are forged. It returns the
    /// ids that the rest have in the table.
    async fn keep_the_genuine(
        &mut self,
        database: &Database<Postgres>,
        snapshot: &Snapshot,
        ids: &mut Vec<u128>,
    ) -> Result<Vec<i64>> {
        self.secrets.forget_an_old_snapshot();
        let mut genuine = Vec::with_capacity(ids.len());
        let mut forged = Vec::new();
        let mut in_table = Vec::new();
        for (id, Taken { logged, .. }) in self.unsettled.among(ids) {
            if !snapshot.shows(logged.origin.xid) {
                break;
            }
            if let Some(signed) = &logged.unchecked {
                if !self.secrets.were_read_after(logged.origin.xid) {
                    self.secrets.refresh(database, snapshot).await?;
                }
                if !self.secrets.have_signed(signed, logged.origin.xid) {
                    forged.push(id);
                    continue;
                }
            }
            logged.unchecked = None;
            in_table.extend(logged.id);
            genuine.push(id);
        }
        for taken in forged.iter().filter_map(|&id| self.unsettled.remove(id)) {
            self.forgeries.note(taken.logged.origin);
        }
        *ids = genuine;
        Ok(in_table)
    }

    /// The first messages that the relay does not have, taking more from the reader as needed.
    async fn next_ids(&mut self, read: &Read) -> Result<Vec<u128>> {
        let skip: foldhash::HashSet<_> = read.skip.iter().map(|id| id.0).collect();
        // The relay bounds the memory of what it has, but it is given only the reason for a defect.
        let given = self.unsettled.from(0, |id| self.has_had_defects && skip.contains(&id));
        let defective = given.filter(|(_, taken)| taken.logged.defect.is_some());
        let mut ids = Vec::new();
        let mut bytes = defective.map(|(_, taken)| taken.logged.size()).sum::<usize>();
        let mut from = 0;
        if bytes > read.bytes {
            return Ok(ids);
        }
        loop {
            for (id, taken) in self.unsettled.from(from, |id| !skip.contains(&id)) {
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
                let id = FROM_LOG | u128::from(self.number) << POSITION_BITS | row.origin.position();
                if id > self.last_taken {
                    self.last_taken = id;
                    self.is_mixed = self.is_mixed || row.id.is_none();
                    self.has_had_defects |= row.defect.is_some();
                    self.unsettled.push(id, Taken { logged: row, row: None });
                }
            }
            self.complete_to = self.complete_to.max(batch.complete_to);
        }
    }

    /// The row in the table that the relay means by `reference`, if there is one.
    pub(crate) fn in_table(&self, reference: RowRef) -> Option<RowRef> {
        let id = reference.id.0;
        if !is_from_log(reference.id) {
            return Some(reference);
        }
        self.unsettled.get(id).map_or_else(|| self.parked.get(&id).copied(), |taken| taken.row)
    }

    /// The row of a message that is no longer taken from the log. Until then, a writer may delete the row and still
    /// have the message sent.
    pub(crate) fn only_in_table(&self, id: RowId) -> Option<RowId> {
        if is_from_log(id) { self.parked.get(&id.0).map(|row| row.id) } else { Some(id) }
    }

    /// Gives a parked row to each message that is to be parked, retried or dead, unless they all have their rows.
    pub(crate) async fn park_in_table(
        &mut self,
        database: &Database<Postgres>,
        writer: &dyn Writer,
        changes: &[(RowRef, Change)],
    ) -> Result<()> {
        // The map keeps them in log order.
        let mut to_park = BTreeMap::new();
        for (reference, change) in changes.iter().filter(|(_, change)| *change != Change::Published) {
            let Some(taken) = self.unsettled.get(reference.id.0) else { continue };
            // The sweep finds a key whose failure is then not recorded, but it finds no row without a key.
            let due = if let Change::Park { due } = change { *due } else { taken.logged.key().is_none() };
            let placement = self.placement(taken);
            to_park.entry(reference.id.0).or_insert(ToPark { logged: &taken.logged, placement, due });
        }
        if to_park.values().all(|message| matches!(message.placement, Placement::Stays(_))) {
            return Ok(());
        }
        let (ids, messages): (Vec<_>, Vec<_>) = to_park.into_iter().unzip();
        let rows = table::park(database, writer, &messages).await?;
        for (id, row) in ids.into_iter().zip(rows) {
            if let Some(taken) = self.unsettled.get_mut(id) {
                taken.row = Some(row);
            }
        }
        Ok(())
    }

    /// Held rows are ordered by id, and a message that has none would get a later one than the rows behind it. So
    /// where there are such messages, each row of a key gets a new id when it is parked.
    fn placement(&self, Taken { logged, row }: &Taken) -> Placement {
        let renumbers = self.is_mixed && logged.key().is_some();
        match *row {
            Some(row) if renumbers && row.version == 0 => Placement::Moves(id_and_stamp(row.id).0),
            Some(row) => Placement::Stays(row),
            None => Placement::New(logged.id.filter(|_| !renumbers)),
        }
    }

    pub(crate) fn settled(&mut self, changes: &[(RowRef, Change)]) {
        let mut done = Vec::with_capacity(changes.len());
        for (reference, change) in changes {
            let Some(taken) = self.unsettled.remove(reference.id.0) else { continue };
            if let (Some(row), Change::Park { .. }) = (taken.row, change) {
                self.parked.insert(reference.id.0, row);
            }
            done.push(taken.logged.event);
        }
        if done.len() >= FREED_ELSEWHERE {
            tokio::task::spawn_blocking(move || drop(done));
        }
        while self.parked.len() > REMEMBERED_PARKED {
            self.parked.pop_first();
        }
        self.confirm();
    }

    /// Everything in the log up to here is published or durably parked.
    fn settled_to(&self) -> u64 {
        self.unsettled.first().map_or(self.complete_to, |taken| taken.logged.origin.resume_from)
    }

    fn confirm(&self) {
        if let Some(reader) = &self.reader {
            reader.confirm(self.standbys.allow(self.settled_to()));
        }
    }
}
