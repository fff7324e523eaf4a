//! The migrations, and telling our tables from others.

use txoutbox_core::store::Shards;
use txoutbox_core::{Error, ErrorKind, Result};

use crate::Table;
use crate::dialect::{Database, Dialect, identifier, quoted};

const COMPANIONS: [&str; 7] =
    ["_cdc", "_relays", "_pauses", "_inbox", "_inbox_versions", "_archive", "_key_locks"];

pub(crate) fn sql<D: Dialect>(table: &Table, from: usize) -> Result<String> {
    let Some(migrations) = D::MIGRATIONS.get(from..) else {
        let message = format!("there is no schema version {from}; the latest is {}", D::MIGRATIONS.len());
        return Err(Error::new(ErrorKind::InvalidInput, message));
    };
    Ok(migrations.iter().map(|migration| fill::<D>(migration, table)).collect())
}

fn fill<D: Dialect>(template: &str, table: &Table) -> String {
    let schema = table.schema().map_or_else(String::new, |schema| identifier::<D>(schema) + ".");
    let template = template.replace("{name}", table.name()).replace("{schema}", &schema);
    let mut pieces = template.split("{table");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces
        .filter_map(|piece| piece.split_once('}'))
        .fold(first, |filled, (suffix, rest)| filled + &quoted::<D>(table, suffix) + rest)
}

pub(crate) async fn migrate<D: Dialect>(database: &Database<D>) -> Result<()> {
    let installed = version(database).await?;
    for (done, migration) in D::MIGRATIONS.iter().enumerate().skip(installed) {
        let script = D::serialize_migration(&database.table, &fill::<D>(migration, &database.table));
        if let Err(cause) = database.pool.script(&script).await {
            // Another process may have got there first.
            if version(database).await? <= done {
                return Err(
                    Error::new(cause.kind(), format!("migration {} failed", done + 1)).with_source(cause)
                );
            }
        }
    }
    Ok(())
}

/// Fails unless the schema is ours and up to date.
pub(crate) async fn check<D: Dialect>(database: &Database<D>) -> Result<()> {
    check_version::<D>(&database.table, version(database).await?)
}

pub(crate) fn check_version<D: Dialect>(table: &Table, found: usize) -> Result<()> {
    let latest = D::MIGRATIONS.len();
    let message = match found {
        _ if found == latest => return Ok(()),
        0 => format!("the table {table} does not exist; check its name, or create it with `outbox migrate`"),
        _ if found < latest => {
            format!("{table} has schema version {found}, not {latest}; run `outbox migrate`")
        }
        _ => format!(
            "{table} has schema version {found}, from a newer release than this one, which knows {latest}; \
             upgrade txoutbox"
        ),
    };
    Err(Error::new(ErrorKind::Schema, message))
}

/// A newer schema that says we can still work with it reads as our own version. That allows a rolling
/// upgrade, and a way back.
pub(crate) fn version_column<D: Dialect>() -> String {
    let latest = D::MIGRATIONS.len();
    format!("CASE WHEN version > {latest} AND usable_from <= {latest} THEN {latest} ELSE version END")
}

/// The installed version, or 0. It fails for a foreign table and for a newer release's.
async fn version<D: Dialect>(database: &Database<D>) -> Result<usize> {
    let table = &database.table;
    let columns = async |suffix: &str| {
        let sql = D::columns(table.schema(), &format!("{}{suffix}", table.name()));
        database.select(&sql, |mut record| record.text()).await
    };
    let foreign = |suffix: &str| {
        let message = format!(
            "the table {table}{suffix} exists and is not ours; choose another name (--table, or the outbox's `new`), and if it is an \
             outbox, feed ours from it with `outbox adopt`"
        );
        Err(Error::new(ErrorKind::Schema, message))
    };
    let has = |columns: &[String], wanted: &str| columns.iter().any(|column| column == wanted);

    let own_columns = columns("").await?;
    if !own_columns.is_empty() && !has(&own_columns, "due_topic") {
        return foreign("");
    }
    let mut taken = None;
    for suffix in COMPANIONS.iter().filter(|_| own_columns.is_empty()) {
        taken = taken.or((!columns(suffix).await?.is_empty()).then_some(suffix));
    }
    // Read last, because a migration that is running creates it first.
    let record_columns = columns("_schema").await?;
    match taken {
        Some(suffix) if record_columns.is_empty() => return foreign(suffix),
        _ if record_columns.is_empty() => return Ok(0),
        _ if !has(&record_columns, "shard_count") => return foreign("_schema"),
        _ => {}
    }
    let sql = format!("SELECT {}, shard_count FROM {}", version_column::<D>(), database.name("_schema"));
    let recorded = database.select(&sql, |mut record| (record.count::<usize>(), record.int())).await?;
    let Some(&(version, shards)) = recorded.first() else { return Ok(0) };
    if version > D::MIGRATIONS.len() {
        check_version::<D>(table, version)?;
    }
    if shards != i64::from(Shards::MAX) {
        let message = format!("{table}_schema records {shards} shards; set it back to {}", Shards::MAX);
        return Err(Error::new(ErrorKind::Schema, message));
    }
    Ok(if own_columns.is_empty() { 0 } else { version })
}
