//! An event as a NATS message, and back.

use async_nats::{HeaderMap, HeaderName, HeaderValue};
use txoutbox_core::consumer::{Arrival, text_headers};
use txoutbox_core::{Bytes, Event, PublishError, Result, envelope};

const MESSAGE_ID: &str = "Nats-Msg-Id";

/// The client lets wildcards and empty tokens through, and a `$` subject could reach the server's API.
pub(crate) fn check_subject(subject: &str) -> Result<(), PublishError> {
    let literal = subject.split('.').all(|token| !matches!(token, "" | "*" | ">"));
    if !literal || subject.starts_with('$') || subject.contains(|c: char| c.is_whitespace() || c.is_control())
    {
        return Err(PublishError::rejected(
            "a NATS subject can have no wildcard, empty token, space or control character, and no `$` first",
        ));
    }
    Ok(())
}

pub(crate) fn headers(event: &Event, deduplicates: bool) -> Result<HeaderMap, PublishError> {
    // Receivers trim values, and the server obeys `Nats-` headers.
    let fits = |name: &str, value: &str| {
        !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b':')
            && !name.get(..5).is_some_and(|prefix| prefix.eq_ignore_ascii_case("nats-"))
            && !value.is_empty()
            && value.trim() == value
            && !value.contains(char::is_control)
    };
    let mut headers = HeaderMap::new();
    let deduplication = deduplicates.then(|| (MESSAGE_ID.to_owned(), event.deduplication_id()));
    for (name, value) in deduplication.into_iter().chain(envelope::seal(event, None, usize::MAX, fits)) {
        let name: HeaderName = name.parse().map_err(PublishError::rejected)?;
        headers.insert(name, value.parse::<HeaderValue>().map_err(PublishError::rejected)?);
    }
    Ok(headers)
}

/// The event in a consumed message. Its id is the `event-id` header, else `fallback_id`, else
/// `Nats-Msg-Id`.
pub fn event_from(message: &async_nats::Message, fallback_id: Option<&str>) -> Result<Event> {
    Parts::from(message).event(fallback_id)
}

/// A name can repeat.
pub(crate) type Headers = Vec<(Vec<u8>, Vec<u8>)>;

/// A received message, whichever way it came.
pub(crate) struct Parts {
    pub subject: String,
    pub headers: Headers,
    pub payload: Bytes,
}

impl From<&async_nats::Message> for Parts {
    fn from(message: &async_nats::Message) -> Self {
        let mut headers = Vec::new();
        for (name, values) in message.headers.iter().flat_map(HeaderMap::iter) {
            headers.extend(values.iter().map(|value| (name.to_string().into(), value.as_str().into())));
        }
        Self { subject: message.subject.to_string(), headers, payload: message.payload.clone() }
    }
}

impl Parts {
    fn event(&self, fallback_id: Option<&str>) -> Result<Event> {
        let first = self.headers.iter().find(|(name, _)| name == MESSAGE_ID.as_bytes());
        let nats_id =
            first.and_then(|(name, id)| text_headers([(name, id)]).into_iter().next()).map(|(_, id)| id);
        let fallback_id = fallback_id.or(nats_id.as_deref());
        let mut headers = self.own_headers();
        let has_event_id =
            headers.iter().any(|(name, id)| name.eq_ignore_ascii_case(Event::ID_HEADER) && !id.is_empty());
        // The one that becomes the id is no header as well.
        headers.retain(|(name, value)| has_event_id || name != MESSAGE_ID || Some(&**value) != fallback_id);
        envelope::open_with_body(&self.subject, headers, self.payload.clone(), fallback_id)
    }

    pub(crate) fn size(&self) -> usize {
        self.payload.len() + self.headers.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>()
    }

    /// All but the `Nats-Msg-Id` that a relay makes of the event's id.
    fn own_headers(&self) -> Vec<(String, String)> {
        let event_id = self.headers.iter().find(|(name, _)| name == Event::ID_HEADER.as_bytes());
        let is_the_relays = |value: &[u8]| match event_id.and_then(|(_, id)| value.strip_prefix(&id[..])) {
            Some([]) => true,
            Some([b':', replays @ ..]) => replays.iter().all(u8::is_ascii_digit),
            _ => false,
        };
        let own = self
            .headers
            .iter()
            .filter(|(name, value)| name != MESSAGE_ID.as_bytes() || !is_the_relays(value));
        let mut own = Vec::from_iter(own.map(|(name, value)| (name, value)));
        // The client keeps the order of one name's values, and not that of the names.
        own.sort_by_key(|&(name, _)| name);
        text_headers(own)
    }
}

pub(crate) struct StoredMessage {
    pub sequence: u64,
    /// When the stream took it, in nanoseconds. A snapshot and a mirror keep that.
    pub time: i128,
    pub parts: Parts,
}

impl StoredMessage {
    /// With `old_ids`, the stream's creation time, a message that has no id gets the one that earlier releases gave it.
    pub(crate) fn arrival(&self, stream: &str, old_ids: Option<i128>) -> Arrival {
        let Self { sequence, time, parts } = self;
        if let Ok(event) = parts.event(None) {
            return event.into();
        }
        let place = format!("{stream}/{sequence}");
        let id = match old_ids {
            Some(created) => Arrival::derived_id(&place, &[&created.to_be_bytes()]),
            None => Arrival::derived_id(&place, &[&time.to_be_bytes(), &parts.payload]),
        };
        match parts.event(Some(&id)) {
            Ok(event) => Arrival::from(event).with_unique_id(),
            Err(fault) => {
                envelope::salvage(&parts.subject, parts.own_headers(), parts.payload.clone(), &id, fault)
            }
        }
    }
}

/// Whether a subject is one of those that `filter` stands for.
pub(crate) fn matches(filter: &str, subject: &str) -> bool {
    let mut tokens = subject.split('.');
    for wanted in filter.split('.') {
        match (wanted, tokens.next()) {
            (">", Some(_)) => return true,
            (_, Some(token)) if wanted == "*" || wanted == token => {}
            _ => return false,
        }
    }
    tokens.next().is_none()
}

/// Whether some subject matches both filters.
pub(crate) fn overlap(one: &str, other: &str) -> bool {
    let mut others = other.split('.');
    for token in one.split('.') {
        match (token, others.next()) {
            (">", Some(_)) | (_, Some(">")) => return true,
            (_, Some(other)) if token == other || token == "*" || other == "*" => {}
            _ => return false,
        }
    }
    others.next().is_none()
}
