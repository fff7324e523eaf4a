//! Log-only messages, as the function `outbox_emit` of the second migration writes them.

use txoutbox_core::{Bytes, Event, Result, Uuid, metrics};
use txoutbox_postgres::Postgres;
use txoutbox_sql::database::Database;
use txoutbox_sql::operations::parse_headers;

use crate::logged::{Logged, Origin};
use crate::signatures::{Secret, Signed};

/// `None` for a message that is malformed.
pub(crate) fn parse(
    content: &[u8],
    position: u64,
    origin: Origin,
    likely: Option<&Secret>,
) -> Option<Logged> {
    let (&signature, message) = content.split_first_chunk()?;
    let (event_id, rest) = message.split_first_chunk()?;
    let mut parts = rest.splitn(2, |&byte| byte == 0);
    let texts: [Option<String>; 5] = serde_json::from_slice(parts.next()?).ok()?;
    let [topic, key, order_key, event_type, headers] = texts;

    let mut event =
        Event::new(Uuid::from_bytes(*event_id).to_string(), topic?).with_enqueued_at(origin.committed());
    if let Some(key) = key {
        event = event.with_key(key);
    }
    if let Some(event_type) = event_type {
        event = event.with_event_type(event_type);
    }
    if let Some(payload) = parts.next() {
        event = event.with_payload(Bytes::copy_from_slice(payload));
    }
    if let Some(json) = headers {
        event = event.with_headers(parse_headers(json.as_bytes()).ok()?);
    }
    // The table could not hold a NUL, and then this could never be parked.
    let has_nul = [Some(event.topic()), event.key(), event.event_type(), order_key.as_deref()]
        .into_iter()
        .flatten()
        .chain(event.headers().iter().flat_map(|(name, value)| [&**name, value]))
        .any(|text| text.contains('\0'));
    if has_nul {
        return None;
    }
    let unchecked = Some(Signed::new(signature, message, origin.xid, position, likely));
    Some(Logged { origin, id: None, event, order_key, deliver_at: None, defect: None, unchecked })
}

/// Whether the slot has had a log-only message.
pub(crate) async fn are_in_use(database: &Database<Postgres>) -> Result<bool> {
    database.exists("has_emitted", &[]).await
}

/// Counts the messages that are passed over, and logs fewer and fewer of them.
#[derive(Default)]
pub(crate) struct Forgeries(u64);

impl Forgeries {
    pub(crate) fn note(&mut self, origin: Origin) {
        self.0 += 1;
        metrics::counter!("outbox_forged_total").increment(1);
        if self.0.is_power_of_two() {
            tracing::error!(
                transaction = origin.xid,
                so_far = self.0,
                "a message in the log is forged or malformed, and is passed over"
            );
        }
    }
}
