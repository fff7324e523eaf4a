//! An SQS message as an event.

use std::collections::BTreeMap;
use std::time::Duration;

use aws_sdk_sqs::types::{Message, MessageSystemAttributeName};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use txoutbox_aws::{BASE64, EMPTY, Entry};
use txoutbox_core::consumer::{Arrival, text_headers};
use txoutbox_core::{Error, ErrorKind, Event, Result, Uuid, envelope};

/// The header that has the type of each attribute that is no plain `String`.
const TYPES: &str = "sqs-attribute-types";
/// What a producer can say of a message beside its attributes.
pub(crate) const SYSTEM_ATTRIBUTES: [MessageSystemAttributeName; 3] = [
    MessageSystemAttributeName::MessageGroupId,
    MessageSystemAttributeName::MessageDeduplicationId,
    MessageSystemAttributeName::AwsTraceHeader,
];
/// When a message was sent and when it was first received, in milliseconds by SQS's clock.
pub(crate) const TIMES: [MessageSystemAttributeName; 2] =
    [MessageSystemAttributeName::SentTimestamp, MessageSystemAttributeName::ApproximateFirstReceiveTimestamp];

/// How long a message was in its queue before it was first received.
pub(crate) fn wait(message: &Message) -> Option<Duration> {
    let [sent, received] = TIMES.map(|name| message.attributes()?.get(&name)?.parse::<u64>().ok());
    Some(Duration::from_millis(received?.saturating_sub(sent?)))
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

fn received(message: &Message) -> Vec<(String, String)> {
    let attributes = BTreeMap::from_iter(message.message_attributes().into_iter().flatten());
    let mut headers = text_headers(attributes.iter().map(|(&name, value)| match value.string_value() {
        Some(text) => (name.clone(), text.as_bytes()),
        None => {
            // Every release must give a message the same id, and so none is taken from bytes.
            let prefix = if name.eq_ignore_ascii_case(Event::ID_HEADER) { "sqs-" } else { "" };
            (format!("{prefix}{name}"), value.binary_value().map_or(&[][..], AsRef::as_ref))
        }
    }));
    let types = attributes.iter().map(|(name, value)| (name, value.data_type()));
    let types = BTreeMap::from_iter(types.filter(|&(_, data_type)| data_type != "String"));
    if !types.is_empty() {
        headers.push((TYPES.to_owned(), serde_json::json!(types).to_string()));
    }
    headers
}

/// A message with no `event-id` has SQS's id, and one with no `event-key` has its FIFO group as its key.
pub(crate) fn arrival(queue: &str, message: &Message) -> Arrival {
    let is_fifo = queue.ends_with(".fifo");
    let inner = crate::notification::unwrapped(message);
    let (queue, message) = inner.as_ref().map_or((queue, message), |(topic, inner)| (topic, inner));
    let brokers_id = message.message_id().unwrap_or_default();
    let (mut event, fault) = match event_from(queue, message, Some(brokers_id)) {
        Ok(event) => (event, None),
        Err(fault) => {
            let reason = fault.to_string();
            let body = message.body().unwrap_or_default().to_owned();
            (
                envelope::salvage(queue, received(message), body, brokers_id, fault).event().clone(),
                Some(reason),
            )
        }
    };
    let has_brokers_id = event.id() == brokers_id;
    let [group, deduplication_id, trace] = SYSTEM_ATTRIBUTES.map(|name| message.attributes()?.get(&name));
    // Our publisher makes the group and the deduplication id from the event, so they say nothing new.
    let is_ours =
        !has_brokers_id && Uuid::try_parse(event.id()).is_ok() && group == Some(&Entry::group_of(&event));
    let mut group = group.filter(|_| !is_ours);
    if is_fifo
        && event.key().is_none()
        && let Some(group) = group.take()
    {
        event = event.with_key(group);
    }
    let deduplication_id = deduplication_id.filter(|_| !is_ours);
    for (name, value) in
        [("sqs-group-id", group), ("sqs-deduplication-id", deduplication_id), ("x-amzn-trace-id", trace)]
    {
        if let Some(value) = value.filter(|_| event.header(name).is_none()) {
            event = event.with_header(name, value);
        }
    }
    let mut arrival = Arrival::from(event);
    if has_brokers_id {
        arrival = arrival.with_unique_id();
    }
    match fault {
        Some(reason) => arrival.unreadable(reason),
        None => arrival,
    }
}
