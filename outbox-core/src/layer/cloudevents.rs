use async_trait::async_trait;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::Layer;
use crate::{Error, ErrorKind, Event, PublishError, Result};

const KAFKA: &str = "ce_";
const OTHERS: &str = "ce-";
/// AMQP's binding has two spellings. Like Kafka's, it encodes nothing.
const UNENCODED: [&str; 3] = [KAFKA, "cloudEvents_", "cloudEvents:"];
/// What the HTTP binding has percent-encoded, beside all that is not ASCII.
const RESERVED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');

/// A [`Layer`] that makes each event a CloudEvent 1.0 in binary mode. The payload and the other headers stay.
///
/// `id` is the event id, `type` the event type or else the topic, `partitionkey` the key, and `time` the enqueue.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::layer::CloudEvents;
/// use txoutbox::memory::MemoryPublisher;
/// use txoutbox::{Event, Layered, Publisher};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let broker = MemoryPublisher::new();
/// let publisher = Layered::new(broker.clone()).layer(CloudEvents::kafka("/shop")?);
/// publisher.publish(&Event::new("1", "orders").with_event_type("OrderPaid")).await?;
/// assert_eq!(broker.events()[0].header("ce_type"), Some("OrderPaid"));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct CloudEvents {
    source: String,
    prefix: &'static str,
    encodes: bool,
    names_the_content_type: bool,
}

impl CloudEvents {
    /// Uses Kafka's binding. `source` is a URI reference, such as `/shop` or `https://shop.example.com`.
    pub fn kafka(source: &str) -> Result<Self> {
        Ok(Self { prefix: KAFKA, encodes: false, ..Self::http(source)? })
    }

    /// Uses HTTP's binding.
    pub fn http(source: &str) -> Result<Self> {
        if source.is_empty()
            || !source.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"<>\\^`{|}".contains(&byte))
        {
            return Err(Error::new(
                ErrorKind::Config,
                "the source of CloudEvents must be a URI reference, such as /shop",
            ));
        }
        Ok(Self { source: source.to_owned(), prefix: OTHERS, encodes: true, names_the_content_type: false })
    }

    /// Uses NATS's binding.
    pub fn nats(source: &str) -> Result<Self> {
        Ok(Self { names_the_content_type: true, ..Self::http(source)? })
    }

    /// Uses the binding for RabbitMQ.
    pub fn rabbitmq(source: &str) -> Result<Self> {
        Ok(Self { encodes: false, ..Self::http(source)? })
    }

    /// An attribute, such as `source` or `time`, of a CloudEvent that was received in binary mode.
    pub fn attribute(event: &Event, name: &str) -> Option<String> {
        let decoded = |value| percent_decode_str(value).decode_utf8_lossy().into_owned();
        let unencoded = UNENCODED.iter().find_map(|prefix| event.header(&format!("{prefix}{name}")));
        unencoded
            .map(str::to_owned)
            .or_else(|| event.header(&format!("{OTHERS}{name}")).map(decoded))
            .filter(|value| !value.is_empty())
    }

    /// Gives a received CloudEvent its type and its key, where it lacks ours.
    pub fn with_type_and_key(mut event: Event) -> Event {
        let Attributes { r#type, partitionkey, .. } = Attributes::of(&event);
        if let Some(event_type) = r#type.filter(|_| event.event_type().is_none()) {
            event = event.with_event_type(event_type);
        }
        if let Some(key) = partitionkey.filter(|_| event.key().is_none()) {
            event = event.with_key(key);
        }
        event
    }

    /// A layer that gives a CloudEvent from Kafka or RabbitMQ the headers of HTTP's binding, for a consumer that
    /// [forwards](crate::Consumer::forward) to an endpoint.
    pub async fn rebind_to_http(event: Event) -> Result<Option<Event>, PublishError> {
        let is_used = |prefix: &&str| event.header(&format!("{prefix}specversion")).is_some();
        let Some(used) = UNENCODED.into_iter().find(is_used) else { return Ok(Some(event)) };
        let headers = event.headers().iter().map(|(name, value)| match name.split_at_checked(used.len()) {
            Some((prefix, name)) if prefix.eq_ignore_ascii_case(used) => {
                (format!("{OTHERS}{name}"), utf8_percent_encode(value, RESERVED).to_string())
            }
            _ => (name.clone(), value.clone()),
        });
        let headers = headers.collect();
        Ok(Some(event.with_headers(headers)))
    }

    /// Makes an id that tells another producer's CloudEvent from all others. Its `id` alone does so only within its
    /// source.
    pub(crate) fn foreign_id(event: &Event) -> Option<String> {
        let Attributes { source, id, .. } = Attributes::of(event);
        let is_foreign = |id: &String| event.has_fallback_id() || Self::is_one(event) && id != event.id();
        Some(format!("{} {}", source?, id.filter(is_foreign)?))
    }

    /// Whether it has its attributes in its payload.
    pub(crate) fn is_structured(event: &Event) -> bool {
        let media_type = event.header("content-type").and_then(|value| value.split(';').next());
        media_type
            .is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case("application/cloudevents+json"))
    }

    pub(crate) fn is_in_amqps_binding(event: &Event) -> bool {
        UNENCODED[1..].iter().any(|prefix| event.header(&format!("{prefix}specversion")).is_some())
    }

    pub(crate) fn is_attribute(header: &str) -> bool {
        let header = header.to_ascii_lowercase();
        header.starts_with(KAFKA) || header.starts_with(OTHERS)
    }

    pub(crate) fn is_one(event: &Event) -> bool {
        let is_the_version = |name: &String| {
            let is_prefix =
                |start: &str| UNENCODED.iter().chain([&OTHERS]).any(|it| it.eq_ignore_ascii_case(start));
            let parts = name.split_at_checked(name.len().saturating_sub("specversion".len()));
            parts.is_some_and(|(start, end)| end.eq_ignore_ascii_case("specversion") && is_prefix(start))
        };
        event.headers().keys().any(is_the_version)
    }
}

