//! Retry, discard and replay.

use txoutbox_core::admin::{Filter, Progress, Repair, State};
use txoutbox_core::store::Scope;
use txoutbox_core::{Error, ErrorKind, Result, Store};

use super::{BATCH, scans};
use crate::SqlStore;
use crate::backend::Backend;
use crate::operations::{References, Trail};

/// A row can dodge one pass by changing. One that is still there after this many cannot be deleted.
const FRUITLESS_PASSES: u32 = 5;

pub(super) async fn run<D: Backend>(
    store: &SqlStore<D>,
    repair: Repair,
    filter: &Filter,
    progress: Progress<'_>,
    trail: &mut Trail,
) -> Result<u64> {
    let (database, discarding) = (&store.database, repair == Repair::Discard);
    if discarding && database.consumer.is_none() {
        D::before_discard(
            database,
            if filter.states.is_empty() { repair.states(filter) } else { &filter.states },
        )
        .await?;
    }
    // Rows that arrive meanwhile are left alone, so that the run ends.
    let published = scans(database, filter, repair.states(filter))
        .iter()
        .any(|scan| scan.states.contains(&State::Published));
    let Some(newest) = database.newest_id(published).await? else { return Ok(0) };
    let (mut done, mut fruitless) = (0, 0);
    loop {
        let (before, mut found) = (done, 0);
        for mut scan in scans(database, filter, repair.states(filter)) {
            scan.ids = *scan.ids.start()..=newest;
            // Backwards, because discarding a key's first row would release the later ones.
            while let listed = database.list(&scan, BATCH, discarding).await?
                && let Some(rows) = References::new(listed.iter().map(|row| (row.reference, ())))
                && let Some(last) = listed.last().map(|row| row.entry.id)
            {
                scan.ids =
                    if discarding { *scan.ids.start()..=last - 1 } else { last.saturating_add(1)..=newest };
                (found, done) =
                    (found + listed.len(), done + D::repair(database, repair, &rows, trail).await?);
                let mut keys: Vec<_> = listed.into_iter().filter_map(|row| row.order_key).collect();
                keys.sort_unstable();
                keys.dedup();
                store.unblock(&Scope::Keys(keys)).await?;
                progress(done);
            }
        }
        // An erasure ends only when a whole pass finds nothing.
        if !discarding || found == 0 {
            return Ok(done);
        }
        fruitless = if done == before { fruitless + 1 } else { 0 };
        if fruitless == FRUITLESS_PASSES {
            let message = format!(
                "{done} rows are discarded, and {found} stay; look for a trigger, rule or policy that keeps them"
            );
            return Err(Error::new(ErrorKind::Other, message));
        }
    }
}
