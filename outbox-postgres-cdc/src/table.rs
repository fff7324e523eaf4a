//! What the outbox table knows about messages from the log, and parking them in it.

use std::collections::{HashMap, HashSet};

use async_trait::async_trait;
use txoutbox_core::store::{Key, RowRef};
use txoutbox_core::{Error, ErrorKind, Result};
use txoutbox_postgres::Postgres;
use txoutbox_postgres::internal::bounded_settings;
use txoutbox_sql::database::Database;
use txoutbox_sql::drivers::ending::finish;
use txoutbox_sql::drivers::{Begin, Transaction};
use txoutbox_sql::holes;
use txoutbox_sql::operations::{id_and_stamp, reference};
use txoutbox_sql::record::Record;
use txoutbox_sql::statement::{Statement, Value};

use crate::ids;
use crate::logged::Logged;

const ROWS_PER_INSERT: usize = 1000;

pub(crate) async fn held_keys(database: &Database<Postgres>, keys: HashSet<Key>) -> Result<HashSet<Key>> {
    if keys.is_empty() {
        return Ok(keys);
    }
    Ok(database
        .column("held_keys", &holes![key = Value::each(&keys, Key::as_bytes)])
        .await?
        .into_iter()
        .collect())
}

pub(crate) struct Stored {
    event_id: String,
    /// The row, if it is fresh.
    pub fresh: Option<RowRef>,
}

impl Stored {
    /// A sequence that was restarted gives a message's id to another.
    pub(crate) fn is(&self, logged: &Logged) -> bool {
        self.event_id == logged.event.id() || self.event_id == logged.origin.unique_id().to_string()
    }
}

/// What the table has under these ids.
pub(crate) async fn stored(database: &Database<Postgres>, ids: Vec<i64>) -> Result<HashMap<i64, Stored>> {
    if ids.is_empty() {
        return Ok(HashMap::new());
    }
    let decode = |record: &mut Record| {
        let (event_id, row, is_fresh): (_, _, bool) =
            (record.get("event_id")?, reference(record)?, record.get("is_fresh")?);
        Ok((id_and_stamp(row.id).0, Stored { event_id, fresh: is_fresh.then_some(row) }))
    };
    Ok(database.select("stored_by_id", &holes![id = ids], decode).await?.into_iter().collect())
}

/// Runs a statement with parameters, which keeps payloads out of the text that servers log.
#[async_trait]
pub(crate) trait Writer: Send + Sync {
    /// Runs `insert` and then `park`, in one transaction.
    async fn write(&self, insert: Option<Statement>, park: &str) -> Result<()>;
}

#[async_trait]
impl<P: Begin<Postgres>> Writer for P {
    async fn write(&self, insert: Option<Statement>, park: &str) -> Result<()> {
        let mut transaction = self.begin_writing().await?;
        let written = async {
            transaction.run_unprepared(&bounded_settings()).await?;
            if let Some(insert) = insert {
                transaction.run(insert).await?;
            }
            transaction.run_unprepared(park).await
        };
        let written = written.await;
        finish::<Postgres, P>(transaction, written).await
    }
}

/// Which row a message is parked in.
#[derive(Clone, Copy)]
pub(crate) enum Placement {
    /// The one that it has.
    Stays(RowRef),
    /// The one with this id, which gets a new id.
    Moves(i64),
    /// A new one, with this id if that is free.
    New(Option<i64>),
}

pub(crate) struct ToPark<'a> {
    pub logged: &'a Logged,
    pub placement: Placement,
    pub due: bool,
}

async fn by_event_id<T>(
    database: &Database<Postgres>,
    event_id: Value<'_>,
    contents: bool,
    decode: impl Fn(&mut Record) -> Result<T>,
) -> Result<HashMap<String, T>> {
    let decode = |record: &mut Record| Ok((record.get("event_id")?, decode(record)?));
    Ok(database
        .select("stored_by_event_id", &holes![event_id, contents], decode)
        .await?
        .into_iter()
        .collect())
}