/// The attributes that a consumer needs.
#[derive(Default)]
struct Attributes {
    source: Option<String>,
    id: Option<String>,
    r#type: Option<String>,
    partitionkey: Option<String>,
}

impl Attributes {
    /// From the headers in binary mode, and from the payload in structured mode.
    fn of(event: &Event) -> Self {
        let from = |get: &dyn Fn(&str) -> Option<String>| Self {
            source: get("source"),
            id: get("id"),
            r#type: get("type"),
            partitionkey: get("partitionkey"),
        };
        if CloudEvents::is_one(event) {
            return from(&|name| CloudEvents::attribute(event, name));
        } else if !CloudEvents::is_structured(event) {
            return Self::default();
        }
        let members: serde_json::Value = event.json().unwrap_or_default();
        from(&|name| members[name].as_str().filter(|text| !text.is_empty()).map(str::to_owned))
    }
}

#[async_trait]
impl Layer for CloudEvents {
    async fn apply(&self, event: Event) -> Result<Option<Event>, PublishError> {
        let time = event.enqueued_at().map(crate::time::write);
        let attributes = [
            ("specversion", Some("1.0")),
            ("id", Some(event.id())),
            ("source", Some(&self.source)),
            ("type", event.event_type().filter(|name| !name.is_empty()).or(Some(event.topic()))),
            ("partitionkey", event.key().filter(|key| !key.is_empty())),
            ("time", time.as_deref()),
            ("datacontenttype", event.header("content-type").filter(|_| self.names_the_content_type)),
        ];
        let headers = attributes.into_iter().filter_map(|(name, value)| {
            let value = if self.encodes {
                utf8_percent_encode(value?, RESERVED).to_string()
            } else {
                value?.to_owned()
            };
            Some((format!("{}{name}", self.prefix), value))
        });
        Ok(Some(headers.fold(event.clone(), |event, (name, value)| event.with_header(name, value))))
    }
}
