//! Deleting what has expired.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use txoutbox_core::Result;
use txoutbox_core::admin::Progress;

use super::BATCH;
use crate::dialect::{Database, Dialect, List, micros};

/// Cleanup works a third of the time, so that writers and relays keep their pace.
async fn rest_after(began: Instant) {
    sleep(began.elapsed() * 2).await;
}

/// In microseconds since 1970. It is fixed for a pass, so that the pass ends.
async fn cutoff<D: Dialect>(database: &Database<D>, retention: Duration) -> Result<i64> {
    let now = database.int(&format!("SELECT {}", D::to_epoch(D::NOW))).await?;
    Ok((now.unwrap_or(0) - micros(retention)).max(0))
}

fn time<D: Dialect>(micros: i64) -> String {
    D::from_epoch(&micros.to_string())
}

pub(super) async fn published<D: Dialect>(
    database: &Database<D>,
    retention: Duration,
    progress: Progress<'_>,
) -> Result<u64> {
    let (table, cutoff) = (database.name(""), time::<D>(cutoff(database, retention).await?));
    let expired = format!("o.published_at <= {cutoff}");
    let (mut from, mut done) = (String::new(), 0);
    loop {
        let began = Instant::now();
        let sql = format!(
            "SELECT o.id, {} FROM {table} o WHERE {expired} {from} ORDER BY o.published_at LIMIT {BATCH}",
            D::to_epoch("o.published_at")
        );
        let (ids, times): (Vec<_>, Vec<_>) =
            database.select(&sql, |mut record| (record.int(), record.int())).await?.into_iter().unzip();
        let Some(&last) = times.last() else { break };
        database.pool.execute(&D::delete(&table, &List::new(ids.iter().copied()), &expired)).await?;
        done += ids.len() as u64;
        progress(done);
        if ids.len() < BATCH {
            break;
        }
        // Starts past the index entries of what it deleted, which an old snapshot may keep.
        from = format!("AND o.published_at >= {}", time::<D>(last - 1000));
        rest_after(began).await;
    }
    if D::HAS_ARCHIVE {
        let sql = format!("SELECT 1 FROM {} o WHERE {expired} LIMIT 1", database.name("_archive"));
        // A relay that never archives needs no right to the function.
        if database.int(&sql).await?.is_some() {
            let dropped =
                database.int(&format!("SELECT {}({cutoff})", database.name("_trim_archive"))).await?;
            done += dropped.unwrap_or(0).unsigned_abs();
        }
    }
    Ok(done)
}

pub(super) async fn markers<D: Dialect>(
    database: &Database<D>,
    retention: Duration,
    progress: Progress<'_>,
) -> Result<u64> {
    let (inbox, cutoff, mut done) = (database.name("_inbox"), cutoff(database, retention).await?, 0);
    loop {
        let began = Instant::now();
        let sql = format!(
            "SELECT {} FROM {inbox} ORDER BY applied_at LIMIT 1 OFFSET {BATCH}",
            D::to_epoch("applied_at")
        );
        let until = database.int(&sql).await?.map_or(cutoff, |time| (time + 2000).min(cutoff));
        let sql = format!("SELECT count(*) FROM {inbox} WHERE applied_at < {}", time::<D>(until));
        let count = database.int(&sql).await?.unwrap_or(0);
        if count == 0 {
            return Ok(done);
        }
        database.pool.execute(&D::delete_markers(&database.table, &time::<D>(until))).await?;
        done += count.unsigned_abs();
        progress(done);
        rest_after(began).await;
    }
}
