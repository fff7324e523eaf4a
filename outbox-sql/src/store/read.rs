//! Finding the rows to send.

use std::sync::atomic::Ordering;

use txoutbox_core::Result;
use txoutbox_core::store::{Read, Row, Shards};

use super::SqlStore;
use super::load::{self, HELD, NOT_DUE, READY, Selection, UNREADABLE_TIME, id_and_stamp};
use crate::dialect::{Dialect, Floor, List, any_held, held_rows, join, order_key};

/// Each key of a read costs about as much as two rows. So while keys have this many rows waiting, a
/// read takes fewer keys, with longer runs.
const LONG_RUN: usize = 8;

/// The first held row of a key, or a keyless row, that is due.
struct Head {
    id: i64,
    key: Option<Vec<u8>>,
    delayed: bool,
}

pub(super) fn in_shards<D: Dialect>(shards: Shards) -> String {
    match shards {
        Shards::ALL => "1 = 1".to_owned(),
        Shards::NONE => "1 = 0".to_owned(),
        _ => format!("{} IN ({})", load::shard::<D>(), join(shards.iter())),
    }
}

fn wanted<D: Dialect>(read: &Read) -> String {
    let stamps: Vec<_> = read.skip.iter().map(|&id| id_and_stamp(id).1).collect();
    let shards = in_shards::<D>(read.shards);
    if stamps.is_empty() { shards } else { format!("{} AND {shards}", D::not_in(D::STAMP, &stamps)) }
}

impl<D: Dialect> SqlStore<D> {
    /// `FROM … WHERE …` for the unpublished rows in one `state`.
    fn in_state(&self, state: &str) -> String {
        let (table, index) = (self.database.name(""), D::use_index(&self.database.table, "_unpublished"));
        format!(
            "FROM {table} o {index} WHERE o.published_at IS NULL AND {}",
            D::leading_equals("o.state", state)
        )
    }

    fn is_head(&self) -> String {
        let first = held_rows::<D>(&self.database.table, "h.id", "o.held_key", 1);
        format!("(o.held_key IS NULL OR o.id = ({first}))")
    }

    pub(super) async fn read_fresh(&self, read: &Read) -> Result<Vec<Row>> {
        let mut remembered = self.memory.floor.lock().await;
        // Put back only on success, so that an error or a cancellation resets it.
        let mut floor = std::mem::take(&mut *remembered);
        let above_floor =
            floor.condition(&self.database, read.shards).await?.unwrap_or_else(|| "1 = 1".into());
        let from = format!("{} AND {above_floor} AND {}", self.in_state("0"), wanted::<D>(read));

        // An idle relay asks a question that is cheaper to plan.
        let idle = self.memory.last_read_was_empty.load(Ordering::Relaxed)
            && match floor.has_news(&self.database).await? {
                Some(news) => !news,
                None => self
                    .database
                    .int(&format!("SELECT 1 {from} ORDER BY o.state, o.id LIMIT 1"))
                    .await?
                    .is_none(),
            };
        let rows = if idle { Vec::new() } else { self.load_fresh(from, read).await? };
        self.memory.last_read_was_empty.store(rows.is_empty(), Ordering::Relaxed);

        let seen = rows.first().map(|row| row.reference.id).into_iter().chain(read.skip.iter().copied());
        floor.raise(seen.map(|id| id_and_stamp(id).0).min());
        *remembered = floor;
        Ok(rows)
    }

    /// A delayed row is parked even when its time has come, so that `due` alone guards `cancel`.
    async fn load_fresh(&self, from: String, read: &Read) -> Result<Vec<Row>> {
        let (key, table) = (order_key::<D>(), &self.database.table);
        let any_held = any_held::<D>(table);
        let readiness = format!(
            "CASE WHEN o.deliver_at IS NULL THEN coalesce(CASE WHEN {any_held} THEN ({}) END, {READY})
                  WHEN {} IS NULL THEN {UNREADABLE_TIME} ELSE {NOT_DUE} END",
            held_rows::<D>(table, &HELD.to_string(), &key, 1),
            D::deliver_at()
        );
        let selection = Selection {
            from,
            index_order: Some("o.state, o.id"),
            rows: read.rows,
            bytes: read.bytes,
            key,
            readiness,
        };
        self.memory.loader.rows(&self.database, selection).await
    }

