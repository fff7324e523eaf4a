//! Reads a message from the values of an insert, as `adopt.sql` reads one from a row.

use std::collections::{BTreeMap, HashMap};

use serde_json::json;
use serde_json::value::RawValue;
use txoutbox_adopt::{Field, Shape, Source, Waiting};
use txoutbox_core::{Event, Result, limits};
use txoutbox_postgres::internal::{cell, oid};
use txoutbox_sql::operations::{UNREADABLE, parse_headers};
use txoutbox_sql::record::Cell;

use crate::error::fatal;
use crate::ids;
use crate::logged::{EPOCH_SHIFT, Logged, Origin};
use crate::pgoutput::Value;
use crate::source::SourceTable;

/// Why a row cannot be sent.
type Defect = String;

enum Place {
    Constant(String),
    Column { position: usize, kind: u32, is_bytea: bool, path: Vec<String> },
}

/// Where each field is among a relation's columns.
#[derive(Default)]
pub(crate) struct Layout {
    fields: BTreeMap<Field, Place>,
    /// The position of `version`, which only our own table has.
    version: Option<usize>,
    waiting: Waiting,
    debezium: bool,
    payload_is_json: bool,
}

impl Layout {
    /// A column that the log lacks is an error. As NULL, it could turn each message into a tombstone.
    pub(crate) fn new(columns: &[(&[u8], u32)], source: Option<&SourceTable>) -> Result<Self> {
        let find = |name: &str| columns.iter().position(|(have, _)| *have == name.as_bytes());
        let place = |position: usize, is_bytea, path| Place::Column {
            position,
            kind: columns[position].1,
            is_bytea,
            path,
        };
        if find("due_topic").is_some() {
            use Field::*;
            let own = |name: &str| {
                find(name).ok_or_else(|| {
                    fatal(format!("the log lacks the outbox's column {name}; see `outbox doctor`"))
                })
            };
            let mut layout = Self { version: Some(own("version")?), ..Self::default() };
            for field in
                [Id, EventId, Topic, Key, OrderKey, EventType, Headers, Payload, PublishedAt, DeliverAt]
            {
                layout.fields.insert(field, place(own(&field.to_string())?, field == Payload, Vec::new()));
            }
            return Ok(layout);
        }
        let unknown = || fatal("the slot has rows of another table; name that table with --source-table");
        let SourceTable { shape, names } = source.ok_or_else(unknown)?;
        let payload_is_json = shape.whole(Field::Payload, &["json", "jsonb"]).is_some();
        let mut layout = Self {
            waiting: shape.waiting.clone(),
            debezium: shape.debezium,
            payload_is_json,
            ..Self::default()
        };
        for (&field, source) in shape.fields.iter().filter(|(field, _)| **field != Field::CreatedAt) {
            let (column, path) = match source {
                Source::Column(column, path) => (column, path),
                Source::Constant(text) => {
                    layout.fields.insert(field, Place::Constant(text.clone()));
                    continue;
                }
            };
            let position = names.get(&field.to_string()).into_iter().flatten().find_map(|name| find(name)).ok_or_else(|| {
                fatal(format!(
                    "a row of {} in the log lacks the column {}, which is its {field}. It was renamed, added later, dropped, \
                     generated or left out of the publication. The row is kept in the log: give --map {field}=COLUMN, or \
                     --map {field}= to do without",
                    shape.name, column.name
                ))
            })?;
            layout.fields.insert(field, place(position, column.is(&["binary"]), path.clone()));
        }
        Ok(layout)
    }

    /// Whether we know the binary form of each column that is read.
    pub(crate) fn reads_binary(&self) -> bool {
        self.fields.iter().all(|(field, place)| match *place {
            Place::Column { kind: oid::TIMESTAMP | oid::TIMESTAMPTZ, .. } => {
                matches!(field, Field::DeliverAt | Field::PublishedAt)
                    || (*field == Field::Waiting && self.waiting.values.is_empty())
            }
            Place::Column { kind, is_bytea, .. } => is_bytea || oid::PLAIN.contains(&kind),
            Place::Constant(_) => true,
        })
    }

