//! Deleting what has expired.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use txoutbox_core::admin::Progress;
use txoutbox_core::{ErrorKind, Result, tracing};

use super::scans::BATCH;
use crate::database::Database;
use crate::dialect::Dialect;
use crate::operations::micros;

/// Cleanup works a third of the time, so that writers and relays keep their pace.
async fn rest_after(began: Instant) {
    sleep(began.elapsed() * 2).await;
}

/// The cutoff is fixed for a pass, so that the pass ends.
async fn cutoff<D: Dialect>(database: &Database<D>, retention: Duration) -> Result<i64> {
    Ok((database.now().await? - micros(retention)).max(0))
}

pub(super) async fn published<D: Dialect>(
    database: &Database<D>,
    retention: Duration,
    progress: Progress<'_>,
) -> Result<u64> {
    let cutoff = cutoff(database, retention).await?;
    let mut from = None;
    let mut done = 0;
    loop {
        let began = Instant::now();
        let rows = database.expired(from, cutoff, BATCH).await?;
        let Some(&(_, last)) = rows.last() else { break };
        let deleted = database.delete_expired(rows.iter().map(|&(id, _)| id).collect(), cutoff).await?;
        done += deleted;
        progress(done);
        if rows.len() < BATCH {
            break;
        }
        // Starts past the index entries of what it deleted, which an old snapshot may keep, and past a
        // whole batch of rows that are locked.
        from = Some(if deleted > 0 { last - 1000 } else { last + 1000 });
        rest_after(began).await;
    }
    beside(database, "_tails", || database.delete_tails(cutoff, BATCH)).await?;
    beside(database, "_links", || database.delete_links(cutoff, BATCH)).await?;
    Ok(done + D::clean_up_elsewhere(database, cutoff).await?)
}

pub(super) async fn markers<D: Dialect>(
    database: &Database<D>,
    retention: Duration,
    progress: Progress<'_>,
) -> Result<u64> {
    let cutoff = cutoff(database, retention).await?;
    let mut done = 0;
    // Each batch starts where the last ended, or it would read again the old markers that other consumers keep.
    let mut from = None;
    while from < Some(cutoff) {
        let began = Instant::now();
        let next = database.marker_time(from, BATCH).await?.map(|time| time + 2000);
        let before = next.filter(|&time| Some(time) > from).map_or(cutoff, |time| time.min(cutoff));
        done += database.delete_markers(from, before).await?;
        from = Some(before);
        progress(done);
        rest_after(began).await;
    }
    beside(database, "_discards", || database.delete_discards(10 * BATCH)).await?;
    beside(database, "_claims", || database.delete_claims(cutoff, 10 * BATCH)).await?;
    beside(database, "_skips", || database.delete_skips(cutoff, 10 * BATCH)).await?;
    Ok(done)
}

/// Cleans up a table whose rows go with the published rows, or with the markers.
async fn beside<D: Dialect, F: Future<Output = Result<u64>>>(
    database: &Database<D>,
    suffix: &str,
    delete_some: impl Fn() -> F,
) -> Result<()> {
    loop {
        let began = Instant::now();
        match delete_some().await {
            Ok(0) => return Ok(()),
            Ok(_) => {}
            // What the caller asked for has gone.
            Err(error) if error.kind() == ErrorKind::Config => {
                let table = database.name(suffix);
                tracing::warn!(table, "this table keeps growing; grant SELECT and DELETE on it");
                return Ok(());
            }
            Err(error) => return Err(error),
        }
        rest_after(began).await;
    }
}

/// No index serves it, because that would slow every gate down. So its batches are large.
pub(super) async fn versions<D: Dialect>(
    database: &Database<D>,
    retention: Duration,
    progress: Progress<'_>,
) -> Result<u64> {
    let cutoff = cutoff(database, retention).await?;
    let mut done = 0;
    loop {
        let began = Instant::now();
        match database.delete_versions(cutoff, 10 * BATCH).await? {
            0 => return Ok(done),
            deleted => done += deleted,
        }
        progress(done);
        rest_after(began).await;
    }
}
