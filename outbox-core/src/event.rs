use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use serde::Deserialize;

use crate::attempt::{Attempt, Diversion};
use crate::key::Key;
use crate::link::{self, Link};
use crate::{Error, Result, limits};

/// A message on its way: what a publisher sends, and what a consumer receives. Cheap to clone.
///
/// A relay or a source makes these. Make your own for a test:
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::Event;
///
/// let event = Event::new("1", "orders").with_key("order-42").with_payload("[4, 2]");
/// assert_eq!((event.topic(), event.key()), ("orders", Some("order-42")));
/// assert_eq!(event.json::<Vec<u8>>()?, [4, 2]);
/// # Ok::<(), txoutbox::Error>(())
/// ```
#[derive(Clone)]
pub struct Event {
    fields: Arc<Fields>,
    attempt: Option<Arc<Attempt>>,
    link: Option<Link>,
}

impl Eq for Event {}

impl PartialEq for Event {
    fn eq(&self, other: &Self) -> bool {
        self.fields == other.fields
    }
}

#[derive(Clone, Default, PartialEq, Eq)]
struct Fields {
    id: String,
    topic: String,
    key: Option<String>,
    event_type: Option<String>,
    headers: BTreeMap<String, String>,
    payload: Option<Bytes>,
    replays: u32,
    enqueued_at: NotCompared<Option<SystemTime>>,
    /// The message came with no `event-id` header.
    has_fallback_id: NotCompared<bool>,
}

/// An event equals its copy from a broker, which does not carry this.
#[derive(Clone, Default, Eq)]
struct NotCompared<T>(T);

impl<T> PartialEq for NotCompared<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Event {
    /// The header that carries the event id on brokers.
    pub const ID_HEADER: &str = "event-id";
    /// The header that carries the event type on brokers.
    pub const TYPE_HEADER: &str = "event-type";
    /// The header in which [`time_header`](crate::layer::time_header) sends the time of the enqueue.
    pub const TIME_HEADER: &str = "event-time";
    /// The header that [`Message::expires_at`](crate::Message::expires_at) sets.
    pub const EXPIRY_HEADER: &str = "outbox-expires-at";
    /// The header that has the bytes of a key which is not short text.
    pub const BINARY_KEY_HEADER: &str = "outbox-key-hex";
    /// The header that [`Message::partition`](crate::Message::partition) sets.
    pub const PARTITION_HEADER: &str = "outbox-partition";
    /// The header that carries the [`link`](Self::link) on brokers.
    pub const LINK_HEADER: &str = "outbox-link";
    /// The header with the [correlation id](Self::correlation_id) of an event that a handler has enqueued.
    pub const CORRELATION_HEADER: &str = "correlation-id";
    /// The header with the id of the event whose handler has enqueued this one.
    pub const CAUSATION_HEADER: &str = "causation-id";

    /// An event with no payload. Stores and consumers build events; services build a
    /// [`Message`](crate::Message).
    #[must_use]
    pub fn new(id: impl Into<String>, topic: impl Into<String>) -> Self {
        let fields = Fields { id: id.into(), topic: topic.into(), ..Fields::default() };
        Self { fields: Arc::new(fields), attempt: None, link: None }
    }

    /// Reverses [`wire_headers`](Self::wire_headers). `fallback_id` serves for a message from
    /// another producer, which has no `event-id` header.
    pub fn from_wire(
        topic: impl Into<String>,
        headers: impl IntoIterator<Item = (String, String)>,
        fallback_id: Option<&str>,
    ) -> Result<Self> {
        let mut fields = Fields {
            topic: topic.into(),
            id: fallback_id.unwrap_or_default().to_owned(),
            has_fallback_id: NotCompared(true),
            ..Fields::default()
        };
        let mut link = None;
        for (name, value) in headers {
            if name.eq_ignore_ascii_case(Self::ID_HEADER) {
                if !value.is_empty() {
                    fields.id = value;
                    fields.has_fallback_id.0 = false;
                }
            } else if name.eq_ignore_ascii_case(Self::TYPE_HEADER) {
                fields.event_type = Some(value);
            } else if name.eq_ignore_ascii_case(Self::LINK_HEADER) {
                link = Link::parse(&value);
            } else {
                fields.headers.insert(name, value);
            }
        }
        if fields.id.is_empty() {
            return Err(Error::invalid(
                "the message has no id; send an `event-id` header, or supply a fallback id",
            ));
        }
        Ok(Self { fields: Arc::new(fields), attempt: None, link })
    }

