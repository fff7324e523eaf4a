//! A message's typed headers and its properties, as text.

use std::borrow::Cow;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, DecimalValue, FieldTable};
use serde_json::Value;
use txoutbox_core::Event;
use txoutbox_core::consumer::text_headers;

pub(crate) const STREAM_OFFSET: &str = "x-stream-offset";
/// The broker adds these to one delivery, so they are no part of the message.
const OF_THE_DELIVERY: [&str; 3] = ["x-acquired-count", "x-delivery-count", STREAM_OFFSET];
/// A null in one of these says that the event has no such thing.
const NEVER_NULL: [&str; 3] = ["event-key", Event::TYPE_HEADER, "outbox-extra"];

/// The headers that the producer sent.
pub(crate) fn sent(properties: &BasicProperties) -> Vec<(String, String)> {
    let all = properties.headers().iter().flat_map(FieldTable::inner);
    let has_message_id = properties.message_id().as_ref().is_some_and(|id| !id.as_str().is_empty());
    text_headers(all.filter_map(|(name, value)| {
        let name = match name.as_str() {
            name if OF_THE_DELIVERY.contains(&name) => return None,
            name if *value == AMQPValue::Void && is_one_of(name, &NEVER_NULL) => return None,
            // Every release must give a message the same id.
            name if has_message_id && is_one_of(name, &[Event::ID_HEADER]) && !can_be_an_id(value) => {
                format!("amqp-{name}")
            }
            name => name.to_owned(),
        };
        Some((name, bytes(value)))
    }))
}

/// Elsewhere `ce-` says that a CloudEvent's attribute is percent-encoded, and Kafka's `ce_` that it is not.
pub(crate) fn with_unencoded_attributes(mut headers: Vec<(String, String)>) -> Vec<(String, String)> {
    if headers.iter().any(|(name, _)| name == "ce-specversion") {
        for (name, _) in headers.iter_mut().filter(|(name, _)| name.starts_with("ce-")) {
            *name = name.replacen('-', "_", 1);
        }
    }
    headers
}

fn is_one_of(name: &str, names: &[&str]) -> bool {
    names.iter().any(|one| one.eq_ignore_ascii_case(name))
}

fn can_be_an_id(value: &AMQPValue) -> bool {
    value.as_long_string().is_some() || integer(value).is_some()
}

/// Adds the properties that `event` does not show yet.
pub(crate) fn with_properties(mut event: Event, properties: &BasicProperties) -> Event {
    if let Some(event_type) = properties.kind().as_ref().filter(|_| event.event_type().is_none()) {
        event = event.with_event_type(event_type.as_str());
    }
    let common = [
        ("content-type", properties.content_type()),
        ("content-encoding", properties.content_encoding()),
        ("correlation-id", properties.correlation_id()),
        ("reply-to", properties.reply_to()),
    ];
    for (name, value) in common {
        let Some(value) = value else { continue };
        event = match event.header(name) {
            None => event.with_header(name, value.as_str()),
            Some(header) if header == value.as_str() => event,
            Some(_) => event.with_header(format!("amqp-{name}"), value.as_str()),
        };
    }
    let other_id = properties.message_id().as_ref().filter(|id| id.as_str() != event.id());
    let other_type = properties.kind().as_ref().filter(|kind| Some(kind.as_str()) != event.event_type());
    let amqps_own = [
        ("amqp-app-id", properties.app_id().as_ref().map(ToString::to_string)),
        ("amqp-cluster-id", properties.cluster_id().as_ref().map(ToString::to_string)),
        ("amqp-expiration", properties.expiration().as_ref().map(ToString::to_string)),
        ("amqp-message-id", other_id.map(ToString::to_string)),
        ("amqp-priority", properties.priority().as_ref().map(ToString::to_string)),
        ("amqp-timestamp", properties.timestamp().as_ref().map(ToString::to_string)),
        ("amqp-type", other_type.map(ToString::to_string)),
        ("amqp-user-id", properties.user_id().as_ref().map(ToString::to_string)),
    ];
    for (name, value) in amqps_own {
        if let Some(value) = value.filter(|_| event.header(name).is_none()) {
            event = event.with_header(name, value);
        }
    }
    event
}

pub(crate) fn integer(value: &AMQPValue) -> Option<i64> {
    Some(match *value {
        AMQPValue::ShortShortInt(number) => number.into(),
        AMQPValue::ShortShortUInt(number) => number.into(),
        AMQPValue::ShortInt(number) => number.into(),
        AMQPValue::ShortUInt(number) => number.into(),
        AMQPValue::LongInt(number) => number.into(),
        AMQPValue::LongUInt(number) => number.into(),
        AMQPValue::LongLongInt(number) => number,
        _ => return None,
    })
}

/// A table or an array becomes JSON.
pub(crate) fn bytes(value: &AMQPValue) -> Cow<'_, [u8]> {
    let text = match value {
        AMQPValue::LongString(text) => return text.as_bytes().into(),
        AMQPValue::ShortString(text) => return text.as_str().as_bytes().into(),
        AMQPValue::ByteArray(bytes) => return bytes.as_slice().into(),
        AMQPValue::Void => String::new(),
        AMQPValue::Float(number) => number.to_string(),
        AMQPValue::Double(number) => number.to_string(),
        AMQPValue::DecimalValue(decimal) => decimal_text(*decimal),
        AMQPValue::Timestamp(seconds) => time_text(*seconds),
        _ => json(value).to_string(),
    };
    text.into_bytes().into()
}

fn json(value: &AMQPValue) -> Value {
    if let Some(number) = integer(value) {
        return number.into();
    }
    match value {
        AMQPValue::Void => Value::Null,
        AMQPValue::Boolean(truth) => (*truth).into(),
        AMQPValue::Float(number) if number.is_finite() => (*number).into(),
        AMQPValue::Double(number) if number.is_finite() => (*number).into(),
        AMQPValue::FieldArray(array) => array.as_slice().iter().map(json).collect(),
        AMQPValue::FieldTable(table) => {
            table.inner().iter().map(|(name, value)| (name.as_str(), json(value))).collect()
        }
        _ => {
            let bytes = bytes(value);
            str::from_utf8(&bytes).map_or_else(|_| Value::from(&*bytes), Value::from)
        }
    }
}

fn decimal_text(DecimalValue { scale, value }: DecimalValue) -> String {
    let scale = usize::from(scale);
    let mut digits = format!("{value:0width$}", width = scale + 1);
    if scale > 0 {
        digits.insert(digits.len() - scale, '.');
    }
    digits
}

/// RFC 3339, as a CloudEvent's `time` must be. Some producers count milliseconds, and that number stays as it is.
fn time_text(seconds: u64) -> String {
    let time = i64::try_from(seconds).ok().and_then(|seconds| jiff::Timestamp::from_second(seconds).ok());
    time.map_or_else(|| seconds.to_string(), |time| time.to_string())
}