    /// Reads a value as the column's cast to text would give it, except that bytes stay bytes.
    fn bytes(&self, values: &[Value<'_>], field: Field) -> Result<Option<Vec<u8>>, Defect> {
        let (position, kind, is_bytea, path) = match self.fields.get(&field) {
            None => return Ok(None),
            Some(Place::Constant(text)) => return Ok(Some(text.clone().into())),
            Some(Place::Column { position, kind, is_bytea, path }) => (*position, *kind, *is_bytea, path),
        };
        let malformed = || format!("its {field} is malformed in the log");
        let mut bytes = match *values.get(position).ok_or_else(malformed)? {
            Value::Null => return Ok(None),
            Value::Omitted => {
                return Err(format!(
                    "its {field} is far over the limit of {} bytes of payload, and was not read",
                    limits::PAYLOAD_BYTES
                ));
            }
            Value::Text(flag) | Value::Binary(flag) if kind == oid::BOOL => {
                matches!(flag, b"t" | [1]).to_string().into()
            }
            Value::Text(hex) if is_bytea => {
                const_hex::decode(hex.get(2..).unwrap_or_default()).map_err(|_| malformed())?
            }
            Value::Text(text) => text.to_vec(),
            Value::Binary(bytes) => match cell(kind, bytes) {
                Ok(Cell::Bytes(bytes)) => bytes,
                Ok(Cell::Int(number)) => number.to_string().into(),
                _ => return Err(malformed()),
            },
        };
        while kind == oid::CHAR && bytes.pop_if(|byte| *byte == b' ').is_some() {}
        if field == Field::Payload && !path.is_empty() && raw_member(&bytes, path).is_none() {
            return Err(Shape::NO_PAYLOAD.to_owned());
        }
        Ok(if path.is_empty() { Some(bytes) } else { member(&bytes, path).map(Into::into) })
    }

    /// `None` for a row that is not waiting, or that a relay or an operator inserted.
    pub(crate) fn read(&self, values: &[Value<'_>], origin: Origin) -> Option<Logged> {
        let is_own = self.version.is_some();
        if self.version.is_some_and(|at| {
            !matches!(values.get(at), Some(Value::Text(b"0") | Value::Binary([0, 0, 0, 0])))
        }) {
            return None;
        }
        let mut row = Reading { layout: self, values, defect: None };
        let waits = match row.text(Field::Waiting) {
            _ if !self.fields.contains_key(&Field::Waiting) => row.bytes(Field::PublishedAt).is_none(),
            Some(value) => self.waiting.values.contains(&value.to_lowercase()),
            None => self.waiting.null,
        };
        if !waits {
            return None;
        }

        let id = row.bytes(Field::Id);
        let payload = row.bytes(Field::Payload);
        let given_id = match self.fields.contains_key(&Field::EventId) {
            true => row.text(Field::EventId),
            false => payload.as_deref().and_then(|json| member(json, &["eventId".to_owned()])),
        };
        let event_id = given_id.as_deref().and_then(|id| id.parse().ok()).unwrap_or_else(|| match &id {
            Some(id) => ids::derived(origin.xid, id, payload.as_deref().unwrap_or_default()),
            None => origin.unique_id(),
        });
        let prefix = if self.debezium { Shape::DEBEZIUM_TOPIC_PREFIX } else { "" };
        let mut event = Event::new(
            event_id.to_string(),
            row.text(Field::Topic).map_or_else(String::new, |topic| [prefix, &topic].concat()),
        );
        event = event.with_enqueued_at(origin.committed());
        if let Some(key) = row.text(Field::Key) {
            event = event.with_key(key);
        }
        if let Some(event_type) = row.text(Field::EventType) {
            event = event.with_event_type(event_type);
        }
        if let Some(payload) = payload {
            event = event.with_payload(payload);
        }

        let order_key = row.text(Field::OrderKey);
        let headers = row.text(Field::Headers).filter(|json| !json.is_empty());
        let committed = origin.time.saturating_add(EPOCH_SHIFT.as_micros() as i64);
        let deliver_at = row.time(Field::DeliverAt).filter(|&time| is_own || time > committed);
        let mut defect =
            row.defect.map(|reason| (reason.clone(), json!(format!("{UNREADABLE}{reason}")).to_string()));
        match headers.as_ref().map(|json| storable_headers(json)) {
            Some(Ok(headers)) => event = event.with_headers(headers),
            Some(Err(reason)) => defect = defect.or(Some((reason, json!(headers).to_string()))),
            None if self.debezium => event = event.with_header("id", given_id.unwrap_or_default()),
            None if self.payload_is_json => event = event.with_header("content-type", "application/json"),
            None => {}
        }
        let id = id.filter(|_| is_own).and_then(|id| str::from_utf8(&id).ok()?.parse().ok());
        Some(Logged { origin, id, event, order_key, deliver_at, defect, unchecked: None })
    }
}

/// One insert's values, and the first reason why it cannot be sent.
struct Reading<'a> {
    layout: &'a Layout,
    values: &'a [Value<'a>],
    defect: Option<Defect>,
}