    /// The steps have separate snapshots. That is safe because a key's earlier rows are always parked
    /// before its later ones, so a row can leave a run between steps but cannot appear ahead of it.
    pub(super) async fn read_due(&self, read: &Read) -> Result<Vec<Row>> {
        let (database, now) = (&self.database, D::NOW);
        let limit = read.rows.div_ceil(self.memory.due_run.load(Ordering::Relaxed).clamp(1, LONG_RUN));
        let heads = self.due_heads(read, limit).await?;
        if heads.is_empty() {
            return Ok(Vec::new());
        }
        // Waits for a transaction that cancelled one of these before its time, and is still open.
        let delayed: Vec<_> = heads.iter().filter(|head| head.delayed).map(|head| head.id).collect();
        if !delayed.is_empty() {
            let sql = D::update(&database.name(""), &List::new(delayed), "version = o.version", "1 = 1");
            database.pool.execute(&sql).await?;
        }

        let run = (read.rows / heads.len()).min(read.rows_per_key);
        let keys: Vec<_> = heads.iter().filter_map(|head| head.key.as_deref()).filter(|_| run > 1).collect();
        let mut ids: Vec<_> =
            heads.iter().filter(|head| keys.is_empty() || head.key.is_none()).map(|head| head.id).collect();
        if !keys.is_empty() {
            ids.extend(
                database
                    .select(&D::held_prefixes(&database.table, &keys, run), |mut record| record.int())
                    .await?,
            );
        }
        let (found, runs_were_full) = (ids.len() / heads.len(), ids.len() == heads.len() * run);
        self.memory.due_run.store(found * (1 + usize::from(runs_were_full)), Ordering::Relaxed);
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let selection = Selection {
            from: format!(
                "FROM {} {} WHERE o.state = 1 OR o.held_key IS NOT NULL",
                D::list(&List::new(ids)),
                D::look_up(&database.name(""), "c_id")
            ),
            index_order: None,
            rows: read.rows,
            bytes: read.bytes,
            key: "o.held_key".to_owned(),
            readiness: format!(
                "CASE WHEN o.state = 2 OR o.due_at > {now} THEN {NOT_DUE}
                      WHEN o.deliver_at IS NOT NULL AND {} IS NULL THEN {UNREADABLE_TIME} ELSE {READY} END",
                D::deliver_at()
            ),
        };
        self.memory.loader.rows(database, selection).await
    }

    /// The index leads with the topic, so a paused topic's backlog is never scanned. Each read starts
    /// at another topic, so that one cannot starve the rest.
    async fn due_heads(&self, read: &Read, limit: usize) -> Result<Vec<Head>> {
        let database = &self.database;
        let mut topics =
            database.select(&D::due_topics(&database.table), |mut record| record.bytes()).await?;
        topics.retain(|topic| {
            !read.skip_topics.iter().any(|skipped| topic.as_deref() == Some(skipped.as_bytes()))
        });
        let start = self.memory.due_reads.fetch_add(1, Ordering::Relaxed) % topics.len().max(1);

        let mut heads = Vec::new();
        for topics in [&topics[start..], &topics[..start]] {
            if topics.is_empty() || heads.len() >= limit {
                continue;
            }
            let sql = format!(
                "SELECT o.id, o.held_key, CASE WHEN o.deliver_at IS NULL THEN 0 ELSE 1 END FROM {} o {}
                 WHERE o.due_topic IN ({}) AND o.due_at <= {} AND {} AND {}
                 ORDER BY o.due_topic, o.due_at LIMIT {}",
                database.name(""),
                D::use_index(&database.table, "_due"),
                join(topics.iter().flatten().map(|topic| D::key(topic))),
                D::NOW,
                wanted::<D>(read),
                self.is_head(),
                limit - heads.len()
            );
            let head = |mut record: crate::drivers::Record| Head {
                id: record.int(),
                key: record.bytes(),
                delayed: record.int() == 1,
            };
            heads.extend(database.select(&sql, head).await?);
        }
        // Two snapshots can each have a head for one key.
        let mut seen = std::collections::HashSet::new();
        heads.retain(|head| head.key.clone().is_none_or(|key| seen.insert(key)));
        Ok(heads)
    }

    pub(super) async fn has_nothing_to_send(&self) -> Result<bool> {
        let due = format!("coalesce({} <= {}, true)", D::deliver_at(), D::NOW);
        let sql = format!(
            "SELECT coalesce((SELECT 1 {} AND {due} LIMIT 1), (SELECT 1 {} AND {due} AND {} LIMIT 1))",
            self.in_state("0"),
            self.in_state("1"),
            self.is_head()
        );
        Ok(self.database.int(&sql).await?.is_none())
    }
}
