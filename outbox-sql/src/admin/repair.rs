//! Retry, discard and replay.

use txoutbox_core::admin::{Filter, Progress, Repair, State};
use txoutbox_core::store::{Key, Scope};
use txoutbox_core::{Error, ErrorKind, Result, tracing};

use super::BATCH;
use super::filter::{Selected, select};
use crate::SqlStore;
use crate::dialect::{Database, Dialect, List, join, order_key, parked};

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
    if repair == Repair::Discard
        && repair.states(filter).contains(&State::Pending)
        && D::slot(database).await?.is_some_and(|slot| !slot.lost)
    {
        tracing::warn!(
            "a message that is still unread in the log is sent even if its row is discarded; to erase, \
             discard again once the slot has caught up"
        );
    }
    // Rows that arrive meanwhile are left alone, so that the run ends.
    let Some(newest) = database.int(&format!("SELECT max(o.id) FROM {source}")).await? else { return Ok(0) };
    let (mut ids, mut done) = (0..=newest, 0);
    // Discarding a key's first row would release the later ones that are still to be discarded.
    let backwards = repair == Repair::Discard;
    loop {
        let sql = format!(
            "SELECT o.id, {}, o.version, {} FROM {source} WHERE {condition} AND o.id BETWEEN {} AND {}
             ORDER BY o.id {} LIMIT {BATCH}",
            D::STAMP,
            order_key::<D>(),
            ids.start(),
            ids.end(),
            if backwards { "DESC" } else { "" }
        );
        let rows = database
            .select(&sql, |mut record| (record.int(), record.int(), record.int(), record.bytes()))
            .await?;
        let Some(&(last, ..)) = rows.last() else { return Ok(done) };
        ids = if backwards { 0..=last - 1 } else { last + 1..=newest };

        let list = List::new(rows.iter().map(|row| row.0))
            .ints("c_stamp", |row| rows[row].1)
            .ints("c_version", |row| rows[row].2);
        let mut left_out = 0;
        if includes_archive {
            let (ids, stamps) = (join(rows.iter().map(|row| row.0)), join(rows.iter().map(|row| row.1)));
            let listed = format!("o.id IN ({ids}) AND {} IN ({stamps})", D::STAMP);
            left_out = take_from_archive(database, repair, &listed).await?;
        }
        database.pool.execute(&statement(database, repair, &list)?).await?;
        done += (rows.len() as u64).saturating_sub(left_out);
        let mut keys: Vec<_> = rows.into_iter().filter_map(|(.., key)| key.map(Key::new)).collect();
        keys.sort_unstable();
        keys.dedup();
        store.unblock_heads(&Scope::Keys(keys)).await?;
        progress(done);
    }
}

/// For a replay, archived rows move back, still published, so that one statement repairs rows of both
/// tables. Returns how many must stay, because a live row has their id or event id.
async fn take_from_archive<D: Dialect>(database: &Database<D>, repair: Repair, listed: &str) -> Result<u64> {
    let rows = format!("FROM {} o WHERE {listed}", database.name("_archive"));
    if repair == Repair::Discard {
        return database.pool.execute(&format!("DELETE {rows}")).await.map(|()| 0);
    }
    let sql = format!(
        "WITH back AS (INSERT INTO {} OVERRIDING SYSTEM VALUE SELECT * {rows} {} RETURNING id, event_id)
         DELETE {rows} AND ((o.id, o.event_id) IN (SELECT * FROM back)) IS TRUE",
        database.name(""),
        D::IGNORE_DUPLICATE
    );
    database.pool.execute(&sql).await?;
    let left = database.int(&format!("SELECT count(*) {rows}")).await?.unwrap_or(0).unsigned_abs();
    if left > 0 {
        tracing::warn!(rows = left, "archived rows were not replayed, because live rows have their ids");
    }
    Ok(left)
}

/// A row with a key gets its due time from `unblock`, so that only a key's first row has one.
fn statement<D: Dialect>(database: &Database<D>, repair: Repair, list: &List<'_>) -> Result<String> {
    let (table, now) = (database.name(""), D::NOW);
    let again = format!(
        "{}, due_at = CASE WHEN {} IS NULL THEN {now} END, attempts = 0, last_error = NULL, version = o.version + 1",
        parked::<D>(),
        order_key::<D>()
    );
    let same = |condition: &str| format!("{} = c.c_stamp AND {condition}", D::STAMP);
    Ok(match repair {
        Repair::Retry => D::update(&table, list, &again, &same("o.published_at IS NULL AND o.state > 0")),
        Repair::Replay => {
            let set = format!("{again}, published_at = NULL, replays = o.replays + 1, replayed_at = {now}");
            D::update(&table, list, &set, &same("o.published_at IS NOT NULL AND o.version = c.c_version"))
        }
        // A dead row that someone has retried meanwhile is spared.
        Repair::Discard => {
            D::delete(&table, list, &same("(o.version = c.c_version OR o.last_error IS NOT NULL)"))
        }
        _ => return Err(Error::new(ErrorKind::InvalidInput, format!("this store cannot {repair:?}"))),
    })
}
