//! A message as the log has it.

use std::time::{Duration, SystemTime};

use txoutbox_core::store::Key;
use txoutbox_core::{Event, Uuid, limits};
use txoutbox_sql::adopt::{Field, Shape};
use txoutbox_sql::internals::parse_headers;

use super::ids;

const BYTEA: u32 = 17;
const JSON_TYPES: [u32; 2] = [114, 3802];
/// From 1970 to 2000, where PostgreSQL's times start.
const EPOCH_SHIFT: Duration = Duration::from_secs(946_684_800);

/// The transaction that is being read.
#[derive(Clone, Copy, Default)]
pub(super) struct Origin {
    pub commit: u64,
    pub xid: u32,
    pub time: i64,
    /// How many inserts of the transaction came before.
    pub ordinal: u64,
    /// Everything before the transaction ends here.
    pub resume_from: u64,
}

impl Origin {
    /// Rises through the log, and is the same each time that the log is read.
    pub(super) fn position(&self) -> u128 {
        u128::from(self.commit) << 48 | u128::from(self.ordinal)
    }

    /// An event id that no other insert has.
    pub(super) fn unique_id(&self) -> Uuid {
        Uuid::from_u128(self.position() ^ (self.time as u128) << 76)
    }

    pub(super) fn age(&self) -> Duration {
        let committed = SystemTime::UNIX_EPOCH + EPOCH_SHIFT + Duration::from_micros(self.time.max(0) as u64);
        committed.elapsed().unwrap_or_default()
    }
}

pub(super) struct Logged {
    pub origin: Origin,
    /// Its id, if it was inserted into our own table.
    pub id: Option<i64>,
    pub event: Event,
    pub order_key: Option<String>,
    pub delayed: bool,
    /// Why it cannot be sent, and headers to store that keep it so.
    pub defect: Option<(String, String)>,
}

impl Logged {
    /// As the table's `held_key` would be.
    pub(super) fn key(&self) -> Option<Key> {
        let key = self.order_key.as_deref().or(self.event.key()).filter(|_| !self.delayed)?;
        Some(Key::new(
            &key[..key.char_indices().nth(limits::TEXT_BYTES + 1).map_or(key.len(), |(end, _)| end)],
        ))
    }
}

/// Where each field is among a relation's columns.
#[derive(Default)]
pub(super) struct Layout {
    fields: Vec<(Field, usize, u32)>,
    /// For our own table: `deliver_at`, `version` and `published_at`.
    own: Option<[usize; 3]>,
    debezium: bool,
}

impl Layout {
    pub(super) fn new(columns: &[(&str, u32)], source: Option<&Shape>) -> Self {
        let find = |name: &str| columns.iter().position(|(have, _)| *have == name);
        let field = |field, name: &str| find(name).map(|position| (field, position, columns[position].1));
        if let (Some(_), Some(deliver_at), Some(version), Some(published_at)) =
            (find("due_topic"), find("deliver_at"), find("version"), find("published_at"))
        {
            use Field::*;
            let fields = [Id, EventId, Topic, Key, OrderKey, EventType, Headers, Payload];
            let fields = fields.into_iter().filter_map(|own| field(own, &own.to_string())).collect();
            return Self { fields, own: Some([deliver_at, version, published_at]), debezium: false };
        }
        source.map_or_else(Self::default, |shape| Self {
            fields: shape
                .columns
                .iter()
                .filter_map(|(&mapped, column)| field(mapped, &column.name))
                .collect(),
            own: None,
            debezium: shape.debezium,
        })
    }

    /// Whether it is a table that we know how to read.
    pub(super) fn is_known(&self) -> bool {
        !self.fields.is_empty()
    }

    /// `None` for a row that a relay or an operator inserted.
    pub(super) fn read(&self, values: &[Option<&[u8]>], cut: bool, origin: Origin) -> Option<Logged> {
        let at = |position: usize| values.get(position).copied().flatten();
        if self.own.is_some_and(|[_, version, published_at]| {
            at(version).is_some_and(|v| v != b"0") || at(published_at).is_some()
        }) {
            return None;
        }
        let column = |wanted| self.fields.iter().find(|(field, ..)| *field == wanted);
        let raw = |field| at(column(field)?.1);
        let text = |field| raw(field).map(String::from_utf8_lossy);
        let payload_type = column(Field::Payload).map_or(0, |&(.., kind)| kind);

        let embedded = || {
            Some(
                serde_json::from_slice::<serde_json::Value>(raw(Field::Payload)?).ok()?["eventId"]
                    .as_str()?
                    .to_owned()
                    .into(),
            )
        };
        let given_id = if column(Field::EventId).is_some() { text(Field::EventId) } else { embedded() };
        let payload = raw(Field::Payload).map(|payload| {
            let hex = payload.strip_prefix(br"\x").filter(|_| payload_type == BYTEA);
            hex.and_then(|hex| const_hex::decode(hex).ok()).unwrap_or_else(|| payload.to_vec())
        });
        let derived = || match raw(Field::Id) {
            Some(id) => ids::derived(origin.xid, id, payload.as_deref().unwrap_or_default()),
            None => origin.unique_id(),
        };
        let event_id = given_id.as_deref().and_then(|id| id.parse().ok()).unwrap_or_else(derived);

        let prefix = if self.debezium { Shape::DEBEZIUM_TOPIC_PREFIX } else { "" };
        let mut event = Event::new(
            event_id.to_string(),
            text(Field::Topic).map_or_else(String::new, |topic| [prefix, &topic].concat()),
        );
        if let Some(key) = text(Field::Key) {
            event = event.with_key(key);
        }
        if let Some(event_type) = text(Field::EventType) {
            event = event.with_event_type(event_type);
        }
        let mut defect = None;
        match raw(Field::Headers).map(parse_headers) {
            Some(Ok(headers)) => event = event.with_headers(headers),
            Some(Err(reason)) => defect = Some((reason, serde_json::json!(text(Field::Headers)).to_string())),
            None if self.debezium => event = event.with_header("id", given_id.unwrap_or_default()),
            None if JSON_TYPES.contains(&payload_type) => {
                event = event.with_header("content-type", "application/json")
            }
            None => {}
        }
        if let Some(payload) = payload {
            event = event.with_payload(payload);
        }
        if cut {
            let reason = format!(
                "the row is far over the limit of {} bytes of payload, and was not read",
                limits::PAYLOAD_BYTES
            );
            defect = Some((reason, "\"too large to read from the log\"".to_owned()));
        }
        Some(Logged {
            origin,
            id: self.own.and_then(|_| text(Field::Id)?.parse().ok()),
            event,
            order_key: text(Field::OrderKey).map(Into::into),
            delayed: self.own.is_some_and(|[deliver_at, ..]| at(deliver_at).is_some()),
            defect,
        })
    }
}
