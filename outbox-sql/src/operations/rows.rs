//! Naming rows to a statement, and decoding those that it returns.

use std::collections::BTreeMap;
use std::time::SystemTime;

use txoutbox_core::store::{Readiness, Row, RowId, RowRef};
use txoutbox_core::{Error, ErrorKind, Event, Result, Uuid, limits};

use crate::holes;
use crate::owner::Owner;
use crate::record::Record;
use crate::statement::{Hole, Value};

/// JSON text is longer than the headers in it. The relay checks the exact limit.
const HEADERS_JSON_BYTES: usize = 8 * limits::HEADER_BYTES;
pub(crate) const LARGEST_CONTENTS: usize = limits::PAYLOAD_BYTES + HEADERS_JSON_BYTES;

/// Where a row is copied from something that cannot be read, its headers are a JSON string of this and
/// the reason. That makes it dead, however often it is retried.
pub const UNREADABLE: &str = "unreadable: ";

/// Reads `id`, `stamp` and `version`. The stamp tells a row from a later one with its id.
pub fn reference(record: &mut Record) -> Result<RowRef> {
    let (id, stamp): (i64, i64) = (record.get("id")?, record.get("stamp")?);
    let id = RowId(u128::from(id as u64) << 64 | u128::from(stamp as u64));
    Ok(RowRef { id, version: record.get("version")? })
}

/// The parts of a row's name.
pub fn id_and_stamp(RowId(id): RowId) -> (i64, i64) {
    ((id >> 64) as i64, id as i64)
}

/// The rows that one statement writes, each with a value. There is at least one.
#[derive(Debug)]
pub struct References<T = ()>(pub(super) Vec<(RowRef, T)>);

impl<T> References<T> {
    /// In id order, writes are sequential and two relays take their locks in the same order.
    pub fn new(rows: impl IntoIterator<Item = (RowRef, T)>) -> Option<Self> {
        let mut rows: Vec<_> = rows.into_iter().collect();
        rows.sort_unstable_by_key(|(reference, _)| id_and_stamp(reference.id));
        (!rows.is_empty()).then_some(Self(rows))
    }

    /// How many there are.
    pub fn count(&self) -> u64 {
        self.0.len() as u64
    }

    /// `id`, `stamp`, `version` and `count`, and then `more`.
    pub fn holes<'a>(&self, more: impl IntoIterator<Item = Hole<'a>>) -> Vec<Hole<'a>> {
        let own = holes![
            id = Value::each(&self.0, |(row, _)| id_and_stamp(row.id).0),
            stamp = Value::each(&self.0, |(row, _)| id_and_stamp(row.id).1),
            version = Value::each(&self.0, |(row, _)| i64::from(row.version)),
            count = self.0.len(),
        ];
        own.into_iter().chain(more).collect()
    }
}

/// A row for the relay.
pub(crate) struct Found {
    pub row: Row,
    /// False for a row that was asked for as held, and no longer is.
    pub waits: bool,
    pub bytes: usize,
    /// False if it is over its share of the read, so that its event still lacks headers and payload.
    pub complete: bool,
}

impl Found {
    pub(super) fn decode(record: &mut Record, share: usize, owner: &Owner) -> Result<Self> {
        let mut row =
            Row::new(reference(record)?, record.get("shard")?, record.get("order_key")?, Err(String::new()));
        row.attempts = record.get("attempts")?;
        row.age = record.get("age")?;
        let readiness: Vec<u8> = record.get("readiness")?;
        let mut enqueued_at: Option<SystemTime> = None;
        let Decoded { event, bytes } = match owner {
            Owner::Outbox => {
                enqueued_at = record.get("enqueued_at")?;
                event(record, share, EventIds::Uuid)?
            }
            Owner::Consumer(_) => {
                row.unfinished_runs = record.get("unfinished_runs")?;
                event(record, share, EventIds::Received)?
            }
        };
        row.event = match (event, enqueued_at) {
            (Ok(event), Some(time)) => Ok(event.with_enqueued_at(time)),
            (Ok(event), None) => Ok(event),
            (Err(Unreadable { fault, remains }), _) => {
                row.remains = Some(remains);
                Err(fault)
            }
        };
        match &readiness[..] {
            b"ready" | b"gone" => {}
            b"held" => row.readiness = Readiness::Held,
            b"later" => row.readiness = Readiness::NotDue,
            b"no time" => {
                row.remains =
                    row.event.map(|event| Event::new(event.id(), event.topic())).ok().or(row.remains);
                row.event = Err("deliver_at is not a time; write it like 2030-01-31 12:00:00, in UTC".into())
            }
            _ => return Err(Error::new(ErrorKind::Other, "the column readiness has an unknown value")),
        }
        let bytes = if row.event.is_ok() { bytes } else { 0 };
        Ok(Self { row, waits: readiness != b"gone", bytes, complete: bytes <= share })
    }
}

