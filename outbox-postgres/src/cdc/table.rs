//! What the outbox table knows about messages from the log, and copying them into it.

use std::collections::{HashMap, HashSet};

use async_trait::async_trait;
use txoutbox_core::store::{Key, RowRef};
use txoutbox_core::{Error, ErrorKind, Result};
use txoutbox_sql::adopt::COLUMNS;
use txoutbox_sql::dialect::{Database, Dialect, held_rows, join};
use txoutbox_sql::drivers::{Begin, Param, Record, Statement, Transaction};
use txoutbox_sql::internals::row_id;

use super::ids;
use super::logged::Logged;
use crate::Postgres;
use crate::dialect::{SETTINGS, sequence};

const ROWS_PER_INSERT: usize = 1000;

/// Which transactions a query can see. The log shows a commit first, by as long as a synchronous
/// standby takes. Nothing is sent until it is visible, so whatever is written about it finds its row.
pub(super) struct Snapshot {
    xmax: u32,
    running: Vec<u32>,
    pub any_held: bool,
}

impl Snapshot {
    pub(super) async fn take(database: &Database<Postgres>) -> Result<Self> {
        let sql = format!(
            "SELECT pg_current_snapshot()::text, (SELECT 1 FROM {} WHERE held_key IS NOT NULL ORDER BY held_key LIMIT 1)",
            database.name("")
        );
        let (text, held) = database
            .select(&sql, |mut record| (record.text(), record.int()))
            .await?
            .pop()
            .unwrap_or_default();
        // `xmin:xmax:running,…`, of which the log has the low 32 bits.
        let mut xids =
            text.split([':', ',']).skip(1).filter_map(|xid| xid.parse::<u64>().ok()).map(|xid| xid as u32);
        Ok(Self { xmax: xids.next().unwrap_or(0), running: xids.collect(), any_held: held == 1 })
    }

    pub(super) fn shows(&self, xid: u32) -> bool {
        (xid.wrapping_sub(self.xmax) as i32) < 0 && !self.running.contains(&xid)
    }
}

pub(super) async fn held_keys(database: &Database<Postgres>, keys: HashSet<Key>) -> Result<HashSet<Key>> {
    if keys.is_empty() {
        return Ok(keys);
    }
    let sql = format!(
        "SELECT k.name FROM unnest(ARRAY[{}]) k(name), LATERAL ({}) p",
        join(keys.iter().map(|key| Postgres::key(key.as_bytes()))),
        held_rows::<Postgres>(&database.table, "1", "k.name", 1)
    );
    Ok(database
        .select(&sql, |mut record| record.bytes().map(Key::new))
        .await?
        .into_iter()
        .flatten()
        .collect())
}

fn reference(record: &mut Record) -> RowRef {
    RowRef { id: row_id(record.int(), record.int()), version: record.count() }
}

pub(super) struct Stored {
    event_id: String,
    /// The row, if it is fresh.
    pub fresh: Option<RowRef>,
}

impl Stored {
    /// A sequence that was restarted gives a message's id to another.
    pub(super) fn is(&self, logged: &Logged) -> bool {
        self.event_id == logged.event.id() || self.event_id == logged.origin.unique_id().to_string()
    }
}

/// What the table has under these ids.
pub(super) async fn stored(database: &Database<Postgres>, ids: Vec<i64>) -> Result<HashMap<i64, Stored>> {
    if ids.is_empty() {
        return Ok(HashMap::new());
    }
    let sql = format!(
        "SELECT o.id, o.event_id, (o.state = 0 AND o.published_at IS NULL)::int, o.id, {}, o.version
         FROM {} o WHERE o.id = ANY('{{{}}}')",
        Postgres::STAMP,
        database.name(""),
        join(ids)
    );
    let rows = database.select(&sql, |mut record| {
        (
            record.int(),
            Stored { event_id: record.text(), fresh: (record.int() == 1).then(|| reference(&mut record)) },
        )
    });
    Ok(rows.await?.into_iter().collect())
}

/// Runs a statement with parameters, which keeps payloads out of the text that servers log.
#[async_trait]
pub(super) trait Writer: Send + Sync {
    async fn write(&self, statement: Statement) -> Result<()>;
}

