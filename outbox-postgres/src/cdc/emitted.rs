//! Log-only messages, as the function `outbox_emit` of the second migration writes them.

use ring::digest::{Context, SHA256};
use txoutbox_core::{Bytes, Event, Result, Uuid};
use txoutbox_sql::database::Database;
use txoutbox_sql::operations::parse_headers;
use txoutbox_sql::record::Record;

use super::logged::{Logged, Origin};
use crate::Postgres;

const SIGNATURE_BYTES: usize = 16;

#[derive(Default)]
pub(super) struct Signing {
    /// The slot's name.
    pub prefix: String,
    /// `None` before the schema has one.
    pub secret: Option<Vec<u8>>,
    /// Whether the slot has had a log-only message.
    pub in_use: bool,
    /// The log's position before it was read. An earlier commit cannot have a later secret.
    pub read_at: u64,
}

impl Signing {
    pub(super) async fn read(database: &Database<Postgres>, slot: &str) -> Result<Self> {
        let decode = |record: &mut Record| Ok((record.get("secret")?, record.get::<bool>("in_use")?));
        let read_at = database.value("log_position", &[]).await?;
        let has_one = database.exists("has_signing", &[]).await?;
        let found = if has_one { database.select("signing", &[], decode).await?.pop() } else { None };
        let (secret, in_use) = found.unzip();
        Ok(Self { prefix: slot.to_owned(), secret, in_use: in_use == Some(true), read_at })
    }

    /// `None` for a message that is forged or malformed.
    pub(super) fn open(&self, content: &[u8], origin: Origin) -> Option<Logged> {
        let (signature, message) = content.split_at_checked(SIGNATURE_BYTES)?;
        // Half of the digest is left out, so it cannot be extended. Nobody can time the comparison.
        let mut digest = Context::new(&SHA256);
        [self.secret.as_deref()?, &origin.xid.to_be_bytes(), message]
            .iter()
            .for_each(|part| digest.update(part));
        if !digest.finish().as_ref().starts_with(signature) {
            return None;
        }
        let (event_id, rest) = message.split_first_chunk()?;
        let mut parts = rest.splitn(2, |&byte| byte == 0);
        let (topic, key, order_key, event_type, headers): (
            String,
            Option<String>,
            _,
            Option<String>,
            Option<String>,
        ) = serde_json::from_slice(parts.next()?).ok()?;
        let mut event =
            Event::new(Uuid::from_bytes(*event_id).to_string(), topic).with_enqueued_at(origin.committed());
        event = key.into_iter().fold(event, Event::with_key);
        event = event_type.into_iter().fold(event, Event::with_event_type);
        event = parts.next().map(Bytes::copy_from_slice).into_iter().fold(event, Event::with_payload);
        if let Some(json) = headers {
            event = event.with_headers(parse_headers(json.as_bytes()).ok()?);
        }
        // The table could not hold a NUL, and then this could never be parked.
        let texts =
            [Some(event.topic()), event.key(), event.event_type(), Option::<String>::as_deref(&order_key)];
        let texts = texts
            .into_iter()
            .flatten()
            .chain(event.headers().iter().flat_map(|(name, value)| [&**name, value]));
        let is_storable = !{ texts }.any(|text| text.contains('\0'));
        is_storable.then_some(Logged { origin, id: None, event, order_key, deliver_at: None, defect: None })
    }
}
