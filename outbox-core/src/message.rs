use std::fmt;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::Serialize;
use uuid::Uuid;

use crate::store::{Delivery, NewRow};
use crate::{Error, Event, Kind, Result, cause, kind, limits, time, trace};

/// What a service enqueues. It reaches publishers and consumers as an [`Event`].
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::Message;
///
/// let paid = Message::json("orders", &serde_json::json!({ "order_id": 42 }))?
///     .key("order-42")
///     .event_type("OrderPaid");
/// # Ok::<(), txoutbox::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Message {
    /// The event's id stays empty until enqueue, so that a clone is a new message.
    event: Event,
    event_id: Option<Uuid>,
    order_key: Option<String>,
    delivery: Option<Delivery>,
    cause: Option<Event>,
}

impl Message {
    /// A message whose payload is delivered byte for byte.
    pub fn new(topic: impl Into<String>, payload: impl Into<Bytes>) -> Self {
        Self::tombstone(topic).edit(|event| event.with_payload(payload))
    }

    /// A message with a JSON payload, and the `content-type` to match.
    pub fn json<T: Serialize + ?Sized>(topic: impl Into<String>, value: &T) -> Result<Self> {
        let payload = serde_json::to_vec(value).map_err(unwritable)?;
        Ok(Self::new(topic, payload).header("content-type", "application/json"))
    }

    /// A typed event as JSON, with its topic, type and key.
    pub fn of<K: Kind + Serialize>(event: &K) -> Result<Self> {
        let message =
            Self::json(K::TOPIC, &kind::payload(event).map_err(unwritable)?)?.event_type(event.event_type());
        Ok(match event.key() {
            Some(key) => message.key(key),
            None => message,
        })
    }

    /// A message with no payload, which on a compacted Kafka topic deletes its key.
    pub fn tombstone(topic: impl Into<String>) -> Self {
        Self { event: Event::new("", topic), event_id: None, order_key: None, delivery: None, cause: None }
    }

    /// Sets the broker's key. Messages of one key are published in enqueue order.
    pub fn key(self, key: impl Into<String>) -> Self {
        self.edit(|event| event.with_key(key))
    }

    /// Like [`key`](Self::key), for any bytes. Kafka gets them as they are. Everywhere else the key is their hex
    /// digits, so they can be 127 at most.
    pub fn binary_key(self, key: impl AsRef<[u8]>) -> Self {
        let digits = const_hex::encode(key);
        self.header(Event::BINARY_KEY_HEADER, &digits).key(digits)
    }

    /// Chooses Kafka's partition, in place of the key's. Consumers see a key's order only within one.
    pub fn partition(self, partition: u16) -> Self {
        self.header(Event::PARTITION_HEADER, partition.to_string())
    }

    /// Orders the message by this key instead of the broker's.
    pub fn order_key(mut self, key: impl Into<String>) -> Self {
        self.order_key = Some(key.into());
        self
    }

    /// Chooses the event id, which is otherwise a new UUID of version 7, or in a handler is derived from its event.
    pub fn event_id(mut self, id: Uuid) -> Self {
        self.event_id = Some(id);
        self
    }

    /// Tells consumers what kind of event this is.
    pub fn event_type(self, event_type: impl Into<String>) -> Self {
        self.edit(|event| event.with_event_type(event_type))
    }

    /// Sets a header, replacing one whose name differs at most in letter case.
    pub fn header(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.edit(|event| event.with_header(name, value))
    }

    /// Publishes no earlier than `time`, by the database's clock. Delayed messages are unordered.
    pub fn deliver_at(mut self, time: impl Into<SystemTime>) -> Self {
        self.delivery = Some(Delivery::At(time.into()));
        self
    }

    /// Publishes no earlier than `delay` after the enqueue. Delayed messages are unordered.
    pub fn deliver_after(mut self, delay: Duration) -> Self {
        self.delivery = Some(Delivery::After(delay));
        self
    }

