//! An event as a NATS message, and back.

use async_nats::header::NATS_MESSAGE_ID;
use async_nats::{HeaderMap, HeaderName, HeaderValue};
use txoutbox_core::consumer::Arrival;
use txoutbox_core::{Event, PublishError, Result, envelope};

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

pub(crate) fn headers(event: &Event) -> Result<HeaderMap, PublishError> {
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
    let deduplication = (NATS_MESSAGE_ID.to_string(), event.deduplication_id());
    for (name, value) in [deduplication].into_iter().chain(envelope::seal(event, None, usize::MAX, fits)) {
        let name: HeaderName = name.parse().map_err(PublishError::rejected)?;
        headers.insert(name, value.parse::<HeaderValue>().map_err(PublishError::rejected)?);
    }
    Ok(headers)
}

/// The event in a consumed message. Its id is the `event-id` header, else `fallback_id`, else
/// `Nats-Msg-Id`.
pub fn event_from(message: &async_nats::Message, fallback_id: Option<&str>) -> Result<Event> {
    envelope::open_with_body(
        &message.subject,
        received(message),
        message.payload.clone(),
        fallback_id.or(nats_id(message)),
    )
}

fn received(message: &async_nats::Message) -> impl Iterator<Item = (String, String)> {
    let all = message.headers.iter().flat_map(HeaderMap::iter);
    let headers = all.filter_map(|(name, values)| Some((name.to_string(), values.last()?.to_string())));
    headers.filter(|(name, _)| !name.starts_with("Nats-"))
}

fn nats_id(message: &async_nats::Message) -> Option<&str> {
    message.headers.as_ref()?.get(NATS_MESSAGE_ID).map(HeaderValue::as_str)
}

/// `place` says where the stream holds it, for a message with no id.
pub(crate) fn arrival(message: &async_nats::Message, place: impl Fn() -> String) -> Arrival {
    event_from(message, None).or_else(|_| event_from(message, Some(&place()))).map_or_else(
        |fault| {
            envelope::salvage(&message.subject, received(message), message.payload.clone(), &place(), fault)
        },
        Arrival::from,
    )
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
