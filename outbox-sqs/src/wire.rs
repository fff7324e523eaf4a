//! An event as an SQS message, and back.

use aws_sdk_sqs::types::{
    Message, MessageAttributeValue, MessageSystemAttributeName, SendMessageBatchRequestEntry,
};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use txoutbox_core::consumer::Arrival;
use txoutbox_core::{Error, ErrorKind, Event, PublishError, Result, envelope};

/// The most for one message, and for one batch.
pub(crate) const MAX_BYTES: usize = 1 << 20;
const MAX_ATTRIBUTES: usize = 10;
const BASE64: &str = "base64";
const EMPTY: &str = "empty";
/// SQS takes no empty body.
const PLACEHOLDER: &str = "-";

#[derive(Clone)]
pub(crate) struct Entry {
    pub position: usize,
    pub bytes: usize,
    pub request: SendMessageBatchRequestEntry,
}

fn is_sendable(text: &str) -> bool {
    !text.is_empty()
        && text.chars().all(|c| matches!(c, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..))
}

fn is_attribute_name(name: &str) -> bool {
    let lower = name.to_ascii_lowercase();
    name.len() <= 256
        && !lower.starts_with("aws.")
        && !lower.starts_with("amazon.")
        && name.split('.').all(|part| !part.is_empty() && part.bytes().all(is_name_byte))
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-')
}

/// The text itself where SQS allows it as a group or deduplication id, else its hash.
fn identifier(text: &str) -> String {
    if (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return text.to_owned();
    }
    BASE64_STANDARD.encode(ring::digest::digest(&ring::digest::SHA256, text.as_bytes()))
}

pub(crate) fn entry(position: usize, event: &Event) -> Result<Entry, PublishError> {
    let (queue, fifo) =
        event.topic().strip_suffix(".fifo").map_or((event.topic(), false), |name| (name, true));
    if queue.is_empty() || event.topic().len() > 80 || !queue.bytes().all(is_name_byte) {
        return Err(PublishError::rejected(
            "an SQS queue's name has 1 to 80 letters, digits, '_' and '-', and maybe .fifo",
        ));
    }
    let payload = event.payload().map_or(&[][..], |payload| payload);
    let (body, encoding) = match str::from_utf8(payload) {
        Ok("") => (PLACEHOLDER.to_owned(), Some(EMPTY)),
        Ok(text) if is_sendable(text) => (text.to_owned(), None),
        _ => (BASE64_STANDARD.encode(payload), Some(BASE64)),
    };
    let mut bytes = body.len();
    let mut request = SendMessageBatchRequestEntry::builder().id(position.to_string()).message_body(body);
    let fits = |name: &str, value: &str| is_attribute_name(name) && is_sendable(value);
    for (name, value) in envelope::seal(event, encoding, MAX_ATTRIBUTES, fits) {
        bytes += name.len() + "String".len() + value.len();
        let attribute = MessageAttributeValue::builder().data_type("String").string_value(value).build();
        request = request.message_attributes(name, attribute.map_err(PublishError::rejected)?);
    }
    if bytes > MAX_BYTES {
        return Err(PublishError::rejected(format!(
            "the message takes {bytes} bytes, over SQS's limit of {MAX_BYTES}"
        )));
    }
    if fifo {
        request = request
            .message_group_id(identifier(event.key().unwrap_or(event.id())))
            .message_deduplication_id(identifier(&event.deduplication_id()));
    }
    Ok(Entry { position, bytes, request: request.build().map_err(PublishError::rejected)? })
}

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
    if let Ok(event) = event_from(queue, message, None) {
        return event.into();
    }
    let arrival = event_from(queue, message, message.message_id()).map_or_else(
        |fault| {
            let (id, body) = (message.message_id().unwrap_or_default(), message.body().unwrap_or_default());
            envelope::salvage(queue, received(message), body.to_owned(), id, fault)
        },
        Arrival::from,
    );
    let group = message.attributes().and_then(|all| all.get(&MessageSystemAttributeName::MessageGroupId));
    let group = group.filter(|_| queue.ends_with(".fifo") && arrival.order_key().is_none());
    group.map(String::as_bytes).into_iter().fold(arrival, Arrival::with_key)
}
