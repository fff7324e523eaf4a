//! Loads rows within a byte budget, and never one that is past a limit.

use std::collections::BTreeMap;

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
    pub order: &'static str,
    pub rows: usize,
    pub bytes: usize,
    pub key: String,
    pub readiness: String,
}

/// The columns that [`event`] reads.
pub(crate) fn event_columns<D: Dialect>() -> String {
    let (payload_bytes, (headers, headers_bytes)) = (D::PAYLOAD_BYTES, D::HEADERS);
    let [topic, key, event_type] = ["o.topic", "o.message_key", "o.event_type"].map(D::as_key);
    format!(
        "o.event_id, {topic}, {key}, {event_type}, o.replays,
         CASE WHEN {headers_bytes} > {HEADERS_JSON_BYTES} THEN -1 WHEN {payload_bytes} > {limit} THEN {payload_bytes} END,
         CASE WHEN {headers_bytes} <= {HEADERS_JSON_BYTES} THEN {headers} END,
         CASE WHEN {payload_bytes} <= {limit} THEN o.payload END",
        limit = limits::PAYLOAD_BYTES
    )
}

pub(super) async fn rows<D: Dialect>(database: &Database<D>, selection: Selection) -> Result<Vec<Row>> {
    let Selection { from, order, rows, bytes, key, readiness } = selection;
    let within = |bytes: &str, limit: usize| format!("CASE WHEN {bytes} <= {limit} THEN {bytes} ELSE 0 END");
    let size =
        within(D::PAYLOAD_BYTES, limits::PAYLOAD_BYTES) + " + " + &within(D::HEADERS.1, HEADERS_JSON_BYTES);
    let carried = if D::ROWS_ARE_LAZY { "o.*" } else { "o.id, o.state" };
    let sized = format!(
        "SELECT o.*, sum(size) OVER (ORDER BY {order} ROWS UNBOUNDED PRECEDING) - size AS bytes_before
         FROM (SELECT {carried}, {size} AS size {from} ORDER BY {order} LIMIT {rows}) o"
    );
    let source = match D::ROWS_ARE_LAZY {
        true => format!("({sized}) o"),
        false => format!("({sized}) w {}", D::look_up(&database.name(""), "w.id")),
    };
    let sql = format!(
        "SELECT o.id, {stamp}, o.version, o.attempts, {shard}, {key}, {readiness}, {now} - {since}, {event}
         FROM {source} WHERE bytes_before < {budget}",
        stamp = D::STAMP,
        shard = shard::<D>(),
        now = D::to_epoch(D::NOW),
        since = D::to_epoch(&due_since::<D>()),
        event = event_columns::<D>(),
        budget = bytes.min(i64::MAX as usize),
    );
    let mut rows = database.select(&sql, row).await?;
    // Sorted here, because MySQL and SQLite would carry the payloads through their sort.
    rows.sort_unstable_by_key(|row| id_and_stamp(row.reference.id).0);
    Ok(rows)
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
