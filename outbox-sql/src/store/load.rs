//! Loads rows within a byte budget, and never one that is past a limit.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use txoutbox_core::store::{Key, Readiness, Row, RowId, RowRef};
use txoutbox_core::{Event, Result, Uuid, limits};

use crate::dialect::{Database, Dialect, due_since, duration, order_key};
use crate::drivers::Record;

/// JSON text is longer than the headers in it. The relay checks the exact limit.
const HEADERS_JSON_BYTES: usize = 8 * limits::HEADER_BYTES;

/// The values of [`Selection::readiness`].
pub(super) const READY: i64 = 0;
pub(super) const HELD: i64 = 1;
pub(super) const NOT_DUE: i64 = 2;
pub(super) const UNREADABLE_TIME: i64 = 3;

/// A row's id and [`Dialect::STAMP`], as the relay sees them.
pub fn row_id(id: i64, stamp: i64) -> RowId {
    RowId(u128::from(id as u64) << 64 | u128::from(stamp as u64))
}

/// Reverses [`row_id`].
pub fn id_and_stamp(RowId(id): RowId) -> (i64, i64) {
    ((id >> 64) as i64, id as i64)
}

/// Computed when it is read, so that it costs a writer nothing. Keyless rows go by their id.
pub(super) fn shard<D: Dialect>() -> String {
    format!("coalesce({}, o.id & 63)", D::hash(&order_key::<D>()))
}

pub(super) struct Selection {
    /// `FROM … WHERE …`, with the table as `o`.
    pub from: String,
    /// The columns of the index that it walks, or `None` if it selects at most `rows` rows by id.
    pub index_order: Option<&'static str>,
    pub rows: usize,
    pub bytes: usize,
    pub key: String,
    pub readiness: String,
}

/// The columns that [`event`] reads. The payload and the headers are NULL unless `wanted` holds.
pub(crate) fn event_columns<D: Dialect>(wanted: &str) -> String {
    let (payload_bytes, (headers, headers_bytes)) = (D::PAYLOAD_BYTES, D::HEADERS);
    let [topic, key, event_type] = ["o.topic", "o.message_key", "o.event_type"].map(D::as_key);
    format!(
        "o.event_id, {topic}, {key}, {event_type}, o.replays,
         CASE WHEN {headers_bytes} > {HEADERS_JSON_BYTES} THEN -1 WHEN {payload_bytes} > {limit} THEN {payload_bytes} END,
         CASE WHEN {headers_bytes} <= {HEADERS_JSON_BYTES} AND {wanted} THEN {headers} END,
         CASE WHEN {payload_bytes} <= {limit} AND {wanted} THEN o.payload END",
        limit = limits::PAYLOAD_BYTES
    )
}

/// Loads rows, and remembers whether they tend to be large.
#[derive(Default)]
pub(super) struct Loader {
    saw_large: AtomicBool,
}

impl Loader {
    /// A running total of the bytes doubles the cost of a read. So while every row is within its equal
    /// share of the budget, none is kept.
    pub(super) async fn rows<D: Dialect>(
        &self,
        database: &Database<D>,
        selection: Selection,
    ) -> Result<Vec<Row>> {
        loop {
            let with_total = self.saw_large.load(Ordering::Relaxed);
            let sql = selection.sql(database, with_total);
            let rows = database.select(&sql, |mut record| (record.int() == 1, row(record))).await?;
            let any_large = rows.iter().any(|(large, _)| *large);
            if !rows.is_empty() {
                self.saw_large.store(any_large, Ordering::Relaxed);
            }
            if with_total || !any_large {
                let mut rows: Vec<_> = rows.into_iter().map(|(_, row)| row).collect();
                // Sorted here, because MySQL and SQLite would carry the payloads through their sort.
                rows.sort_unstable_by_key(|row| id_and_stamp(row.reference.id).0);
                return Ok(rows);
            }
        }
    }
}