impl Reading<'_> {
    fn bytes(&mut self, field: Field) -> Option<Vec<u8>> {
        self.layout.bytes(self.values, field).map_err(|defect| _ = self.defect.get_or_insert(defect)).ok()?
    }

    fn text(&mut self, field: Field) -> Option<String> {
        let bytes = self.bytes(field)?;
        if let Some(Place::Column { is_bytea: true, .. }) = self.layout.fields.get(&field) {
            return Some(format!(r"\x{}", const_hex::encode(bytes)));
        }
        Some(String::from_utf8(bytes).unwrap_or_else(|error| {
            self.defect.get_or_insert(format!("{field} is not UTF-8 text"));
            String::from_utf8_lossy(error.as_bytes()).into_owned()
        }))
    }

    /// Reads a time in microseconds since 1970. A time without a zone is in UTC.
    fn time(&mut self, field: Field) -> Option<i64> {
        let text = self.text(field)?;
        let binary = text
            .parse::<i64>()
            .ok()
            .map(|since_2000| since_2000.saturating_add(EPOCH_SHIFT.as_micros() as i64));
        let written = || Some(jiff::tz::Offset::UTC.to_timestamp(text.parse().ok()?).ok()?.as_microsecond());
        let latest = jiff::Timestamp::MAX.as_microsecond();
        // What ISO 8601 cannot say is infinite, or outside the years 1 to 9999.
        let extreme = if text.starts_with('-') || text.ends_with("BC") { 0 } else { latest };
        Some(binary.or_else(written).unwrap_or(extreme).clamp(0, latest))
    }
}

/// `jsonb` cannot hold U+0000, so a message with it could never be parked.
fn storable_headers(json: &str) -> Result<BTreeMap<String, String>, Defect> {
    let headers = parse_headers(json.as_bytes())?;
    let has_nul = headers.iter().any(|(name, value)| name.contains('\0') || value.contains('\0'));
    if has_nul { Err("headers has a NUL character".to_owned()) } else { Ok(headers) }
}

/// Like the operator `#>`.
fn raw_member<'a>(json: &'a [u8], path: &[String]) -> Option<&'a str> {
    path.iter().try_fold(str::from_utf8(json).ok()?, |value, name| {
        Some(serde_json::from_str::<HashMap<String, &RawValue>>(value).ok()?.remove(name)?.get())
    })
}

/// Like the operator `#>>`.
fn member(json: &[u8], path: &[String]) -> Option<String> {
    let value = raw_member(json, path)?;
    serde_json::from_str::<Option<String>>(value)
        .unwrap_or_else(|_| Some(value.to_owned()))
        .filter(|text| !text.contains('\0'))
}
