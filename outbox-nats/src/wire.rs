//! An event as a NATS message, and back.

use async_nats::header::NATS_MESSAGE_ID;
use async_nats::{HeaderMap, HeaderName, HeaderValue};
use txoutbox_core::consumer::Arrival;
use txoutbox_core::{Bytes, Event, PublishError, Result, envelope};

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
    let deduplication = deduplicates.then(|| (NATS_MESSAGE_ID.to_string(), event.deduplication_id()));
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

/// A received message, whichever way it came.
pub(crate) struct Parts {
    pub subject: String,
    /// A name can repeat.
    pub headers: Vec<(String, String)>,
    pub payload: Bytes,
}

impl From<&async_nats::Message> for Parts {
    fn from(message: &async_nats::Message) -> Self {
        let mut headers = Vec::new();
        for (name, values) in message.headers.iter().flat_map(HeaderMap::iter) {
            headers.extend(values.iter().map(|value| (name.to_string(), value.to_string())));
        }
        Self { subject: message.subject.to_string(), headers, payload: message.payload.clone() }
    }
}

impl Parts {
    fn event(&self, fallback_id: Option<&str>) -> Result<Event> {
        let nats_id = self.headers.iter().find(|(name, _)| name == "Nats-Msg-Id").map(|(_, id)| id.as_str());
        envelope::open_with_body(
            &self.subject,
            self.own_headers(),
            self.payload.clone(),
            fallback_id.or(nats_id),
        )
    }

    pub(crate) fn size(&self) -> usize {
        self.payload.len() + self.headers.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>()
    }

    fn own_headers(&self) -> impl Iterator<Item = (String, String)> {
        self.headers.iter().filter(|(name, _)| !name.starts_with("Nats-")).cloned()
    }

    /// `place` says where the stream holds it, for a message with no id.
    pub(crate) fn arrival(&self, place: impl Fn() -> String) -> Arrival {
        match self.event(None).or_else(|_| self.event(Some(&place()))) {
            Ok(event) => event.into(),
            Err(fault) => {
                envelope::salvage(&self.subject, self.own_headers(), self.payload.clone(), &place(), fault)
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
