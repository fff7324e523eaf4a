//! Deleting what has expired.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use txoutbox_core::Result;
use txoutbox_core::admin::Progress;

use super::BATCH;
use crate::backend::Backend;
use crate::database::Database;
use crate::operations::micros;

/// Cleanup works a third of the time, so that writers and relays keep their pace.
async fn rest_after(began: Instant) {
    sleep(began.elapsed() * 2).await;
}

/// It is fixed for a pass, so that the pass ends.
async fn cutoff<D: Backend>(database: &Database<D>, retention: Duration) -> Result<i64> {
    Ok((database.now().await? - micros(retention)).max(0))
}

pub(super) async fn published<D: Backend>(
    database: &Database<D>,
    retention: Duration,
    progress: Progress<'_>,
) -> Result<u64> {
    let (cutoff, mut from, mut done) = (cutoff(database, retention).await?, None, 0);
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
    Ok(done + D::clean_up_elsewhere(database, cutoff).await?)
}

pub(super) async fn markers<D: Backend>(
    database: &Database<D>,
    retention: Duration,
    progress: Progress<'_>,
) -> Result<u64> {
    let (cutoff, mut done) = (cutoff(database, retention).await?, 0);
    loop {
        let began = Instant::now();
        let before = database.marker_time(BATCH).await?.map_or(cutoff, |time| (time + 2000).min(cutoff));
        match database.delete_markers(before).await? {
            0 => return Ok(done),
            deleted => done += deleted,
        }
        progress(done);
        rest_after(began).await;
    }
}
