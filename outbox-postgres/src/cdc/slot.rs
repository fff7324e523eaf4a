//! Creating, checking and removing the slot and its publication.

use txoutbox_core::{Error, ErrorKind, Result, tracing};
use txoutbox_sql::adopt::{Adoption, Shape};
use txoutbox_sql::dialect::Database;
use txoutbox_sql::drivers::Pool;
use txoutbox_sql::internals::copy_waiting_rows;

use super::ids;
use crate::dialect::{DEFAULT_PLANS, regclass, sequence, slot_name};
use crate::doctor::is_published;
use crate::{PgOutbox, Postgres, doctor};

pub(super) struct Slot {
    /// Also the publication's name.
    pub name: String,
    /// Fresh rows up to this id may be from before the slot, and so not in its log.
    pub backlog_to: i64,
    pub source: Option<Shape>,
}

async fn name(database: &Database<Postgres>) -> Result<String> {
    Ok(database
        .select(&format!("SELECT {}", slot_name(&database.table)), |mut record| record.text())
        .await?
        .concat())
}

/// Of kind `Schema`, which ends the relay.
fn fatal(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Schema, message)
}

/// Sets up whatever is missing.
pub(super) async fn prepare(database: &Database<Postgres>, source: Option<&Adoption>) -> Result<Slot> {
    let (name, record) = (name(database).await?, database.name("_cdc"));
    let recorded = async || database.int(&format!("SELECT backlog_to FROM {record}")).await;
    let source = match source {
        Some(adoption) => Some((adoption, Shape::discover(database, adoption).await.map_err(refused)?)),
        None => None,
    };
    let (backlog_to, slot) = (recorded().await?, doctor::slot(database).await?);
    if backlog_to.is_some() && slot.as_ref().is_none_or(|slot| slot.lost) {
        return Err(fatal(format!(
            "the replication slot {name} was dropped or invalidated, so messages that existed only in the log are \
             gone; run `outbox remove-slot`, and the relay will start again from the rows in the table"
        )));
    }
    if database.int("SELECT 1 WHERE current_setting('wal_level') = 'logical'").await?.is_none() {
        return Err(fatal("change data capture needs wal_level = logical; set it, and restart PostgreSQL"));
    }
    let to_copy = source.as_ref().filter(|(adoption, _)| !adoption.skips_existing()).map(|(_, shape)| shape);
    // A table that was added again would hide the gap in its messages.
    if backlog_to.is_none() {
        let tables = tables(database, source.as_ref().map(|(_, shape)| shape));
        publish(database, &name, &tables).await.map_err(refused)?;
    }
    if slot.is_none() {
        // It waits for the transactions that are running.
        let sql = format!(
            "SET LOCAL lock_timeout = 0; SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')"
        );
        database.pool.execute(&sql).await.map_err(refused)?;
    }
    if backlog_to.is_none() {
        let copy =
            to_copy.map(|shape| copy_waiting_rows(database, shape, ids::derived_in_sql)).unwrap_or_default();
        let created = format!(
            "SELECT 1 FROM pg_replication_slots WHERE slot_name = '{name}' AND confirmed_flush_lsn IS NOT NULL"
        );
        if database.int(&created).await?.is_none() {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "the new slot is waiting for open transactions to end",
            ));
        }
        let last_id = format!("coalesce(pg_sequence_last_value({}), 0)", sequence(&database.table));
        database
            .pool
            .execute(&format!("{DEFAULT_PLANS}{copy} INSERT INTO {record} (backlog_to) VALUES ({last_id})"))
            .await?;
    }
    Ok(Slot { name, backlog_to: recorded().await?.unwrap_or(0), source: source.map(|(_, shape)| shape) })
}

/// Takes the slot from a relay that has lost its lease.
pub(super) async fn evict(database: &Database<Postgres>, Slot { name, .. }: &Slot) -> Result<()> {
    let sql = format!(
        "SELECT pg_terminate_backend(active_pid, 2000) FROM pg_replication_slots WHERE slot_name = '{name}' AND active"
    );
    database.pool.execute(&sql).await
}

fn refused(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Config => {
            fatal("change data capture needs a role with REPLICATION that owns the table").with_source(error)
        }
        ErrorKind::InvalidInput => fatal("the source table cannot be read").with_source(error),
        _ => error,
    }
}

/// A relay that died between copying a message to the table and parking it has left a row that nothing
/// would settle. The log still has that message.
pub(super) async fn remove_half_parked(database: &Database<Postgres>, slot: &Slot) -> Result<()> {
    let copied = "published_at IS NULL AND state = 0 AND version = 1 AND replays = 0 AND last_error IS NULL";
    let sql = format!("DELETE FROM {} WHERE {copied} AND id > {}", database.name(""), slot.backlog_to);
    database.pool.execute(&sql).await
}

