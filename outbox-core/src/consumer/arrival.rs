//! Makes any producer's message into a row.

use std::fmt;

use sha2::{Digest, Sha256};

use crate::layer::CloudEvents;
use crate::link::Link;
use crate::store::Shards;
use crate::{Event, Uuid, limits};

/// The start of the id that a message gets if it has none.
const NO_ID: &str = "unidentified:";
const LONGEST_KEY_IN_HEADER: usize = 4096;

/// A message as a [`Source`](super::Source) yields it. Any [`Event`] converts to one.
#[derive(Clone)]
pub struct Arrival {
    event: Event,
    /// `None` for the event's key.
    order_key: Option<Option<String>>,
    fault: Option<String>,
    /// Whether a message with the same id is surely a repeat.
    has_unique_id: bool,
    /// The id under which an earlier release may have marked it.
    pub(super) former_id: Option<String>,
    early_rank: Option<i64>,
}

impl From<Event> for Arrival {
    fn from(event: Event) -> Self {
        let order_key =
            (event.order_key() != event.key().map(str::as_bytes)).then(|| event.order_key().map(storable));
        // Our relay sends a UUID, and a layer may encrypt each copy anew, so the contents of those are not compared.
        let has_unique_id = !event.has_fallback_id() && Uuid::try_parse(event.id()).is_ok();
        let mut event = event.as_sent();
        if let Some(link) = event.header(Event::LINK_HEADER).map(Link::parse) {
            event = event.without_header(Event::LINK_HEADER).with_link(link);
        }
        let mut arrival =
            Self { event, order_key, fault: None, has_unique_id, former_id: None, early_rank: None };
        if let Some(key) = arrival.event.key().filter(|key| !is_storable(key)).map(str::to_owned) {
            arrival = arrival.with_key(key.as_bytes());
        }
        arrival.mended()
    }
}

impl Arrival {
    /// An id for a message that has none: the same for the same `place` and `contents`.
    ///
    /// `place` is where the broker holds it. `contents` tells it from the message in that place of a
    /// topic that was made anew: its timestamp, key and payload, say.
    pub fn derived_id(place: &str, contents: &[&[u8]]) -> String {
        let digest = contents.iter().fold(Sha256::new(), |digest, part| {
            digest.chain_update((part.len() as u64).to_be_bytes()).chain_update(part)
        });
        format!("{place}:{}", const_hex::encode(&digest.finalize()[..8]))
    }

    /// An id for a message that has none, and no place either. Unless the consumer finds it one, the
    /// message is dead until an operator retries it.
    pub fn no_id() -> String {
        format!("{NO_ID}{}", Uuid::now_v7())
    }

    /// Says that no other message can have its id, as with a [derived](Self::derived_id) one or the broker's own.
    /// Otherwise the consumer compares the contents of messages that share an id, unless that is a UUID in `event-id`.
    #[must_use]
    pub fn with_unique_id(self) -> Self {
        Self { has_unique_id: true, ..self }
    }

    /// Sets the key from any bytes. A key that is not text of up to 255 bytes becomes its hash.
    #[must_use]
    pub fn with_key(mut self, key: &[u8]) -> Self {
        let text = storable(key);
        if text.as_bytes() != key && key.len() <= LONGEST_KEY_IN_HEADER {
            self.event = self.event.with_header(Event::BINARY_KEY_HEADER, const_hex::encode(key));
        }
        self.event = self.event.with_key(text);
        self
    }

    /// Has it stored dead, for this reason. Keep the payload out of that.
    #[must_use]
    pub fn unreadable(self, reason: impl fmt::Display) -> Self {
        Self { fault: Some(crate::printable(&reason.to_string())), ..self }
    }

    /// The event to store. Its id, topic, key and type are each within 255 bytes, and have no NUL.
    pub fn event(&self) -> &Event {
        &self.event
    }

    /// The key that orders it.
    pub fn order_key(&self) -> Option<&str> {
        self.order_key.as_ref().map_or(self.event.key(), Option::as_deref)
    }

    /// Its shard, which is the same for all of a key in every release.
    pub fn shard(&self) -> u8 {
        Sha256::digest(self.order_key().unwrap_or(self.event.id()))[0] % Shards::MAX
    }

    /// Why it cannot be read. A store hands this to the relay in place of the event.
    pub fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    /// If it must wait for a predecessor: its rank among its key's [early events](super::EarlyEvents).
    pub fn early_rank(&self) -> Option<i64> {
        self.early_rank
    }

    /// Has it stored as an early event. The consumer does that, and so does a test of an adapter.
    #[must_use]
    pub fn early(self, rank: i64) -> Self {
        Self { early_rank: Some(rank), ..self }
    }

