use std::panic::{AssertUnwindSafe, catch_unwind};

use rdkafka::message::{Headers, Message};
use txoutbox_core::{Bytes, Event, Result};

/// The event in a consumed message.
///
/// Its id is the `event-id` header, else `fallback_id`, else Debezium's `id` header. Text that is
/// not UTF-8 has its bad bytes replaced, and a header with such a name is left out.
pub fn event_from(message: &impl Message, fallback_id: Option<&str>) -> Result<Event> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut headers = Vec::new();
    for (all, position) in
        message.headers().iter().flat_map(|&all| (0..all.count()).map(move |position| (all, position)))
    {
        // rdkafka panics on a name that is not UTF-8.
        let header = catch_unwind(AssertUnwindSafe(|| all.try_get(position))).ok().flatten();
        headers.extend(header.map(|header| (header.key.to_owned(), text(header.value.unwrap_or_default()))));
    }
    let debezium_id = headers.iter().find(|(name, _)| name == "id").map(|(_, id)| id.clone());
    let mut event = Event::from_wire(message.topic(), headers, fallback_id.or(debezium_id.as_deref()))?;
    if let Some(key) = message.key() {
        event = event.with_key(text(key));
    }
    Ok(match message.payload() {
        Some(payload) => event.with_payload(Bytes::copy_from_slice(payload)),
        None => event,
    })
}
