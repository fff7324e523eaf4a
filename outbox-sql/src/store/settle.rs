//! Recording what became of rows.

use std::time::Duration;

use tokio::time::Instant;
use txoutbox_core::Result;
use txoutbox_core::store::{Change, RowRef, Scope};

use super::load::id_and_stamp;
use super::read::in_shards;
use super::{AfterPublish, SqlStore};
use crate::dialect::{Dialect, List, micros, order_key, parked};

/// Keeps a statement, with its error texts, well within a packet.
const FAILURES_PER_STATEMENT: usize = 1000;
const HEADS_PER_SWEEP: usize = 5000;
const EXTEND_ARCHIVE_EVERY: Duration = Duration::from_secs(3600);

struct Failure<'a> {
    reference: RowRef,
    /// `None` for a dead row.
    after: Option<Duration>,
    counted: bool,
    holds: bool,
    error: &'a str,
}

fn list<'a, T>(rows: &[T], reference: fn(&T) -> RowRef) -> List<'a> {
    List::new(rows.iter().map(|row| id_and_stamp(reference(row).id).0))
        .ints("c_stamp", |row| id_and_stamp(reference(&rows[row]).id).1)
        .ints("c_version", |row| reference(&rows[row]).version.into())
}

fn unchanged<D: Dialect>() -> String {
    format!("{} = c.c_stamp AND o.version = c.c_version AND o.published_at IS NULL", D::STAMP)
}

impl<D: Dialect> SqlStore<D> {
    /// A key's published rows come before its failed row, and that before its parked ones. So this
    /// order of statements applies a prefix of each key's changes wherever it stops.
    pub(super) async fn write_changes(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        let (mut published, mut failures, mut parks) = (Vec::new(), Vec::new(), Vec::new());
        for &(reference, ref change) in changes {
            match *change {
                Change::Published => published.push(reference),
                Change::Park { due } => parks.push((reference, due)),
                Change::Retry { after, counted, ref error } => {
                    failures.push(Failure { reference, after: Some(after), counted, holds: true, error });
                }
                Change::Dead { hold, ref error } => {
                    failures.push(Failure { reference, after: None, counted: true, holds: hold, error });
                }
            }
        }
        if !published.is_empty() {
            self.write_published(&list(&published, |reference| *reference)).await?;
        }
        for failures in failures.chunks(FAILURES_PER_STATEMENT) {
            self.write_failures(failures).await?;
        }
        if !parks.is_empty() {
            self.write_parks(&parks).await?;
        }
        Ok(())
    }

    async fn write_published(&self, list: &List<'_>) -> Result<()> {
        let (pool, table, now) = (&self.database.pool, self.database.name(""), D::NOW);
        let settled =
            format!("published_at = {now}, state = 0, held_key = NULL, due_topic = NULL, due_at = NULL");
        match self.after_publish {
            AfterPublish::Mark => pool.execute(&D::update(&table, list, &settled, &unchanged::<D>())).await,
            AfterPublish::Delete => pool.execute(&D::delete(&table, list, &unchanged::<D>())).await,
            AfterPublish::Archive => {
                let mut extended = self.memory.archive_extended.lock().await;
                // Put back only on success, in case a missing partition was the cause.
                let mut at = extended.take().filter(|at| at.elapsed() < EXTEND_ARCHIVE_EVERY);
                if at.is_none() {
                    pool.execute(&format!("SELECT {}()", self.database.name("_extend_archive"))).await?;
                    at = Some(Instant::now());
                }
                let kept = "id, event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at, \
                            created_at, attempts, last_error, version, replays, replayed_at";
                let sql = format!(
                    "WITH moved AS ({} RETURNING o.*)
                     INSERT INTO {} ({kept}, state, published_at) SELECT {kept}, 0, {now} FROM moved",
                    D::delete(&table, list, &unchanged::<D>()),
                    self.database.name("_archive")
                );
                pool.execute(&sql).await?;
                *extended = at;
                Ok(())
            }
        }
    }

    async fn write_failures(&self, failures: &[Failure<'_>]) -> Result<()> {
        let list = list(failures, |failure| failure.reference)
            .ints("c_after", |row| failures[row].after.map_or(-1, micros))
            .ints("c_counted", |row| failures[row].counted.into())
            .ints("c_holds", |row| failures[row].holds.into())
            .texts("c_error", |row| failures[row].error);
        let set = format!(
            "state = CASE WHEN c.c_after < 0 THEN 2 ELSE 1 END,
             held_key = CASE WHEN c.c_holds = 1 THEN {} END,
             due_topic = {},
             due_at = CASE WHEN c.c_after >= 0 THEN {} END,
             attempts = o.attempts + c.c_counted, last_error = {}, version = c.c_version + 1",
            order_key::<D>(),
            D::as_key("o.topic"),
            D::from_now("c.c_after"),
            D::listed_text("c.c_error")
        );
        self.database.pool.execute(&D::update(&self.database.name(""), &list, &set, &unchanged::<D>())).await
    }

    async fn write_parks(&self, parks: &[(RowRef, bool)]) -> Result<()> {
        let list = list(parks, |park| park.0).ints("c_due", |row| parks[row].1.into());
        let (deliver_at, now) = (D::deliver_at(), D::NOW);
        let set = format!(
            "{}, due_at = CASE WHEN c.c_due = 0 THEN NULL WHEN {deliver_at} > {now} THEN {deliver_at} ELSE {now} END",
            parked::<D>()
        );
        let condition = format!("o.state = 0 AND {}", unchanged::<D>());
        self.database.pool.execute(&D::update(&self.database.name(""), &list, &set, &condition)).await
    }

    /// Finds the heads with a read and updates them by id, so that it locks no range.
    pub(crate) async fn unblock_heads(&self, scope: &Scope) -> Result<()> {
        let (database, table) = (&self.database, self.database.name(""));
        let blocked = "o.state = 1 AND o.due_at IS NULL";
        let (heads, wanted) = match scope {
            Scope::Keys(keys) if keys.is_empty() => return Ok(()),
            Scope::Keys(keys) => {
                let keys: Vec<_> = keys.iter().map(|key| key.as_bytes()).collect();
                (D::held_prefixes(&database.table, &keys, 1), "1 = 1".to_owned())
            }
            Scope::Shards(shards) => {
                let index = D::use_index(&database.table, "_held");
                let heads = format!(
                    "SELECT min(id) AS id FROM {table} h {index} WHERE held_key IS NOT NULL GROUP BY held_key"
                );
                (heads, in_shards::<D>(*shards))
            }
        };
        let sql = format!(
            "SELECT o.id FROM ({heads}) p {} WHERE {blocked} AND {wanted} LIMIT {HEADS_PER_SWEEP}",
            D::look_up(&table, "p.id")
        );
        loop {
            let ids = database.select(&sql, |mut record| record.int()).await?;
            if !ids.is_empty() {
                let set = format!("due_at = {}", D::NOW);
                database
                    .pool
                    .execute(&D::update(&table, &List::new(ids.iter().copied()), &set, blocked))
                    .await?;
            }
            if ids.len() < HEADS_PER_SWEEP {
                return Ok(());
            }
        }
    }
}