/// The tables that the publication must have.
pub(super) fn tables(database: &Database<Postgres>, source: Option<&Shape>) -> Vec<String> {
    source.map(Shape::quoted::<Postgres>).into_iter().chain([database.name("")]).collect()
}

async fn publish(database: &Database<Postgres>, name: &str, tables: &[String]) -> Result<()> {
    if database.int(&format!("SELECT 1 FROM pg_publication WHERE pubname = '{name}'")).await?.is_none() {
        let sql =
            format!("CREATE PUBLICATION {name} WITH (publish = 'insert', publish_via_partition_root = true)");
        database.pool.execute(&sql).await?;
    }
    for table in tables {
        if !is_published(database, table).await? {
            database.pool.execute(&format!("ALTER PUBLICATION {name} ADD TABLE {table}")).await?;
        }
    }
    Ok(())
}

/// The error for a table that is not in the publication. The server just leaves out its rows.
pub(super) async fn uncaptured(database: &Database<Postgres>, tables: &[String]) -> Result<Option<Error>> {
    for table in tables {
        if !is_published(database, table).await? {
            return Ok(Some(fatal(format!(
                "the slot was made without {table}, or that table or the publication was dropped since, so the log \
                 lacks its messages; run `outbox remove-slot`, and the relay will start again from the rows in the tables"
            ))));
        }
    }
    Ok(None)
}

/// Starts capturing without sending anything, as a cutover needs. Otherwise the first
/// [`CdcStore`](super::CdcStore) does this. It waits for open transactions, and can be repeated.
pub async fn create_slot(
    outbox: &PgOutbox,
    pool: &(impl Pool<Postgres> + Clone),
    source_table: Option<&Adoption>,
) -> Result<()> {
    let database = outbox.database(pool.clone());
    let Slot { name, source, .. } = prepare(&database, source_table).await?;
    // Only making a slot waits for open transactions, so a later copy of waiting rows could miss theirs.
    if let Some(shape) = source.as_ref().filter(|_| source_table.is_some_and(Adoption::skips_existing))
        && !is_published(&database, &shape.quoted::<Postgres>()).await?
    {
        tracing::warn!("adding the source table to a slot that lacked it; its earlier rows are not sent");
        publish(&database, &name, &[shape.quoted::<Postgres>()]).await.map_err(refused)?;
    }
    uncaptured(&database, &tables(&database, source.as_ref())).await?.map_or(Ok(()), Err)
}

/// Drops an outbox's replication slot and publication, and returns whether there was a slot.
///
/// Stop the relays that read it first. Unless `force` is set, it refuses while the log holds unsent
/// messages that are not in the outbox table, because they would be lost.
pub async fn remove_slot(
    outbox: &PgOutbox,
    pool: &(impl Pool<Postgres> + Clone),
    force: bool,
) -> Result<bool> {
    let database = outbox.database(pool.clone());
    let (name, slot) = (name(&database).await?, doctor::slot(&database).await?);
    let refusal = |message: String| Err(Error::new(ErrorKind::Other, message));
    if slot.as_ref().is_some_and(|slot| slot.active) {
        return refusal(format!("a relay is reading the slot {name}; stop it first"));
    }
    if !force && slot.as_ref().is_some_and(|slot| !slot.lost) {
        // An insert is `I`, the table's oid, and 8 bytes that end in the length of the first column, our id.
        let sql = format!(
            "SELECT count(*) FROM pg_logical_slot_peek_binary_changes('{name}', NULL, NULL, 'proto_version', '1', 'publication_names', '{name}')
             WHERE CASE WHEN get_byte(data, 0) <> ascii('I') THEN false
                        WHEN substring(data FROM 2 FOR 4) <> oidsend({}) THEN true
                        ELSE NOT EXISTS (SELECT FROM {} WHERE id = convert_from(substring(data FROM 14 FOR get_byte(data, 12)), 'UTF8')::bigint) END",
            regclass(&database.table),
            database.name("")
        );
        if let Some(count @ 1..) = database.int(&sql).await? {
            return refusal(format!(
                "{count} messages exist only in the log; send them with `outbox relay --source cdc --until-empty`, or \
                 give --force to drop them"
            ));
        }
    }
    let drop_slot = format!(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = '{name}'"
    );
    database.pool.execute(&drop_slot).await?;
    database
        .pool
        .execute(&format!("DROP PUBLICATION IF EXISTS {name}; DELETE FROM {}", database.name("_cdc")))
        .await?;
    Ok(slot.is_some())
}
