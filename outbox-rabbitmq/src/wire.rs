//! An event as an AMQP message, and back.

use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use txoutbox_core::consumer::Arrival;
use txoutbox_core::{Event, PublishError, Result, envelope};

const PERSISTENT: u8 = 2;
/// Room in the header frame for everything but the headers.
const OTHER_PROPERTIES_BYTES: usize = 1024;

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
        return Err(PublishError::rejected(format!(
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
    Ok(properties)
}

/// The event in a delivery. Its topic is the routing key, and its id is the `event-id` header, else
/// `fallback_id`, else the message id. Headers that are not text are left out.
pub fn event_from(delivery: &Delivery, fallback_id: Option<&str>) -> Result<Event> {
    let message_id = delivery.properties.message_id().as_ref().map(ShortString::as_str);
    envelope::open_with_body(
        delivery.routing_key.as_str(),
        received(delivery, text),
        delivery.data.clone(),
        fallback_id.or(message_id),
    )
}

fn received(
    delivery: &Delivery,
    read: fn(&str, &AMQPValue) -> Option<String>,
) -> impl Iterator<Item = (String, String)> {
    let all = delivery.properties.headers().iter().flat_map(FieldTable::inner);
    all.filter_map(move |(name, value)| Some((name.to_string(), read(name.as_str(), value)?)))
}

fn text(_name: &str, value: &AMQPValue) -> Option<String> {
    value.as_long_string().map(|text| String::from_utf8_lossy(text.as_bytes()).into_owned())
}

/// Another producer's id or key may be a number. The broker's own counters, such as `x-delivery-count`, are left out.
fn text_or_integer(name: &str, value: &AMQPValue) -> Option<String> {
    let integer: i64 = match *value {
        _ if name.starts_with("x-") => return text(name, value),
        AMQPValue::ShortShortInt(number) => number.into(),
        AMQPValue::ShortShortUInt(number) => number.into(),
        AMQPValue::ShortInt(number) => number.into(),
        AMQPValue::ShortUInt(number) => number.into(),
        AMQPValue::LongInt(number) => number.into(),
        AMQPValue::LongUInt(number) => number.into(),
        AMQPValue::LongLongInt(number) => number,
        _ => return text(name, value),
    };
    Some(integer.to_string())
}

/// A queue has no positions, so a message with no id has none.
pub(crate) fn arrival(queue: &str, delivery: &Delivery) -> Arrival {
    let topic = Some(delivery.routing_key.as_str()).filter(|key| !key.is_empty()).unwrap_or(queue);
    let id = delivery.properties.message_id().as_ref().map(ShortString::to_string);
    let id = id.filter(|id| !id.is_empty()).unwrap_or_else(Arrival::no_id);
    // Elsewhere `ce-` says that a CloudEvent's attribute is percent-encoded, and Kafka's `ce_` that it is not.
    let is_cloud_event = received(delivery, text).any(|(name, _)| name == "ce-specversion");
    let renamed = |name: String| {
        name.strip_prefix("ce-").filter(|_| is_cloud_event).map(|rest| format!("ce_{rest}")).unwrap_or(name)
    };
    let headers = || received(delivery, text_or_integer).map(|(name, value)| (renamed(name), value));
    let mut event = match envelope::open_with_body(topic, headers(), delivery.data.clone(), Some(&id)) {
        Ok(event) => event,
        Err(fault) => return envelope::salvage(topic, headers(), delivery.data.clone(), &id, fault),
    };
    // Other producers say these in AMQP's own properties.
    if let Some(event_type) = delivery.properties.kind().as_ref().filter(|_| event.event_type().is_none()) {
        event = event.with_event_type(event_type.as_str());
    }
    if let Some(content_type) =
        delivery.properties.content_type().as_ref().filter(|_| event.header("content-type").is_none())
    {
        event = event.with_header("content-type", content_type.as_str());
    }
    event.into()
}
