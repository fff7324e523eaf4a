//! The migrations, and telling our tables from others.

use txoutbox_core::store::Shards;
use txoutbox_core::{Error, ErrorKind, Result, limits};

use crate::database::Database;
use crate::dialect::Dialect;
use crate::holes;
use crate::owner::Owner;
use crate::record::Record;
use crate::statement::Template;
use crate::table::Table;
use crate::version::Version;

/// On MySQL, another process can win the race for each column that a migration adds.
const MIGRATION_TRIES: usize = 5;

/// The tables that came after version 1: the version that makes each, and a column that tells it from someone else's.
const LATER_TABLES: [(usize, &str, &str); 16] = [
    (2, "_signing", "secret"),
    (2, "_audit", "acted_at"),
    (2, "_reports", "reported_at"),
    (2, "_discards", "discarded_at"),
    (2, "_received", "unfinished_runs"),
    (2, "_consumers", "consumer"),
    (2, "_consumer_relays", "shards"),
    (2, "_consumer_pauses", "consumer"),
    (2, "_streams", "stream"),
    (3, "_signing_fence", "one"),
    (3, "_claims", "claimed_at"),
    (3, "_gaps", "found_at"),
    (3, "_expiries", "expired_before"),
    (3, "_skips", "skipped_at"),
    (3, "_tails", "key_hash"),
    (3, "_links", "id_group"),
];

pub(crate) fn sql<D: Dialect>(table: &Table, from: usize) -> Result<String> {
    let Some(migrations) = D::MIGRATIONS.get(from..) else {
        let message = format!("there is no schema version {from}; the latest is {}", D::MIGRATIONS.len());
        return Err(Error::new(ErrorKind::InvalidInput, message));
    };
    migrations.iter().map(|migration| fill::<D>(migration, table)).collect()
}

/// Splits our own migrations, by their layout: after a line that ends in `;`, the next statement begins at the
/// margin. Inside a function or a trigger, only `BEGIN`, `EXCEPTION` and `END` stand there.
pub(crate) fn statements(script: &str) -> Vec<String> {
    let mut statements: Vec<String> = Vec::new();
    for line in script.lines().filter(|line| !line.is_empty() && !line.starts_with("--")) {
        let is_inside = [" ", "BEGIN", "EXCEPTION", "END"].iter().any(|start| line.starts_with(start));
        match statements.last_mut() {
            Some(last) if is_inside || !last.ends_with(';') => last.extend(["\n", line]),
            _ => statements.push(line.to_owned()),
        }
    }
    statements
}

fn fill<D: Dialect>(migration: &str, table: &Table) -> Result<String> {
    let filled = Template::parse(migration).fill(&D::SYNTAX, table, &[], None);
    filled.map(|filled| filled.sql).map_err(|fault| Error::new(ErrorKind::Other, fault))
}

pub(crate) async fn migrate<D: Dialect>(database: &Database<D>) -> Result<()> {
    database.misconnection().await?;
    let installed = version(database).await?.number;
    for (_, suffix, telltale) in LATER_TABLES.iter().filter(|(since, ..)| installed < *since) {
        let columns = database.own_columns(suffix).await?;
        if !columns.is_empty() && !columns.iter().any(|column| column == telltale) {
            let message = format!("the table {}{suffix} exists and is not ours; rename it", database.table);
            return Err(Error::new(ErrorKind::Schema, message));
        }
    }
    let step = if D::MIGRATES_AT_ONCE { D::MIGRATIONS.len() } else { 1 };
    for done in (installed..D::MIGRATIONS.len()).step_by(step) {
        let last = D::MIGRATIONS.len().min(done + step);
        let migration = fill::<D>(&D::never_lowering(D::MIGRATIONS[done..last].concat()), &database.table)?;
        let script = database.sql("migrate", &holes![migration, version = last])?;
        // Where DDL is not atomic, another process may be halfway through. Its statements can be repeated.
        for tries in 1.. {
            let Err(cause) = database.pool.script(&script).await else { break };
            // MySQL hides the outbox table from a role that only consumes.
            let as_consumer = database.for_owner(Owner::Consumer("".into()));
            let seen_by = if cause.kind() == ErrorKind::Config { &as_consumer } else { database };
            if version(seen_by).await?.number >= last {
                break;
            } else if tries == MIGRATION_TRIES || cause.kind() != ErrorKind::Other {
                return Err(Error::new(cause.kind(), format!("migration {last} failed")).with_source(cause));
            }
        }
    }
    Ok(())
}

/// Fails unless the owner's statements can run here, on a schema that is ours and current.
pub async fn check<D: Dialect>(database: &Database<D>) -> Result<()> {
    database.misconnection().await?;
    database.refusals(None, None).await?;
    check_version(database).await
}

/// Fails unless the schema is ours and current.
pub async fn check_version<D: Dialect>(database: &Database<D>) -> Result<()> {
    let version = version(database).await?;
    if let Owner::Consumer(name) = &database.owner {
        limits::check_name("consumer name", &name.given)
            .map_err(|fault| Error::new(ErrorKind::Config, fault))?;
        if version.number == 0 {
            let message = format!(
                "the table {}_received does not exist, or this role cannot see it; check the name and the grants, or run `outbox migrate`",
                database.table
            );
            return Err(Error::new(ErrorKind::Schema, message));
        }
    }
    version.check_usable(&database.table, D::MIGRATIONS.len())
}

/// It fails for a foreign table and for a newer release's.
pub(crate) async fn version<D: Dialect>(database: &Database<D>) -> Result<Version> {
    let table = &database.table;
    let foreign = |suffix: &str| {
        let message = format!(
            "the table {table}{suffix} exists and is not ours; choose another name (--table, or the outbox's `new`), and if it is an \
             outbox, feed ours from it with `outbox adopt`"
        );
        Err(Error::new(ErrorKind::Schema, message))
    };
    let has = |columns: &[String], wanted: &str| columns.iter().any(|column| column == wanted);

    let own = database.owner.table_suffix();
    let companions = if database.owner == Owner::Outbox { D::COMPANIONS } else { &[] };
    let own_columns = database.own_columns(own).await?;
    if own.is_empty() && has(&own_columns, "unfinished_runs") {
        let message =
            format!("{table} has the consumers' events; name the outbox instead, and add --consumer NAME");
        return Err(Error::new(ErrorKind::Schema, message));
    } else if !own_columns.is_empty() && !has(&own_columns, "due_topic") {
        return foreign(own);
    }
    let mut taken = None;
    for suffix in companions.iter().filter(|_| own_columns.is_empty()) {
        taken = taken.or((!database.own_columns(suffix).await?.is_empty()).then_some(suffix));
    }
    // Read last, because a migration that is running creates it first.
    let record_columns = database.own_columns("_schema").await?;
    match taken {
        Some(suffix) if record_columns.is_empty() => return foreign(suffix),
        _ if record_columns.is_empty() => return Ok(Version::NONE),
        _ if !has(&record_columns, "shard_count") => return foreign("_schema"),
        _ => {}
    }
    let decode = |record: &mut Record| Ok((Version::decode(record)?, record.get::<i64>("shard_count")?));
    let Some((version, shards)) = database.select("version", &[], decode).await?.pop() else {
        return Ok(Version::NONE);
    };
    version.check_not_too_new(table, D::MIGRATIONS.len())?;
    if shards != i64::from(Shards::MAX) {
        let message = format!("{table}_schema records {shards} shards; set it back to {}", Shards::MAX);
        return Err(Error::new(ErrorKind::Schema, message));
    }
    Ok(if own_columns.is_empty() { Version::NONE } else { version })
}