#[async_trait]
impl<P: Begin<Postgres>> Writer for P {
    async fn write(&self, statement: Statement) -> Result<()> {
        let mut transaction = self.begin_writing().await?;
        transaction
            .run_unprepared(&format!("{SETTINGS} SET LOCAL idle_in_transaction_session_timeout = '5s'"))
            .await?;
        transaction.run(statement).await?;
        P::commit(transaction).await
    }
}

/// The event id under which each message is stored: its own, unless another message has that.
async fn free_ids(database: &Database<Postgres>, rows: &[&Logged]) -> Result<Vec<String>> {
    let sql = format!(
        "SELECT o.event_id, {} FROM {} o WHERE o.event_id = ANY('{{{}}}')",
        ids::contents_in_sql(),
        database.name(""),
        join(rows.iter().map(|row| row.event.id()))
    );
    let taken = database.select(&sql, |mut record| (record.text(), record.text())).await?;
    let mut taken = HashMap::<_, _>::from_iter(taken);
    let free_id = |row: &&Logged| {
        let Logged { event, origin, .. } = row;
        let contents = ids::contents(event);
        let is_own = *taken.entry(event.id().to_owned()).or_insert_with(|| contents.clone()) == contents;
        if is_own { event.id().to_owned() } else { origin.unique_id().to_string() }
    };
    Ok(rows.iter().map(free_id).collect())
}

/// Inserts the messages that are not there already, in this order, and returns the row of each.
/// Their version of 1 tells the log's reader that they are not new.
pub(super) async fn store(
    database: &Database<Postgres>,
    writer: &dyn Writer,
    rows: &[&Logged],
) -> Result<Vec<RowRef>> {
    let (table, sequence, mut references) = (database.name(""), sequence(&database.table), Vec::new());
    for rows in rows.chunks(ROWS_PER_INSERT) {
        let mut statement = Statement::new();
        let mut tuples = Vec::new();
        let event_ids = free_ids(database, rows).await?;
        for (Logged { id, event, order_key, defect, .. }, event_id) in rows.iter().zip(&event_ids) {
            let headers =
                (!event.headers().is_empty()).then(|| serde_json::json!(event.headers()).to_string());
            let headers = defect.as_ref().map(|(_, headers)| headers.as_str()).or(headers.as_deref());
            let [event_id, topic, key, order_key, event_type, headers] = [
                Some(event_id.as_str()),
                Some(event.topic()),
                event.key(),
                order_key.as_deref(),
                event.event_type(),
                headers,
            ]
            .map(|text| statement.bind::<Postgres>(text));
            let payload = statement.bind::<Postgres>(Param::Bytes(event.payload().cloned()));
            let id = id.map_or_else(|| "NULL".to_owned(), |id| id.to_string());
            tuples.push(format!("({id}::bigint, {event_id}::uuid, {topic}, {key}, {order_key}, {event_type}, {headers}::jsonb, {payload}::bytea)"));
        }
        statement.recurs = false;
        // A message keeps its id, unless the sequence has given that to another row or has yet to.
        let sql = format!(
            "INSERT INTO {table} (id, {COLUMNS}, version) OVERRIDING SYSTEM VALUE
             SELECT CASE WHEN v.id <= (SELECT pg_sequence_last_value({sequence}))
                          AND (SELECT 1 FROM {table} o WHERE o.id = v.id) IS NULL
                         THEN v.id ELSE nextval((SELECT {sequence})) END, {COLUMNS}, 1
             FROM (VALUES {}) v(id, {COLUMNS}) ON CONFLICT DO NOTHING",
            join(tuples)
        );
        writer.write(statement.with_sql(sql)).await?;
        let sql = format!(
            "SELECT o.event_id, o.id, {}, o.version FROM {table} o WHERE o.event_id = ANY('{{{}}}')",
            Postgres::STAMP,
            join(&event_ids)
        );
        let found = database.select(&sql, |mut record| (record.text(), reference(&mut record))).await?;
        let found = HashMap::<_, _>::from_iter(found);
        for event_id in &event_ids {
            let raced =
                || Error::new(ErrorKind::Conflict, "another row took the id of a message from the log");
            references.push(*found.get(event_id).ok_or_else(raced)?);
        }
    }
    Ok(references)
}