/// The event id under which each message is stored: its own, unless another message has that.
async fn free_ids(database: &Database<Postgres>, rows: &[ToPark<'_>]) -> Result<Vec<String>> {
    let is_new = |row: &ToPark<'_>| matches!(row.placement, Placement::New(_));
    let own_ids = Value::each(rows.iter().filter(|row| is_new(row)), |row| row.logged.event.id());
    let mut taken = by_event_id(database, own_ids, true, |record| record.get::<String>("contents")).await?;
    let free_id = |row: &ToPark<'_>| {
        let Logged { event, origin, .. } = row.logged;
        let contents = ids::contents(event);
        let is_own = *taken.entry(event.id().to_owned()).or_insert_with(|| contents.clone()) == contents;
        if is_own || !is_new(row) { event.id().to_owned() } else { origin.unique_id().to_string() }
    };
    Ok(rows.iter().map(free_id).collect())
}

/// The statement that inserts or moves those of the messages that need it, if any do.
fn insert(
    database: &Database<Postgres>,
    rows: &[ToPark<'_>],
    event_ids: &[String],
) -> Result<Option<Statement>> {
    let needed = rows.iter().zip(event_ids).filter(|(row, _)| !matches!(row.placement, Placement::Stays(_)));
    let (rows, event_ids): (Vec<_>, Vec<_>) = needed.unzip();
    if rows.is_empty() {
        return Ok(None);
    }
    let events = || rows.iter().map(|row| &row.logged.event);
    let headers = |Logged { event, defect, .. }: &Logged| match defect {
        Some((_, headers)) => Some(headers.clone()),
        None => (!event.headers().is_empty()).then(|| serde_json::json!(event.headers()).to_string()),
    };
    let holes = holes![
        place = Value::each(0..rows.len(), |place| place),
        id = Value::each(&rows, |row| if let Placement::New(id) = row.placement { id } else { None }),
        moves =
            Value::each(&rows, |row| if let Placement::Moves(id) = row.placement { Some(id) } else { None }),
        event_id = Value::each(event_ids, String::as_str),
        topic = Value::each(events(), |event| event.topic()),
        message_key = Value::each(events(), |event| event.key()),
        order_key = Value::each(&rows, |row| row.logged.order_key.as_deref()),
        event_type = Value::each(events(), |event| event.event_type()),
        headers = Value::each(&rows, |row| headers(row.logged)),
        payload = Value::each(events(), |event| event.payload().map(|payload| &payload[..])),
        deliver_at = Value::each(&rows, |row| row.logged.deliver_at),
    ];
    let mut statement = database.statements().bind("store_logged", &database.table, &holes)?;
    statement.recurs = false;
    Ok(Some(statement))
}

/// Parks the messages in this order, and returns the row of each.
///
/// A row is inserted and parked in one transaction, with the rows before it. So no other relay ever sees a copy that
/// does not hold its key yet, or one that holds it ahead of an earlier row.
pub(crate) async fn park(
    database: &Database<Postgres>,
    writer: &dyn Writer,
    rows: &[ToPark<'_>],
) -> Result<Vec<RowRef>> {
    let mut references = Vec::new();
    for rows in rows.chunks(ROWS_PER_INSERT) {
        let event_ids = free_ids(database, rows).await?;
        let due = rows.iter().zip(&event_ids).filter(|(row, _)| row.due);
        let holes = holes![event_id = event_ids.clone(), due = Value::each(due, |(_, event_id)| &**event_id)];
        let park = database.sql("park_logged", &holes)?;
        writer.write(insert(database, rows, &event_ids)?, &park).await?;

        let found = by_event_id(database, event_ids.clone().into(), false, reference).await?;
        for (row, event_id) in rows.iter().zip(&event_ids) {
            let raced =
                || Error::new(ErrorKind::Conflict, "another row took the id of a message from the log");
            references.push(match row.placement {
                Placement::Stays(reference) => reference,
                _ => *found.get(event_id).ok_or_else(raced)?,
            });
        }
    }
    Ok(references)
}