    /// The message is not sent after `time`, and our consumer does not handle it after that. It is then dead as expired,
    /// and does not hold its key. Each end goes by its own [clock](crate::now).
    pub fn expires_at(self, time: impl Into<SystemTime>) -> Self {
        self.header(Event::EXPIRY_HEADER, time::write(time.into()))
    }

    /// Names the event that this message follows from, and takes its [correlation id](Event::correlation_id). A handler
    /// of one event need not. A handler of batches must, for its messages to get derived ids.
    pub fn caused_by(mut self, event: &Event) -> Self {
        self.cause = Some(event.clone());
        self
    }

    /// Checks the [`limits`], assigns the event id and captures the trace. An adapter's enqueue
    /// calls this, and inserts the result.
    pub fn into_row(self) -> Result<NewRow> {
        let (event, derived_id) = cause::attribute(self.event, self.cause);
        let event_id = self.event_id.or(derived_id).unwrap_or_else(Uuid::now_v7);
        let event = trace::capture(event.with_id(event_id.to_string()));
        event.check_limits().map_err(Error::invalid)?;
        if let Some(key) = &self.order_key {
            limits::check_text("order key", key.as_bytes()).map_err(Error::invalid)?;
        }
        let delivery = self.delivery.map(Delivery::checked).transpose()?;
        Ok(NewRow {
            event_id,
            id_was_chosen: self.event_id.or(derived_id).is_some(),
            id_was_derived: self.event_id.is_none() && derived_id.is_some(),
            event,
            order_key: self.order_key,
            delivery,
        })
    }

    fn edit(mut self, edit: impl FnOnce(Event) -> Event) -> Self {
        self.event = edit(self.event);
        self
    }
}

fn unwritable(cause: serde_json::Error) -> Error {
    Error::invalid("the payload cannot be written as JSON").with_source(cause)
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("topic", &self.event.topic())
            .field("event_id", &self.event_id)
            .field("event_type", &self.event.event_type())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn each_limit_admits_its_size_and_refuses_one_more() {
        let text = |bytes| "k".repeat(bytes);
        let plain = || Message::new("t", "");
        type Build<'a> = &'a dyn Fn(usize) -> Message;
        let cases: [(&str, usize, Build<'_>); 7] = [
            ("topic", limits::TEXT_BYTES, &|n| Message::new(text(n), "")),
            ("key", limits::TEXT_BYTES, &|n| plain().key(text(n))),
            ("order key", limits::TEXT_BYTES, &|n| plain().order_key(text(n))),
            ("event type", limits::TEXT_BYTES, &|n| plain().event_type(text(n))),
            ("payload", limits::PAYLOAD_BYTES, &|n| Message::new("t", text(n))),
            ("headers", limits::HEADER_BYTES, &|n| plain().header("h", text(n - 1))),
            ("headers", limits::HEADER_COUNT, &|n| {
                (0..n).fold(plain(), |message, i| message.header(i.to_string(), ""))
            }),
        ];
        for (what, limit, build) in cases {
            build(limit).into_row().unwrap();
            let error = build(limit + 1).into_row().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            let text = error.to_string();
            assert!(text.contains(what) && text.contains(&limit.to_string()), "{text}");
        }
    }

    #[test]
    fn what_a_database_cannot_store_is_refused() {
        for message in [
            Message::new("", "x"),
            Message::new("t", "x").key("a\0"),
            Message::new("t", "x").header("h", "\0"),
            Message::new("t", "x").deliver_after(Duration::MAX),
        ] {
            assert_eq!(message.into_row().unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    }

    #[test]
    fn debug_shows_no_payload_key_or_header_value() {
        let message = Message::new("t", "secret").key("secret").header("h", "secret").order_key("secret");
        assert!(!format!("{message:?} {:?}", message.clone().into_row()).contains("secret"));
    }
}