    /// The event id: a hyphenated UUID for our events, any text for another producer's.
    pub fn id(&self) -> &str {
        &self.fields.id
    }

    /// Where it goes, or where it came from.
    pub fn topic(&self) -> &str {
        &self.fields.topic
    }

    /// The broker's key.
    pub fn key(&self) -> Option<&str> {
        self.fields.key.as_deref()
    }

    /// When it was enqueued, by the database's clock. A received event knows only if it has the
    /// [`TIME_HEADER`](Self::TIME_HEADER).
    pub fn enqueued_at(&self) -> Option<SystemTime> {
        self.fields.enqueued_at.0.or_else(|| crate::time::read(self.header(Self::TIME_HEADER)?))
    }

    /// Which attempt this is, from 1. Outages and timeouts do not count.
    pub fn attempt(&self) -> u32 {
        self.attempt.as_ref().map_or(1, |attempt| attempt.number)
    }

    /// What it shares with all that it causes, through any number of handlers: its header `correlation-id` if that has 1 to
    /// 255 bytes, and otherwise its own id.
    pub fn correlation_id(&self) -> &str {
        let is_usable = |id: &&str| (1..=limits::TEXT_BYTES).contains(&id.len()) && !id.contains('\0');
        self.header(Self::CORRELATION_HEADER).filter(is_usable).unwrap_or(self.id())
    }

    /// The id of the event whose handler has enqueued it.
    pub fn causation_id(&self) -> Option<&str> {
        self.header(Self::CAUSATION_HEADER)
    }

    /// Fails if it has expired, or if its expiry cannot be read.
    pub(crate) fn check_expiry(&self) -> Result<(), crate::PublishError> {
        match self.expires_at().map_err(crate::PublishError::rejected)? {
            Some(time) if time <= crate::now() => Err(crate::PublishError::expired(time)),
            _ => Ok(()),
        }
    }

    pub(crate) fn has_fallback_id(&self) -> bool {
        self.fields.has_fallback_id.0
    }

    pub(crate) fn order_key(&self) -> Option<&[u8]> {
        match &self.attempt {
            Some(attempt) => attempt.order_key.as_ref().map(Key::as_bytes),
            None => self.key().map(str::as_bytes),
        }
    }

    pub(crate) fn in_attempt(self, attempt: Attempt) -> Self {
        Self { attempt: Some(Arc::new(attempt)), ..self }
    }

    /// Marks this event as what a layer has made of `original`. It keeps the original's order, even under another key.
    pub(crate) fn in_place_of(self, original: &Self) -> Self {
        match &original.attempt {
            Some(attempt) => Self { attempt: Some(Arc::clone(attempt)), ..self },
            None => self.in_attempt(Attempt::new(1, original.key().map(Key::new))),
        }
    }

    /// Copies the event without what a broker would not carry.
    pub(crate) fn as_sent(&self) -> Self {
        Self { attempt: None, ..self.clone() }
    }

    /// What the relay says of the events of its key that came before it. [`wire_headers`](Self::wire_headers) has it,
    /// and a publisher that does not use those sends it as the [`LINK_HEADER`](Self::LINK_HEADER).
    pub fn link(&self) -> Option<&str> {
        self.own_link().map(Link::as_str)
    }

    /// A link that names another id was copied from another message, or the event has been given a new id since.
    pub(crate) fn own_link(&self) -> Option<&Link> {
        self.link.as_ref().filter(|link| link.is_of(self.id()))
    }

