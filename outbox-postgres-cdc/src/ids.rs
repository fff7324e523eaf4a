//! Digests that must come out the same from the log, in Rust, and from a table, in `cdc.sql`.

use ring::digest::{Context, SHA256};
use txoutbox_core::{Event, Uuid};

fn digest(parts: [&[u8]; 3]) -> Uuid {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(part);
        context.update(b" ");
    }
    context.finish().as_ref().first_chunk().copied().map(Uuid::from_bytes).unwrap_or_default()
}

/// The event id of a source table's row that has none. A row can be both copied and in the log, and
/// then consumers must know it for a repeat. The transaction is in it because primary keys can be reused.
pub(crate) fn derived(xid: u32, primary_key: &[u8], payload: &[u8]) -> Uuid {
    digest([xid.to_string().as_bytes(), primary_key, payload])
}

/// Tells a repeat of a message from another message under the same event id.
pub(crate) fn contents(event: &Event) -> String {
    let payload = event.payload().map_or(&[][..], |payload| payload);
    digest([event.topic().as_bytes(), event.key().unwrap_or_default().as_bytes(), payload]).to_string()
}