impl Selection {
    /// Its first column says whether the row is over its share. Without the total, such a row is not loaded.
    fn sql<D: Dialect>(&self, database: &Database<D>, with_total: bool) -> String {
        let Self { from, index_order, rows, key, readiness, .. } = self;
        let within =
            |bytes: &str, limit: usize| format!("CASE WHEN {bytes} <= {limit} THEN {bytes} ELSE 0 END");
        let size = within(D::PAYLOAD_BYTES, limits::PAYLOAD_BYTES)
            + " + "
            + &within(D::HEADERS.1, HEADERS_JSON_BYTES);
        let budget = self.bytes.min(i64::MAX as usize);
        let small = format!("{size} <= {}", budget / rows.max(&1));
        let first_rows =
            index_order.map_or_else(String::new, |order| format!("ORDER BY {order} LIMIT {rows}"));
        let columns = format!(
            "CASE WHEN {small} THEN 0 ELSE 1 END, o.id, {stamp}, o.version, o.attempts, {shard}, {key}, {readiness},
             (SELECT {now}) - {since}, {event}",
            stamp = D::STAMP,
            shard = shard::<D>(),
            now = D::to_epoch(D::NOW),
            since = D::to_epoch(&due_since::<D>()),
            event = event_columns::<D>(if with_total { "1 = 1" } else { &small }),
        );
        if !with_total {
            return format!("SELECT {columns} {from} {first_rows}");
        }
        let (order, carried) =
            (index_order.unwrap_or("o.id"), if D::ROWS_ARE_LAZY { "o.*" } else { "o.id, o.state" });
        let sized = format!(
            "SELECT o.*, sum(size) OVER (ORDER BY {order} ROWS UNBOUNDED PRECEDING) - size AS bytes_before
             FROM (SELECT {carried}, {size} AS size {from} {first_rows}) o"
        );
        let source = match D::ROWS_ARE_LAZY {
            true => format!("({sized}) o"),
            false => format!("({sized}) w {}", D::look_up(&database.name(""), "w.id")),
        };
        format!("SELECT {columns} FROM {source} WHERE bytes_before < {budget}")
    }
}

fn row(mut record: Record) -> Row {
    let reference = RowRef { id: row_id(record.int(), record.int()), version: record.count() };
    let (attempts, shard, key) = (record.count(), record.count(), record.bytes().map(Key::new));
    let (readiness, age) = (record.int(), duration(record.int()));
    let event = match readiness {
        UNREADABLE_TIME => {
            Err("deliver_at is not a time; write it like 2030-01-31 12:00:00, in UTC".to_owned())
        }
        _ => event(&mut record),
    };
    let mut row = Row::new(reference, shard, key, event);
    (row.attempts, row.age) = (attempts, age);
    row.readiness = match readiness {
        HELD => Readiness::Held,
        NOT_DUE => Readiness::NotDue,
        _ => Readiness::Ready,
    };
    row
}

pub(crate) fn event(record: &mut Record) -> Result<Event, String> {
    let id =
        Uuid::try_parse_ascii(&record.bytes().unwrap_or_default()).map_err(|_| "event_id is not a UUID")?;
    let mut text = |column: &str| {
        let text = record.bytes().map(|bytes| match bytes.len() > limits::TEXT_BYTES {
            // It was cut, perhaps inside a character. The relay names the limit.
            true => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            false => String::from_utf8(bytes).map_err(|_| format!("{column} is not UTF-8 text")),
        });
        text.transpose()
    };
    let mut event = Event::new(id.to_string(), text("topic")?.unwrap_or_default());
    if let Some(key) = text("message_key")? {
        event = event.with_key(key);
    }
    if let Some(event_type) = text("event_type")? {
        event = event.with_event_type(event_type);
    }
    event = event.with_replays(record.count());
    match record.optional_int().map(usize::try_from) {
        Some(Ok(payload_bytes)) => limits::check_payload(payload_bytes)?,
        Some(Err(_)) => return Err(limits::too_many_headers()),
        None => {}
    }
    if let Some(json) = record.bytes() {
        event = event.with_headers(parse_headers(&json)?);
    }
    Ok(match record.bytes() {
        Some(payload) => event.with_payload(payload),
        None => event,
    })
}

/// Reads the `headers` column, or says why it cannot without quoting it.
pub fn parse_headers(json: &[u8]) -> Result<BTreeMap<String, String>, String> {
    let headers = serde_json::from_slice::<Option<_>>(json).map(Option::unwrap_or_default);
    headers.map_err(|_| "headers is not a JSON object of strings; quote every value".to_owned())
}
