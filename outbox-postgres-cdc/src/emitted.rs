//! Log-only messages, as the function `outbox_emit` of the second migration writes them.
//!
//! Any role can write to the log, so each is signed. The secret can change at any time, so a signature is checked
//! against secrets that were read after the message's commit.

use std::time::{Duration, Instant};

use ring::digest::{Context, SHA256};
use txoutbox_core::{Bytes, Event, Result, Uuid, metrics};
use txoutbox_postgres::Postgres;
use txoutbox_sql::database::Database;
use txoutbox_sql::operations::parse_headers;
use txoutbox_sql::record::Record;

use crate::error::fatal;
use crate::logged::{Logged, Origin, Signed};
use crate::table::Snapshot;

const SNAPSHOT_LASTS: Duration = Duration::from_secs(1);

/// `None` for a message that is malformed.
pub(crate) fn parse(content: &[u8], position: u64, origin: Origin) -> Option<Logged> {
    let (&signature, message) = content.split_first_chunk()?;
    let message = Bytes::copy_from_slice(message);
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
        event = event.with_payload(message.slice_ref(payload));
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
    let unchecked = Some(Signed { signature, message, position });
    Some(Logged { origin, id: None, event, order_key, deliver_at: None, defect: None, unchecked })
}

/// Whether the slot has had a log-only message.
pub(crate) async fn are_in_use(database: &Database<Postgres>) -> Result<bool> {
    database.exists("has_emitted", &[]).await
}

struct Secret {
    bytes: Vec<u8>,
    /// A former secret signed up to this position in the log.
    retired_at: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Secrets {
    known: Vec<Secret>,
    /// The commits that were visible before they were read, and when that was.
    read_after: Option<(Snapshot, Instant)>,
}

impl Secrets {
    pub(crate) fn were_read_after(&self, origin: Origin) -> bool {
        self.read_after.as_ref().is_some_and(|(snapshot, _)| snapshot.shows(origin.xid))
    }

    /// Transaction ids wrap around, so an old snapshot can seem to show a new commit.
    pub(crate) fn forget_an_old_snapshot(&mut self) {
        self.read_after.take_if(|(_, read_at)| read_at.elapsed() > SNAPSHOT_LASTS);
    }

    /// `earlier` is a snapshot that was taken before this call.
    pub(crate) async fn refresh(&mut self, database: &Database<Postgres>, earlier: &Snapshot) -> Result<()> {
        self.read_after = None;
        let decode = |record: &mut Record| {
            Ok(Secret { bytes: record.get("secret")?, retired_at: record.get("retired_at")? })
        };
        self.known = database.select("secrets", &[], decode).await?;
        // Every message would pass for forged.
        if self.known.is_empty() {
            return Err(fatal(format!(
                "this role sees no secret in {}, so log-only messages cannot be checked; exempt it from that \
                 table's row-level security, or if the table is empty, insert DEFAULT VALUES",
                database.name("_signing")
            )));
        }
        self.read_after = Some((earlier.clone(), Instant::now()));
        Ok(())
    }

    pub(crate) fn have_signed(&self, signed: &Signed, origin: Origin) -> bool {
        let in_force =
            |secret: &&Secret| secret.retired_at.is_none_or(|retired_at| signed.position <= retired_at);
        self.known.iter().filter(in_force).any(|secret| {
            // Half of the digest is left out, so it cannot be extended. Nobody can time the comparison.
            let mut digest = Context::new(&SHA256);
            digest.update(&secret.bytes);
            digest.update(&origin.xid.to_be_bytes());
            digest.update(&signed.message);
            digest.finish().as_ref().starts_with(&signed.signature)
        })
    }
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
