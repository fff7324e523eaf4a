//! An event as an AMQP message, and back.

use bytes::Bytes;
use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use txoutbox_core::consumer::Arrival;
use txoutbox_core::{BoxError, Event, PublishError, Result, envelope};

use crate::headers::{self, STREAM_OFFSET};

const PERSISTENT: u8 = 2;
/// Room in the header frame for everything but the headers.
const OTHER_PROPERTIES_BYTES: usize = 1536;

/// Headers that do not fit one frame would close the connection, and fail every other message.
pub(crate) fn properties(event: &Event, frame_bytes: usize) -> Result<BasicProperties, PublishError> {
    let short = |text: &str| ShortString::try_new(text).map_err(PublishError::rejected);
    // The broker reads `CC` and `BCC` as more routes.
    let fits = |name: &str, _: &str| (1..=255).contains(&name.len()) && !matches!(name, "CC" | "BCC");
    let mut headers = FieldTable::default();
    let mut bytes = OTHER_PROPERTIES_BYTES;
    for (name, value) in envelope::seal(event, None, usize::MAX, fits) {
        bytes += name.len() + value.len() + 6;
        headers.insert(short(&name)?, AMQPValue::LongString(value.into()));
    }
    if bytes > frame_bytes {
        return Err(PublishError::too_large(format!(
            "the headers are over RabbitMQ's frame_max of {frame_bytes} bytes"
        )));
    }
    let mut properties = BasicProperties::default()
        .with_delivery_mode(PERSISTENT)
        .with_message_id(short(event.id())?)
        .with_headers(headers);
    if let Some(Ok(event_type)) = event.event_type().map(short) {
        properties = properties.with_type(event_type);
    }
    if let Some(Ok(content_type)) = event.header("content-type").map(short) {
        properties = properties.with_content_type(content_type);
    }
    if let Some(Ok(encoding)) = event.header("content-encoding").map(short) {
        properties = properties.with_content_encoding(encoding);
    }
    if let Some(Ok(correlation_id)) = event.header("correlation-id").map(short) {
        properties = properties.with_correlation_id(correlation_id);
    }
    Ok(properties)
}

/// The event in a delivery. Its topic is the routing key, and its id is the `event-id` header, else
/// `fallback_id`, else the message id. Typed headers and the properties become text.
pub fn event_from(delivery: &Delivery, fallback_id: Option<&str>) -> Result<Event> {
    let properties = &delivery.properties;
    let message_id = properties.message_id().as_ref().map(ShortString::as_str);
    let event = envelope::open_with_body(
        delivery.routing_key.as_str(),
        headers::sent(properties),
        delivery.data.clone(),
        fallback_id.or(message_id),
    )?;
    Ok(headers::with_properties(event, properties))
}

/// A stream's message has its offset in a header.
pub(crate) fn offset(delivery: &Delivery) -> Result<u64, BoxError> {
    let header = delivery.properties.headers().as_ref().and_then(|all| all.inner().get(STREAM_OFFSET));
    Ok(header.and_then(headers::integer).ok_or("the broker gave a stream's message no offset")?.try_into()?)
}

/// A queue has no positions, so a message with no id has none.
pub(crate) fn queue_arrival(queue: &str, delivery: Delivery) -> Arrival {
    let id = message_id(&delivery).unwrap_or_else(Arrival::no_id);
    arrival(queue, delivery, &id)
}

pub(crate) fn stream_arrival(queue: &str, stream: &str, offset: u64, delivery: Delivery) -> Arrival {
    if let Some(id) = message_id(&delivery) {
        return arrival(queue, delivery, &id);
    }
    let properties = &delivery.properties;
    let key = properties.headers().as_ref().and_then(|all| all.inner().get("event-key"));
    let contents = [
        delivery.routing_key.as_str().as_bytes(),
        &key.map(headers::bytes).unwrap_or_default(),
        &properties.timestamp().unwrap_or_default().to_be_bytes(),
        properties.correlation_id().as_ref().map_or("", ShortString::as_str).as_bytes(),
        &delivery.data,
    ];
    let id = Arrival::derived_id(&format!("{stream}/{offset}"), &contents);
    let arrival = arrival(queue, delivery, &id);
    if arrival.event().id() == id { arrival.with_unique_id() } else { arrival }
}

fn message_id(delivery: &Delivery) -> Option<String> {
    delivery.properties.message_id().as_ref().map(ShortString::to_string).filter(|id| !id.is_empty())
}

fn arrival(queue: &str, delivery: Delivery, fallback_id: &str) -> Arrival {
    let Delivery { routing_key, properties, data, .. } = delivery;
    let topic = Some(routing_key.as_str()).filter(|key| !key.is_empty()).unwrap_or(queue);
    let body = Bytes::from(data);
    let sent = || headers::with_unencoded_attributes(headers::sent(&properties));
    match envelope::open_with_body(topic, sent(), body.clone(), Some(fallback_id)) {
        Ok(event) => headers::with_properties(event, &properties).into(),
        Err(fault) => {
            let reason = fault.to_string();
            let salvaged = envelope::salvage(topic, sent(), body, fallback_id, fault);
            Arrival::from(headers::with_properties(salvaged.event().clone(), &properties)).unreadable(reason)
        }
    }
}
