//! Retry, discard and replay.

use txoutbox_core::admin::{Filter, Progress, Repair};
use txoutbox_core::store::{Key, Scope};
use txoutbox_core::{Error, ErrorKind, Result};

use super::BATCH;
use super::filter::{Selected, select};
use crate::SqlStore;
use crate::dialect::{Database, Dialect, List, order_key, parked};

pub(super) async fn preview<D: Dialect>(
    database: &Database<D>,
    repair: Repair,
    filter: &Filter,
) -> Result<u64> {
    let Selected { source, condition, .. } = select(database, filter, repair.states(filter));
    let count = database.int(&format!("SELECT count(*) FROM {source} WHERE {condition}")).await?;
    Ok(count.unwrap_or(0).unsigned_abs())
}

pub(super) async fn run<D: Dialect>(
    store: &SqlStore<D>,
    repair: Repair,
    filter: &Filter,
    progress: Progress<'_>,
) -> Result<u64> {
    let database = &store.database;
    let Selected { source, condition, includes_archive } = select(database, filter, repair.states(filter));
    // Rows that arrive meanwhile are left alone, so that the run ends.
    let Some(newest) = database.int(&format!("SELECT max(o.id) FROM {source}")).await? else { return Ok(0) };
    let (mut ids, mut done) = (0..=newest, 0);
    // Discarding a key's first row would release the later ones that are still to be discarded.
    let backwards = repair == Repair::Discard;
    loop {
        let sql = format!(
            "SELECT o.id, o.version, {} FROM {source} WHERE {condition} AND o.id BETWEEN {} AND {}
             ORDER BY o.id {} LIMIT {BATCH}",
            order_key::<D>(),
            ids.start(),
            ids.end(),
            if backwards { "DESC" } else { "" }
        );
        let rows = database.select(&sql, |mut record| (record.int(), record.int(), record.bytes())).await?;
        let Some(&(last, ..)) = rows.last() else { return Ok(done) };
        ids = if backwards { 0..=last - 1 } else { last + 1..=newest };

        let list = List::new(rows.iter().map(|row| row.0)).ints("c_version", |row| rows[row].1);
        if includes_archive {
            database.pool.execute(&restore(database, &list)).await?;
        }
        database.pool.execute(&statement(database, repair, &list)?).await?;
        done += rows.len() as u64;
        let mut keys: Vec<_> = rows.into_iter().filter_map(|(.., key)| key.map(Key::new)).collect();
        keys.sort_unstable();
        keys.dedup();
        store.unblock_heads(&Scope::Keys(keys)).await?;
        progress(done);
    }
}

/// Moves archived rows back, still published, so that one statement repairs rows of both tables.
fn restore<D: Dialect>(database: &Database<D>, list: &List<'_>) -> String {
    format!(
        "WITH moved AS ({} RETURNING o.*) INSERT INTO {} OVERRIDING SYSTEM VALUE SELECT * FROM moved {}",
        D::delete(&database.name("_archive"), list, "1 = 1"),
        database.name(""),
        D::IGNORE_DUPLICATE
    )
}

/// A row with a key gets its due time from `unblock`, so that only a key's first row has one.
fn statement<D: Dialect>(database: &Database<D>, repair: Repair, list: &List<'_>) -> Result<String> {
    let (table, now) = (database.name(""), D::NOW);
    let again = format!(
        "{}, due_at = CASE WHEN {} IS NULL THEN {now} END, attempts = 0, last_error = NULL, version = o.version + 1",
        parked::<D>(),
        order_key::<D>()
    );
    Ok(match repair {
        Repair::Retry => D::update(&table, list, &again, "o.published_at IS NULL AND o.state > 0"),
        Repair::Replay => {
            let set = format!("{again}, published_at = NULL, replays = o.replays + 1, replayed_at = {now}");
            D::update(&table, list, &set, "o.published_at IS NOT NULL AND o.version = c.c_version")
        }
        // A dead row that someone has retried meanwhile is spared.
        Repair::Discard => D::delete(&table, list, "(o.version = c.c_version OR o.last_error IS NOT NULL)"),
        _ => return Err(Error::new(ErrorKind::InvalidInput, format!("this store cannot {repair:?}"))),
    })
}