    /// Takes the id, the type and the key of a CloudEvent from its attributes.
    pub(super) fn read_as_cloud_event(&mut self) {
        if CloudEvents::is_one(&self.event) || CloudEvents::is_structured(&self.event) {
            let id = CloudEvents::foreign_id(&self.event);
            let event = CloudEvents::with_type_and_key(self.event.clone());
            let mut read =
                Self { fault: self.fault.take(), has_unique_id: self.has_unique_id, ..event.into() };
            // A key that the broker gave for the order alone stays, unless the attributes name one.
            if read.event.key() == self.event.key() {
                read.order_key = self.order_key.take();
            }
            if id.is_some() && CloudEvents::is_in_amqps_binding(&self.event) {
                read.former_id = Some(self.event.id().to_owned());
            }
            *self = match id {
                Some(id) => read.with_id(id),
                None => read,
            };
        }
    }

    pub(super) fn with_id(self, id: String) -> Self {
        let has_unique_id = self.has_unique_id && id == self.event.id();
        Self { event: self.event.with_id(id), has_unique_id, ..self }.mended()
    }

    pub(super) fn has_unique_id(&self) -> bool {
        self.has_unique_id || lacks_an_id(&self.event)
    }

    pub(super) fn with_parts(&self, event: Event, order_key: Option<String>, fault: Option<String>) -> Self {
        let event = event.with_link(self.event.own_link().cloned());
        Self { event, order_key: Some(order_key), fault, former_id: None, ..*self }
    }

    pub(super) fn map_event(self, change: impl FnOnce(Event) -> Event) -> Self {
        Self { event: change(self.event), ..self }
    }

    fn mended(self) -> Self {
        let mut event = self.event;
        if event.id().is_empty() {
            event = event.with_id(Self::no_id());
        } else if !is_storable(event.id()) {
            let id = storable(event.id().as_bytes());
            event = event.with_id(id);
        }
        // The relay keeps two `due_topic`s that sort before any other for itself.
        if !is_storable(event.topic()) || event.topic() <= "\u{1}" {
            let topic = hashed(event.topic().as_bytes());
            event = event.with_topic(topic);
        }
        if let Some(event_type) = event.event_type().filter(|text| !is_storable(text)) {
            let event_type = storable(event_type.as_bytes());
            event = event.with_event_type(event_type);
        }
        if event.headers().iter().any(|(name, value)| name.contains('\0') || value.contains('\0')) {
            let text = |text: &String| text.replace('\0', "\u{fffd}");
            let headers = event.headers().iter().map(|(name, value)| (text(name), text(value))).collect();
            event = event.with_headers(headers);
        }
        Self { event, ..self }
    }
}

pub(super) fn lacks_an_id(event: &Event) -> bool {
    event.id().starts_with(NO_ID)
}

fn is_storable(text: &str) -> bool {
    text.len() <= limits::TEXT_BYTES && !text.contains('\0')
}

fn hashed(bytes: &[u8]) -> String {
    format!("sha256:{}", const_hex::encode(Sha256::digest(bytes)))
}

/// The bytes themselves where a column can hold them, and otherwise their hash.
pub(super) fn storable(bytes: &[u8]) -> String {
    str::from_utf8(bytes).ok().filter(|text| is_storable(text)).map_or_else(|| hashed(bytes), str::to_owned)
}

impl fmt::Debug for Arrival {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arrival")
            .field("event", &self.event)
            .field("fault", &self.fault)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_text_is_stored_as_a_hash_that_keeps_different_texts_apart() {
        let long = |end: &str| "k".repeat(300) + end;
        let odd = |end| {
            Arrival::from(
                Event::new(long(end), "").with_key(long(end)).with_event_type("\0").with_header("h", "\0"),
            )
        };
        let a = odd("a");
        let b = odd("b");
        a.event().check_limits().unwrap();
        assert!(a.event().id().len() <= limits::TEXT_BYTES);
        assert_eq!((a.event(), a.order_key()), (odd("a").event(), odd("a").order_key()));
        assert!(a.event().id() != b.event().id() && a.order_key() != b.order_key());

        let binary = |key| Arrival::from(Event::new("1", "t")).with_key(key);
        assert_ne!(binary(&[0xff]).order_key(), binary(&[0xfe]).order_key());
        assert_eq!(binary(&[0xff]).event().header(Event::BINARY_KEY_HEADER), Some("ff"));
    }

    #[test]
    fn a_keys_shard_never_changes() {
        // The SHA-256 of "abc" starts with 0xba.
        assert_eq!(Arrival::from(Event::new("1", "t").with_key("abc")).shard(), 0xba % 64);
    }
}
