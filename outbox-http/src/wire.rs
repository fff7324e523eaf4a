//! An event as an HTTP request, and back.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use txoutbox_core::{Bytes, Event, PublishError, Result};

pub(crate) const ID: &str = "idempotency-key";
const TOPIC: &str = "outbox-topic";
const KEY: &str = "outbox-key";
const EVENT_TYPE: &str = "outbox-event-type";
pub(crate) const TOMBSTONE: &str = "outbox-tombstone";
const RESERVED_IN_KEY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// These belong to us or to the connection, and never to a writer.
const NOT_A_WRITERS: [&str; 15] = [
    Event::LINK_HEADER,
    ID,
    TOPIC,
    KEY,
    EVENT_TYPE,
    TOMBSTONE,
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// With `escapes`, what HTTP cannot carry is percent-encoded, and otherwise it is rejected.
pub(crate) fn headers(event: &Event, escapes: bool) -> Result<HeaderMap, PublishError> {
    let key = event.key().map(|key| utf8_percent_encode(key, RESERVED_IN_KEY).to_string());
    let ours = [
        (ID, Some(event.id())),
        (TOPIC, Some(event.topic())),
        (KEY, key.as_deref()),
        (EVENT_TYPE, event.event_type()),
        (Event::LINK_HEADER, event.link()),
        (TOMBSTONE, event.payload().is_none().then_some("true")),
    ];
    let writers = event.headers().iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let writers =
        writers.filter(|(name, _)| !NOT_A_WRITERS.iter().any(|ours| ours.eq_ignore_ascii_case(name)));

    let mut headers = HeaderMap::new();
    for (name, value) in writers.chain(ours.into_iter().filter_map(|(name, value)| Some((name, value?)))) {
        let escaped = |text| escapes.then(|| utf8_percent_encode(text, RESERVED_IN_KEY).to_string());
        // A receiver would trim the spaces.
        let plain = HeaderValue::from_bytes(value.as_bytes()).ok().filter(|_| value.trim_ascii() == value);
        // An id must not look like the encoding of another.
        let plain = plain.filter(|_| !(escapes && name == ID && value.contains('%')));
        let name = if escapes && name.is_empty() { "%" } else { name };
        let parsed = name.parse::<HeaderName>().ok().or_else(|| escaped(name)?.parse().ok());
        match (parsed, plain.or_else(|| escaped(value)?.parse().ok())) {
            (Some(name), Some(value)) => headers.append(name, value),
            _ => {
                return Err(PublishError::rejected(format!(
                    "the header {name:?} cannot be sent over HTTP: a name must be a token, and a value can have no \
                     control character and no space at either end"
                )));
            }
        };
    }
    Ok(headers)
}

/// The event in a request that a server has received.
///
/// Its id is the `Idempotency-Key` header, else `fallback_id`, else `webhook-id`. Its headers are the
/// request's, in lower case, without credentials. Authenticate the request first.
pub fn event_from(headers: &HeaderMap, body: Bytes, fallback_id: Option<&str>) -> Result<Event> {
    let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
    let get = |name: &str| headers.get(name).map(text);
    let ours = [(ID, Event::ID_HEADER), (Event::LINK_HEADER, Event::LINK_HEADER)];
    let ours = ours.into_iter().filter_map(|(sent_as, name)| Some((name.to_owned(), get(sent_as)?)));
    let fallback_id = fallback_id.map(str::to_owned).or_else(|| get("webhook-id"));
    let private = [header::AUTHORIZATION, header::PROXY_AUTHORIZATION, header::COOKIE];
    let others =
        headers.iter().filter(|(name, _)| !NOT_A_WRITERS.contains(&name.as_str()) && !private.contains(name));
    let mut event = Event::from_wire(get(TOPIC).unwrap_or_default(), ours, fallback_id.as_deref())?
        .with_headers(others.map(|(name, value)| (name.to_string(), text(value))).collect());
    if let Some(key) = get(KEY) {
        event = event.with_key(percent_decode_str(&key).decode_utf8_lossy());
    }
    if let Some(event_type) = get(EVENT_TYPE) {
        event = event.with_event_type(event_type);
    }
    Ok(if headers.contains_key(TOMBSTONE) { event } else { event.with_payload(body) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaping_keeps_ids_apart_and_carries_any_name() {
        let sent =
            |id| headers(&Event::new(id, "t").with_header("", "x").with_header("a b", "y"), true).unwrap();
        let plain = sent("a\nb");
        let encoded = sent("a%0Ab");
        assert_ne!(plain[ID], encoded[ID]);
        assert_eq!([&plain["%"], &plain["a%20b"]], ["x", "y"]);
    }
}
