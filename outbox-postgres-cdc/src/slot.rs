//! Creating, checking and removing the slot and its publication.

use txoutbox_adopt::{Adoption, AdoptionPlan};
use txoutbox_core::{Error, ErrorKind, Result, printable, tracing};
use txoutbox_postgres::internal::{find_slot, is_published};
use txoutbox_postgres::{PgOutbox, Postgres};
use txoutbox_sql::database::Database;
use txoutbox_sql::drivers::Pool;
use txoutbox_sql::{holes, schema};

use crate::database::database;
use crate::error::fatal;
use crate::source::SourceTable;

/// What the slot must capture.
#[derive(Clone, Default)]
pub(crate) struct Capture {
    /// The name of the slot and of the publication.
    pub slot: String,
    /// Quoted, with the source table first.
    pub tables: Vec<String>,
}

pub(crate) struct Slot {
    pub capture: Capture,
    /// Fresh rows up to this id may be from before the slot, and so not in its log.
    pub backlog_to: i64,
    pub source: Option<SourceTable>,
}

/// Fails unless the log can be decoded. It returns whether the database takes any bytes as text.
pub(crate) async fn check_settings(database: &Database<Postgres>) -> Result<bool> {
    match database
        .select("log_settings", &[], |record| Ok((record.get("logical")?, record.get("raw_text")?)))
        .await?
        .pop()
    {
        Some((true, raw_text)) => Ok(raw_text),
        _ => Err(fatal("change data capture needs wal_level = logical; set it, and restart PostgreSQL")),
    }
}

/// Sets up whatever is missing.
pub(crate) async fn prepare(database: &Database<Postgres>, adoption: Option<&Adoption>) -> Result<Slot> {
    let slot: String = database.value("slot_name", &[]).await?;
    let source = match adoption {
        Some(adoption) => Some(SourceTable::discover(database, &slot, adoption).await.map_err(refused)?),
        None => None,
    };
    let is_recorded = database.exists("slot_record", &[]).await?;
    let found = find_slot(database, &slot).await?;
    if database.exists("slot_is_lost", &holes![slot = &*slot]).await? {
        return Err(fatal(format!(
            "the replication slot {slot} was dropped or invalidated, so messages that existed only in the log are \
             gone; run `outbox remove-slot`, and the relay will start again from the rows in the table"
        )));
    }
    let tables =
        source.iter().map(|source| source.shape.quoted::<Postgres>()).chain([database.name("")]).collect();
    let capture = Capture { slot, tables };
    // A table that was added again would hide the gap in its messages, so it is published only here.
    if !is_recorded {
        create(database, &capture, found.is_some(), source.as_ref().zip(adoption)).await.map_err(refused)?;
    }
    if let Some(source) = &source
        && database.exists("publication_comment", &holes![slot = &*capture.slot]).await?
    {
        source.record(database, &capture.slot).await?;
    }
    Ok(Slot { capture, backlog_to: database.value("slot_record", &[]).await?, source })
}

async fn create(
    database: &Database<Postgres>,
    capture: &Capture,
    has_slot: bool,
    source: Option<(&SourceTable, &Adoption)>,
) -> Result<()> {
    let holes = holes![slot = &*capture.slot];
    let mut copy = Vec::new();
    if let Some((source, adoption)) = source {
        let plan = AdoptionPlan::make(database, source.shape.clone(), adoption, false).await?;
        tracing::info!("{}", printable(&plan.to_string()));
        if !adoption.skips_existing() {
            copy = source.copy(database)?;
        }
    }
    publish(database, &capture.slot, &capture.tables).await?;
    if !has_slot {
        let failover = database.exists("has_failover_slots", &[]).await?;
        database.execute("create_slot", &holes![slot = &*capture.slot, failover]).await?;
    }
    if !database.exists("slot_is_ready", &holes).await? {
        return Err(Error::new(
            ErrorKind::Unavailable,
            "the new slot is waiting for open transactions to end",
        ));
    }
    database.execute("record_slot", &holes![copy]).await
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

async fn publish(database: &Database<Postgres>, slot: &str, tables: &[String]) -> Result<()> {
    if !database.exists("publication_comment", &holes![slot]).await? {
        database.execute("create_publication", &holes![slot]).await?;
    }
    for relation in tables {
        if !is_published(database, slot, relation).await? {
            database.execute("publish_table", &holes![slot, relation = &**relation]).await?;
        }
    }
    Ok(())
}

/// The error for a table that is not in the publication. The server just leaves out its rows.
pub(crate) async fn uncaptured(
    database: &Database<Postgres>,
    Capture { slot, tables }: &Capture,
) -> Result<Option<Error>> {
    for table in tables {
        if !is_published(database, slot, table).await? {
            return Ok(Some(fatal(format!(
                "the slot was made without {table}, or that table or the publication was dropped since, so the log \
                 lacks its messages; run `outbox remove-slot`, and the relay will start again from the rows in the tables"
            ))));
        }
    }
    Ok(None)
}

/// Starts capturing without sending anything, as a cutover needs. Otherwise the first
/// [`CdcStore`](crate::CdcStore) does this. It waits for open transactions, and can be repeated.
pub async fn create_slot(
    outbox: &PgOutbox,
    pool: &(impl Pool<Postgres> + Clone),
    source_table: Option<&Adoption>,
) -> Result<()> {
    let database = database(outbox, pool.clone());
    check_settings(&database).await?;
    let Slot { capture, .. } = prepare(&database, source_table).await?;
    // Only making a slot waits for open transactions, so a later copy of waiting rows could miss theirs.
    if source_table.is_some_and(Adoption::skips_existing)
        && !is_published(&database, &capture.slot, &capture.tables[0]).await?
    {
        tracing::warn!("adding the source table to a slot that lacked it; its earlier rows are not sent");
        publish(&database, &capture.slot, &capture.tables[..1]).await.map_err(refused)?;
    }
    uncaptured(&database, &capture).await?.map_or(Ok(()), Err)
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
    let database = database(outbox, pool.clone());
    schema::check_version(&database).await?;
    let name: String = database.value("slot_name", &[]).await?;
    let slot = find_slot(&database, &name).await?;
    let holes = holes![slot = &*name];
    let refusal = |message: String| Err(Error::new(ErrorKind::Other, message));
    if slot.as_ref().is_some_and(|slot| slot.active) {
        return refusal(format!("a relay is reading the slot {name}; stop it first"));
    }
    let counts = !force && slot.as_ref().is_some_and(|slot| !slot.lost);
    let unsent = counts.then(|| database.sql("count_only_in_log", &holes)).transpose()?;
    let holes = holes![slot = &*name, unsent];
    database.execute("drop_slot", &holes).await.map_err(|error| match error.kind() {
        ErrorKind::Conflict => Error::new(
            error.kind(),
            "an open transaction has emitted a message; stop the writers from emitting first",
        ),
        _ => error,
    })?;
    if counts && find_slot(&database, &name).await?.is_some() {
        let count: u64 = database.value("count_only_in_log", &holes).await?;
        return refusal(format!(
            "{count} messages exist only in the log; send them with `outbox relay --source cdc --until-empty`, or \
             give --force to drop them"
        ));
    }
    database.execute("drop_publication", &holes).await?;
    Ok(slot.is_some())
}
