//! An SQS message as an event.

use aws_sdk_sqs::types::{Message, MessageSystemAttributeName};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use txoutbox_aws::{BASE64, EMPTY};
use txoutbox_core::consumer::Arrival;
use txoutbox_core::{Error, ErrorKind, Event, Result, envelope};

/// The event in a message from `queue`, which was received with `message_attribute_names("All")`.
///
/// Its id is the `event-id` attribute, else `fallback_id`. SQS's own message id is not used, because
/// it differs each time that an event is sent.
pub fn event_from(queue: &str, message: &Message, fallback_id: Option<&str>) -> Result<Event> {
    let (event, encoding) = envelope::open(queue, received(message), fallback_id)?;
    let body = message.body().unwrap_or_default();
    let damaged = |_| Error::new(ErrorKind::InvalidInput, "the body is marked as base64, and is not");
    Ok(match encoding.as_deref() {
        Some(envelope::TOMBSTONE) => event,
        Some(EMPTY) => event.with_payload(""),
        Some(BASE64) => event.with_payload(BASE64_STANDARD.decode(body).map_err(damaged)?),
        _ => event.with_payload(body.to_owned()),
    })
}

fn received(message: &Message) -> impl Iterator<Item = (String, String)> {
    let attributes = message.message_attributes().into_iter().flatten();
    attributes.filter_map(|(name, value)| Some((name.clone(), value.string_value()?.to_owned())))
}

/// Another producer's message has SQS's id, and its FIFO group as its key.
pub(crate) fn arrival(queue: &str, message: &Message) -> Arrival {
    let is_fifo = queue.ends_with(".fifo");
    let inner = crate::notification::unwrapped(message);
    let (queue, message) = inner.as_ref().map_or((queue, message), |(topic, inner)| (topic, inner));
    if let Ok(event) = event_from(queue, message, None) {
        return event.into();
    }
    let arrival = event_from(queue, message, message.message_id()).map_or_else(
        |fault| {
            let id = message.message_id().unwrap_or_default();
            let body = message.body().unwrap_or_default();
            envelope::salvage(queue, received(message), body.to_owned(), id, fault)
        },
        Arrival::from,
    );
    let group = message.attributes().and_then(|all| all.get(&MessageSystemAttributeName::MessageGroupId));
    let group = group.filter(|_| is_fifo && arrival.order_key().is_none());
    match group {
        Some(group) => arrival.with_key(group.as_bytes()),
        None => arrival,
    }
}