    pub(crate) fn with_link(self, link: Option<Link>) -> Self {
        Self { link, ..self }
    }

    pub(crate) fn this_attempt(&self) -> Option<&Arc<Attempt>> {
        self.attempt.as_ref()
    }

    /// Links the next events of one key. Layers can move and drop events, so whatever runs them calls this again.
    pub(crate) fn link_run(events: &mut [Self]) {
        let mut run = None;
        for event in events {
            let Some(attempt) = &event.attempt else { continue };
            let Some(step) = &attempt.step else { continue };
            let topic = link::encode_topic(event.topic());
            let now = link::micros(SystemTime::now());
            let linking = &mut *attempt.linking.lock();
            linking.link = event.key().map(|_| step.link(event.id(), &topic, now, &mut run));
            event.link = linking.link.clone().filter(|_| !linking.is_left_out);
        }
    }

    /// Tells the engine what a layer has done.
    pub(crate) fn set_diversion(&self, diversion: Diversion) {
        if let Some(attempt) = &self.attempt {
            attempt.linking.lock().link = None;
            *attempt.diversion.lock() = Some(diversion);
        }
    }

    pub(crate) fn take_diversion(&self) -> Option<Diversion> {
        self.attempt.as_ref()?.diversion.lock().take()
    }

    /// What kind of event this is.
    pub fn event_type(&self) -> Option<&str> {
        self.fields.event_type.as_deref()
    }

    /// The writer's headers, by name.
    pub fn headers(&self) -> &BTreeMap<String, String> {
        &self.fields.headers
    }

    /// One header, in whatever letter case its name was written.
    pub fn header(&self, name: &str) -> Option<&str> {
        let found = self.fields.headers.iter().find(|(have, _)| have.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }

    /// The payload, or `None` for a tombstone.
    pub fn payload(&self) -> Option<&Bytes> {
        self.fields.payload.as_ref()
    }

    /// Parses the payload as JSON.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        serde_json::from_slice(crate::decode::payload(self)?)
            .map_err(|cause| crate::decode::unreadable::<T>(&cause))
    }

    /// The headers to send to a broker: the writer's, then ours, which override them.
    pub fn wire_headers(&self) -> impl Iterator<Item = (&str, &str)> {
        let event_type = self.event_type().map(|event_type| (Self::TYPE_HEADER, event_type));
        let link = self.link().map(|link| (Self::LINK_HEADER, link));
        self.writers_headers().chain([(Self::ID_HEADER, self.id())]).chain(event_type).chain(link)
    }

    pub(crate) fn writers_headers(&self) -> impl Iterator<Item = (&str, &str)> {
        let overridden = |name: &str| {
            name.eq_ignore_ascii_case(Self::ID_HEADER)
                || name.eq_ignore_ascii_case(Self::LINK_HEADER)
                || (self.event_type().is_some() && name.eq_ignore_ascii_case(Self::TYPE_HEADER))
        };
        let headers = self.fields.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        headers.filter(move |(name, _)| !overridden(name))
    }

    /// The id for a broker's deduplication: the same for every retry, and new for each replay.
    pub fn deduplication_id(&self) -> String {
        match self.fields.replays {
            0 => self.fields.id.clone(),
            replays => format!("{}:{replays}", self.fields.id),
        }
    }

    /// Whether it has been published before.
    pub(crate) fn is_replay(&self) -> bool {
        self.fields.replays > 0
    }

    /// The time in its [`EXPIRY_HEADER`](Self::EXPIRY_HEADER). It fails if that is no time.
    pub fn expires_at(&self) -> Result<Option<SystemTime>> {
        let Some(text) = self.header(Self::EXPIRY_HEADER) else { return Ok(None) };
        crate::time::read(text).map(Some).ok_or_else(|| {
            let header = Self::EXPIRY_HEADER;
            Error::invalid(format!(
                "the header {header} is not a time with an offset; write it like 2030-01-31T12:00:00Z"
            ))
        })
    }

