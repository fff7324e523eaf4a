//! Finds the rows to send, within a byte budget, and never loads one that is far past a limit.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use txoutbox_core::Result;
use txoutbox_core::store::{Key, Read, Row};

use crate::database::Database;
use crate::operations::{Found, LARGEST_CONTENTS, SHELVES, id_and_stamp};
use crate::statement::Hole;

/// Each key of a read costs about as much as two rows. So while keys have this many rows waiting, a
/// read takes fewer keys, with longer runs.
const LONG_RUN: usize = 8;
/// Passing over this many rows costs more than planning, so asking first would save nothing.
const LONG_SKIP: usize = 200;

/// What it remembers between reads. Losing that costs only time.
#[derive(Debug, Default)]
pub struct Reader {
    found_nothing: AtomicBool,
    typical_bytes: AtomicUsize,
    due_reads: AtomicUsize,
    /// How many rows each due key is expected to have.
    due_run: AtomicUsize,
}

fn id_of(found: &Found) -> i64 {
    id_and_stamp(found.row.reference.id).0
}

impl Reader {
    /// Whether the last read of fresh rows found none.
    pub fn is_idle(&self) -> bool {
        self.found_nothing.load(Relaxed)
    }

    /// `own` fills the holes that only this database's statements have. With `doubtful` it first asks
    /// whether there are any.
    pub async fn fresh<D: 'static>(
        &self,
        database: &Database<D>,
        read: &Read,
        own: &[Hole<'_>],
        doubtful: bool,
    ) -> Result<Vec<Row>> {
        let doubtful = doubtful && read.skip.len() < LONG_SKIP;
        if read.shards.is_empty() || doubtful && !database.any_fresh(read, own).await? {
            return Ok(Vec::new());
        }
        // Rows that vanish between the two steps may have others behind them.
        loop {
            let (limit, share) = self.limit_and_share(read);
            let found = database.fresh(read, limit, share, own).await?;
            self.found_nothing.store(found.is_empty(), Relaxed);
            let rows = self.complete(database, read, found).await?;
            if !rows.is_empty() || self.is_idle() {
                return Ok(rows);
            }
        }
    }

    /// The steps have separate snapshots. That is safe because a key's earlier rows are always parked
    /// before its later ones, so a row can leave a run between steps but cannot appear ahead of it.
    pub(crate) async fn due<D: 'static>(&self, database: &Database<D>, read: &Read) -> Result<Vec<Row>> {
        if read.shards.is_empty() {
            return Ok(Vec::new());
        }
        let (rows, share) = self.limit_and_share(read);
        let (keys, mut ids) = self.due_heads(database, read, rows).await?;
        let heads = keys.len() + ids.len();
        if heads == 0 {
            return Ok(Vec::new());
        }
        let run = (rows / heads).min(read.rows_per_key);
        if run > 1 && !keys.is_empty() {
            ids.extend(database.held_ids(&Vec::from_iter(keys.into_keys()), run).await?);
        } else {
            ids.extend(keys.into_values());
        }
        let runs_were_full = ids.len() == heads * run;
        self.due_run.store(ids.len() / heads * (1 + usize::from(runs_were_full)), Relaxed);
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        ids.sort_unstable();
        let mut found = database.rows_by_id(ids, share).await?;
        found.retain(|found| found.waits);
        self.complete(database, read, found).await
    }

    /// The due keys with their heads, and the due rows that have no key. A paused topic's backlog is
    /// never scanned. Each read starts at another topic, so that one cannot starve the rest.
    async fn due_heads<D: 'static>(
        &self,
        database: &Database<D>,
        read: &Read,
        rows: usize,
    ) -> Result<(BTreeMap<Key, i64>, Vec<i64>)> {
        let is_shelf = |topic: &Key| SHELVES.contains(&topic.as_bytes());
        let mut topics = database.due_topics().await?;
        if topics.iter().any(is_shelf) {
            for shelf in topics.iter().filter(|topic| is_shelf(topic)) {
                database.take_from_shelf(shelf.as_bytes(), rows).await?;
            }
            topics = database.due_topics().await?;
        }
        let skipped: HashSet<_> = read.skip_topics.iter().map(String::as_bytes).collect();
        topics.retain(|topic| !is_shelf(topic) && !skipped.contains(topic.as_bytes()));
        let (before, from) = topics.split_at(self.due_reads.fetch_add(1, Relaxed) % topics.len().max(1));

        let limit = rows.div_ceil(self.due_run.load(Relaxed).clamp(1, LONG_RUN));
        let mut heads = Vec::new();
        for topics in [from, before] {
            if !topics.is_empty() && heads.len() < limit {
                heads.extend(database.due_heads(read, topics, limit - heads.len()).await?);
            }
        }
        let mut keys = BTreeMap::new();
        let mut ids = Vec::new();
        let mut delayed = Vec::new();
        for head in heads {
            match head.key {
                // Two snapshots can each have a head for one key.
                Some(key) => drop(keys.entry(key).or_insert(head.id)),
                None if head.delayed => delayed.push(head.id),
                None => ids.push(head.id),
            }
        }
        if !delayed.is_empty() {
            ids.extend(database.uncancelled(delayed).await?);
        }
        Ok((keys, ids))
    }

    /// How many rows to ask for, and how large each may be if all of them are to fit.
    fn limit_and_share(&self, read: &Read) -> (usize, usize) {
        let expected = read.bytes / self.typical_bytes.load(Relaxed).max(1);
        let limit = read.rows.min(expected.saturating_mul(2).max(16));
        (limit, (read.bytes / limit.max(1)).min(LARGEST_CONTENTS))
    }

    /// Keeps the rows that fit, and fetches the contents of the large ones among them.
    async fn complete<D: 'static>(
        &self,
        database: &Database<D>,
        read: &Read,
        mut found: Vec<Found>,
    ) -> Result<Vec<Row>> {
        // Sorted here, because a database would carry the payloads through its sort.
        found.sort_unstable_by_key(id_of);
        let mut bytes = 0;
        let mut fitting = 0;
        while bytes < read.bytes && fitting < found.len() {
            bytes += found[fitting].bytes;
            fitting += 1;
        }
        found.truncate(fitting);
        if !found.is_empty() {
            self.typical_bytes.store(bytes / found.len(), Relaxed);
        }
        let large: Vec<_> = found.iter().filter(|found| !found.complete).map(id_of).collect();
        let mut events = HashMap::new();
        if !large.is_empty() {
            let loaded = database.rows_by_id(large, LARGEST_CONTENTS).await?;
            events.extend(loaded.into_iter().map(|found| (found.row.reference.id, found.row.event)));
        }
        let rows = found.into_iter().filter_map(|Found { mut row, complete, .. }| {
            if !complete {
                row.event = events.remove(&row.reference.id)?;
            }
            Some(row)
        });
        Ok(rows.collect())
    }
}
