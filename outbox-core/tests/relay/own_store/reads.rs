use std::time::Instant;

use txoutbox_core::store::{Read, Readiness, Row, RowId, RowRef};

use super::table::{Record, State, Table};

impl Table {
    pub(super) fn fresh(&self, read: &Read) -> Vec<Row> {
        let heads = self.heads();
        let fresh = self.records.iter().filter(|(_, record)| record.state == State::Fresh);
        within(read, fresh, |record| {
            if record.not_before > Instant::now() {
                Readiness::NotDue
            } else if record.key.is_some() && heads.iter().any(|(_, head)| head.key == record.key) {
                Readiness::Held
            } else {
                Readiness::Ready
            }
        })
    }

    pub(super) fn due(&self, read: &Read) -> Vec<Row> {
        let due_at = |record: &Record| match record.state {
            State::Parked(due) => due.filter(|&due| due <= Instant::now()),
            _ => None,
        };
        let mut heads = self.heads();
        heads.retain(|(_, head)| {
            due_at(head).is_some() && !read.skip_topics.iter().any(|topic| topic == head.event.topic())
        });
        heads.sort_by_key(|(_, head)| due_at(head));
        within(read, heads, |_| Readiness::Ready)
    }

    pub(super) fn is_drained(&self) -> bool {
        let fresh = self.records.iter().filter(|(_, record)| record.state == State::Fresh);
        let waits = |record: &Record| {
            matches!(record.state, State::Dead { .. }) || record.not_before > Instant::now()
        };
        fresh.chain(self.heads()).all(|(_, record)| waits(record))
    }
}

/// The first of these records that `read` has room for. This store has only shard 0.
fn within<'a>(
    read: &Read,
    records: impl IntoIterator<Item = (&'a u128, &'a Record)>,
    readiness: impl Fn(&Record) -> Readiness,
) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut bytes = 0;
    for (&id, record) in records {
        if !read.shards.contains(0) || rows.len() == read.rows || bytes >= read.bytes {
            break;
        } else if !read.skip.contains(&RowId(id)) {
            let reference = RowRef { id: RowId(id), version: record.version };
            let mut row = Row::new(reference, 0, record.key.clone(), Ok(record.event.clone()));
            row.readiness = readiness(record);
            row.attempts = record.attempts;
            row.age = record.not_before.elapsed();
            bytes += record.event.size();
            rows.push(row);
        }
    }
    rows
}