    /// Replaces the id.
    #[must_use]
    pub fn with_id(self, id: impl Into<String>) -> Self {
        self.edit(|fields| fields.id = id.into())
    }

    /// Replaces the topic.
    #[must_use]
    pub fn with_topic(self, topic: impl Into<String>) -> Self {
        self.edit(|fields| fields.topic = topic.into())
    }

    /// Sets the broker's key.
    #[must_use]
    pub fn with_key(self, key: impl Into<String>) -> Self {
        self.edit(|fields| fields.key = Some(key.into()))
    }

    /// Sets the event type.
    #[must_use]
    pub fn with_event_type(self, event_type: impl Into<String>) -> Self {
        self.edit(|fields| fields.event_type = Some(event_type.into()))
    }

    /// Sets a header, replacing one whose name differs at most in letter case.
    #[must_use]
    pub fn with_header(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        let name = name.into();
        self.edit(|fields| {
            fields.headers.retain(|have, _| !have.eq_ignore_ascii_case(&name));
            fields.headers.insert(name, value.into());
        })
    }

    /// Removes a header, in whatever letter case its name was written.
    #[must_use]
    pub fn without_header(self, name: &str) -> Self {
        self.edit(|fields| fields.headers.retain(|have, _| !have.eq_ignore_ascii_case(name)))
    }

    /// Says when it was enqueued. A store does that.
    #[must_use]
    pub fn with_enqueued_at(self, time: SystemTime) -> Self {
        self.edit(|fields| fields.enqueued_at.0 = Some(time))
    }

    /// Replaces all headers.
    #[must_use]
    pub fn with_headers(self, headers: BTreeMap<String, String>) -> Self {
        self.edit(|fields| fields.headers = headers)
    }

    /// Sets the payload.
    #[must_use]
    pub fn with_payload(self, payload: impl Into<Bytes>) -> Self {
        self.edit(|fields| fields.payload = Some(payload.into()))
    }

    /// Says how often an operator has replayed the event.
    #[must_use]
    pub fn with_replays(self, replays: u32) -> Self {
        self.edit(|fields| fields.replays = replays)
    }

    fn edit(mut self, edit: impl FnOnce(&mut Fields)) -> Self {
        edit(Arc::make_mut(&mut self.fields));
        self
    }

    /// The bytes of its payload and headers, which count against the relay's window.
    pub fn size(&self) -> usize {
        let headers = self.fields.headers.iter().map(|(name, value)| name.len() + value.len());
        self.payload().map_or(0, Bytes::len) + headers.sum::<usize>()
    }

    pub(crate) fn check_limits(&self) -> Result<(), String> {
        limits::check_name("topic", self.topic())?;
        limits::check_text("key", self.key().unwrap_or_default().as_bytes())?;
        limits::check_text("event type", self.event_type().unwrap_or_default().as_bytes())?;
        limits::check_headers(self.headers())?;
        limits::check_payload(self.payload().map_or(0, Bytes::len))
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("id", &self.id())
            .field("topic", &self.topic())
            .field("event_type", &self.event_type())
            .field("headers", &self.headers().keys())
            .field("payload_bytes", &self.payload().map(Bytes::len))
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_headers_override_a_writers_in_any_case() {
        let event = Event::new("real", "t")
            .with_event_type("Real")
            .with_header("Event-ID", "forged")
            .with_header("EVENT-TYPE", "Forged")
            .with_header("other", "kept");
        let sent: Vec<_> = event.wire_headers().collect();
        assert_eq!(sent, [("other", "kept"), ("event-id", "real"), ("event-type", "Real")]);
    }

    #[test]
    fn a_foreign_message_needs_a_fallback_id() {
        assert!(Event::from_wire("t", [], None).is_err());
        assert_eq!(Event::from_wire("t", [], Some("7")).unwrap().id(), "7");
    }

    #[test]
    fn a_json_error_does_not_quote_the_payload() {
        let error = Event::new("1", "t").with_payload("\"secret\"").json::<u32>().unwrap_err();
        assert!(!format!("{error:?}").contains("secret"));
    }
}