pub(super) struct Decoded {
    pub event: Result<Event, Unreadable>,
    /// The size of its headers and its payload.
    pub bytes: usize,
}

pub(super) struct Unreadable {
    /// Why the row is dead.
    pub fault: String,
    /// An event with only its id and its topic.
    pub remains: Event,
}

/// What the rows' event ids are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum EventIds {
    Uuid,
    /// An operator also opens a row of the outbox whose id is no UUID.
    AnySpelling,
    Received,
}

/// The statement has left out contents over `share`.
pub(super) fn event(record: &mut Record, share: usize, kind: EventIds) -> Result<Decoded> {
    let (id, topic): (Vec<u8>, Vec<u8>) = (record.get("event_id")?, record.get("topic")?);
    let (key, event_type): (Option<Vec<u8>>, Option<Vec<u8>>) =
        (record.get("message_key")?, record.get("event_type")?);
    let (replays, fault) =
        if kind == EventIds::Received { (0, record.get("fault")?) } else { (record.get("replays")?, None) };
    let headers_bytes: Option<usize> = record.get("headers_bytes")?;
    let payload_bytes: Option<usize> = record.get("payload_bytes")?;
    let bytes = headers_bytes.unwrap_or(0) + payload_bytes.unwrap_or(0);
    // Only a column with no size may be NULL, or a payload could turn into a tombstone.
    let mut content = |name, size: Option<usize>| {
        size.filter(|_| bytes <= share).map(|_| record.get::<Vec<u8>>(name)).transpose()
    };
    let headers = content("headers", headers_bytes)?;
    let payload = content("payload", payload_bytes)?;

    let build = || {
        if let Some(fault) = fault {
            return Err(fault);
        } else if headers_bytes > Some(HEADERS_JSON_BYTES) {
            return Err(limits::too_many_headers());
        }
        limits::check_payload(payload_bytes.unwrap_or(0))?;
        let id = match (kind, Uuid::try_parse_ascii(&id)) {
            (EventIds::Received, _) => text("event_id", &id)?,
            (_, Ok(id)) => id.to_string(),
            (EventIds::AnySpelling, _) => super::spelling::shown(&id),
            (EventIds::Uuid, _) => return Err("event_id is not a UUID".into()),
        };
        let mut event = Event::new(id, text("topic", &topic)?).with_replays(replays);
        if let Some(key) = key {
            event = event.with_key(text("message_key", &key)?);
        }
        if let Some(event_type) = event_type {
            event = event.with_event_type(text("event_type", &event_type)?);
        }
        if let Some(json) = headers {
            event = event.with_headers(parse_headers(&json)?);
        }
        if let Some(payload) = payload {
            event = event.with_payload(payload);
        }
        Ok(event)
    };
    let remains = || Event::new(String::from_utf8_lossy(&id), String::from_utf8_lossy(&topic));
    Ok(Decoded { event: build().map_err(|fault| Unreadable { fault, remains: remains() }), bytes })
}

fn text(column: &str, bytes: &[u8]) -> Result<String, String> {
    match bytes.len() > limits::TEXT_BYTES {
        // The text was cut, perhaps inside a character. The relay names the limit.
        true => Ok(String::from_utf8_lossy(bytes).into_owned()),
        false => str::from_utf8(bytes).map(str::to_owned).map_err(|_| format!("{column} is not UTF-8 text")),
    }
}

/// Reads the `headers` column, or says why it cannot without quoting it.
pub fn parse_headers(json: &[u8]) -> Result<BTreeMap<String, String>, String> {
    serde_json::from_slice::<Option<_>>(json).map(Option::unwrap_or_default).map_err(|_| {
        let recorded = serde_json::from_slice::<String>(json).ok();
        let reason = recorded.as_deref().and_then(|text| text.strip_prefix(UNREADABLE));
        reason.unwrap_or("headers is not a JSON object of strings; quote every value").to_owned()
    })
}
