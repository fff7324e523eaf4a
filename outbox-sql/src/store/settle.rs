//! Recording what became of rows.

use std::time::Duration;

use tokio::time::Instant;
use txoutbox_core::Result;
use txoutbox_core::store::{Change, RowRef, Scope};

use super::load::id_and_stamp;
use super::read::in_shards;
use super::{AfterPublish, SqlStore};
use crate::dialect::{Column, Dialect, id_list, micros, order_key, parked};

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

fn list<'a, D: Dialect>(rows: impl Iterator<Item = RowRef>, more: Vec<(&str, Column<'a>)>) -> String {
    let (ids, stamps, versions) = rows
        .map(|row| {
            let (id, stamp) = id_and_stamp(row.id);
            (id, stamp, i64::from(row.version))
        })
        .collect();
    let mut columns = vec![
        ("c_id", Column::Ints(ids)),
        ("c_stamp", Column::Ints(stamps)),
        ("c_version", Column::Ints(versions)),
    ];
    columns.extend(more);
    D::list(&columns)
}

fn unchanged<D: Dialect>() -> String {
    format!("{} = c_stamp AND o.version = c_version AND o.published_at IS NULL", D::STAMP)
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
            // In id order the writes are sequential, and two relays lock rows in the same order.
            published.sort_unstable_by_key(|reference| reference.id.0);
            self.write_published(&list::<D>(published.into_iter(), Vec::new())).await?;
        }
        for failures in failures.chunks(FAILURES_PER_STATEMENT) {
            self.write_failures(failures).await?;
        }
        if !parks.is_empty() {
            self.write_parks(&parks).await?;
        }
        Ok(())
    }

    async fn write_published(&self, list: &str) -> Result<()> {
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
        let ints = |value: fn(&Failure<'_>) -> i64| Column::Ints(failures.iter().map(value).collect());
        let columns = vec![
            ("c_after", ints(|failure| failure.after.map_or(-1, micros))),
            ("c_counted", ints(|failure| failure.counted.into())),
            ("c_holds", ints(|failure| failure.holds.into())),
            ("c_error", Column::Texts(failures.iter().map(|failure| failure.error).collect())),
        ];
        let set = format!(
            "state = CASE WHEN c_after < 0 THEN 2 ELSE 1 END,
             held_key = CASE WHEN c_holds = 1 THEN {} END,
             due_topic = {},
             due_at = CASE WHEN c_after >= 0 THEN {} END,
             attempts = o.attempts + c_counted, last_error = {}, version = c_version + 1",
            order_key::<D>(),
            D::as_key("o.topic"),
            D::from_now("c_after"),
            D::listed_text("c_error")
        );
        let list = list::<D>(failures.iter().map(|failure| failure.reference), columns);
        self.database.pool.execute(&D::update(&self.database.name(""), &list, &set, &unchanged::<D>())).await
    }

    async fn write_parks(&self, parks: &[(RowRef, bool)]) -> Result<()> {
        let due = Column::Ints(parks.iter().map(|&(_, due)| due.into()).collect());
        let list = list::<D>(parks.iter().map(|&(reference, _)| reference), vec![("c_due", due)]);
        let (deliver_at, now) = (D::deliver_at(), D::NOW);
        let set = format!(
            "{}, due_at = CASE WHEN c_due = 0 THEN NULL WHEN {deliver_at} > {now} THEN {deliver_at} ELSE {now} END",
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
            "SELECT o.id FROM ({heads}) p {} {table} o ON o.id = p.id WHERE {blocked} AND {wanted} LIMIT {HEADS_PER_SWEEP}",
            D::JOIN
        );
        loop {
            let ids = database.select(&sql, |mut record| record.int()).await?;
            if !ids.is_empty() {
                let set = format!("due_at = {}", D::NOW);
                database.pool.execute(&D::update(&table, &id_list::<D>(&ids), &set, blocked)).await?;
            }
            if ids.len() < HEADS_PER_SWEEP {
                return Ok(());
            }
        }
    }
}
