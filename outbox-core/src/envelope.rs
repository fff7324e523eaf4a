//! Carries a whole event over a broker that has no key, no null body, or only limited headers.
//!
//! Whatever fits travels as plain headers: the writer's, `event-id`, `event-type` and `event-key`.
//! The rest travels as ASCII JSON in `outbox-extra`. `outbox-body` says when the body is not simply
//! the payload. The link travels only where it displaces nothing.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::consumer::Arrival;
use crate::{Bytes, Error, Event, Result};

const KEY: &str = "event-key";
const EXTRA: &str = "outbox-extra";
const BODY: &str = "outbox-body";

/// The value of `outbox-body` for an event with no payload.
pub const TOMBSTONE: &str = "tombstone";

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct PackedFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    event_type: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    headers: BTreeMap<String, String>,
}

/// The headers to send: at most `max_headers`, which is 5 or more, and each one such that it `fits`.
/// `body` is the value for `outbox-body`, if the adapter has encoded the payload.
pub fn seal(
    event: &Event,
    body: Option<&str>,
    max_headers: usize,
    fits: impl Fn(&str, &str) -> bool,
) -> Vec<(String, String)> {
    let mut extra = PackedFields::default();
    let mut plain = vec![(Event::ID_HEADER, event.id())];
    plain.extend(event.payload().map_or(Some(TOMBSTONE), |_| body).map(|body| (BODY, body)));
    for (name, value, unfit) in
        [(Event::TYPE_HEADER, event.event_type(), &mut extra.event_type), (KEY, event.key(), &mut extra.key)]
    {
        match value {
            Some(value) if fits(name, value) => plain.push((name, value)),
            value => *unfit = value.map(str::to_owned),
        }
    }
    for (name, value) in event.writers_headers() {
        if [KEY, EXTRA, BODY].iter().any(|ours| ours.eq_ignore_ascii_case(name)) || !fits(name, value) {
            extra.headers.insert(name.to_owned(), value.to_owned());
        } else {
            plain.push((name, value));
        }
    }
    if plain.len() + usize::from(extra != PackedFields::default()) > max_headers {
        let surplus = plain.drain(max_headers.saturating_sub(1).clamp(1, plain.len())..);
        extra.headers.extend(surplus.map(|(name, value)| (name.to_owned(), value.to_owned())));
    }
    let has_room = plain.len() + usize::from(extra != PackedFields::default()) < max_headers;
    let link = event.link().filter(|link| has_room && fits(Event::LINK_HEADER, link));
    plain.extend(link.map(|link| (Event::LINK_HEADER, link)));
    let plain = plain.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned()));
    plain.chain((extra != PackedFields::default()).then(|| (EXTRA.to_owned(), ascii_json(&extra)))).collect()
}

fn ascii_json(extra: &PackedFields) -> String {
    let mut ascii = String::new();
    for unit in serde_json::json!(extra).to_string().encode_utf16() {
        let _ = match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => ascii.write_char(byte.into()),
            _ => write!(ascii, "\\u{unit:04x}"),
        };
    }
    ascii
}

/// Reverses [`seal`]: the event without its payload, and the value of `outbox-body`.
pub fn open(
    topic: &str,
    headers: impl IntoIterator<Item = (String, String)>,
    fallback_id: Option<&str>,
) -> Result<(Event, Option<String>)> {
    let mut headers: BTreeMap<_, _> = headers.into_iter().collect();
    let key = headers.remove(KEY);
    let body = headers.remove(BODY);
    // Some clients capitalise the names of headers.
    let key =
        key.or_else(|| Some(headers.iter().find(|(name, _)| name.eq_ignore_ascii_case(KEY))?.1.clone()));
    let extra: PackedFields = match headers.remove(EXTRA) {
        Some(json) => {
            serde_json::from_str(&json).map_err(|_| Error::invalid("the outbox-extra header is damaged"))?
        }
        None => PackedFields::default(),
    };
    let mut event = Event::from_wire(topic, headers.into_iter().chain(extra.headers), fallback_id)?;
    if let Some(key) = key.or(extra.key) {
        event = event.with_key(key);
    }
    if let Some(event_type) = extra.event_type {
        event = event.with_event_type(event_type);
    }
    Ok((event, body))
}

/// Like [`open`], for a broker whose `body` is the payload as it is.
pub fn open_with_body(
    topic: &str,
    headers: impl IntoIterator<Item = (String, String)>,
    body: impl Into<Bytes>,
    fallback_id: Option<&str>,
) -> Result<Event> {
    let (event, encoding) = open(topic, headers, fallback_id)?;
    Ok(if encoding.as_deref() == Some(TOMBSTONE) { event } else { event.with_payload(body) })
}

/// Reads what it can of a message that has this `fault`, to be stored dead. The event keeps its id and its key, so that
/// it stops its copies and holds its key.
pub fn salvage(
    topic: &str,
    headers: impl IntoIterator<Item = (String, String)>,
    body: impl Into<Bytes>,
    fallback_id: &str,
    fault: Error,
) -> Arrival {
    let (extra, others): (Vec<_>, Vec<_>) = headers.into_iter().partition(|(name, _)| name == EXTRA);
    let mut event =
        open(topic, others, Some(fallback_id)).map_or_else(|_| Event::new("", topic), |(event, _)| event);
    for (name, value) in extra {
        event = event.with_header(name, value);
    }
    Arrival::from(event.with_payload(body)).unreadable(fault)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_producers_headers_are_read_as_far_as_they_can_be() {
        let owned =
            |headers: [(&str, &str); 2]| headers.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let (event, _) = open("t", owned([("Event-Id", ""), ("Event-Key", "k")]), Some("place")).unwrap();
        assert_eq!((event.id(), event.key()), ("place", Some("k")));

        let damaged = owned([(KEY, "k"), (EXTRA, "{bad")]);
        let fault = open("t", damaged.clone(), Some("place")).unwrap_err();
        let arrival = salvage("t", damaged, "body", "place", fault);
        assert_eq!((arrival.order_key(), arrival.event().header(EXTRA)), (Some("k"), Some("{bad")));
        assert!(arrival.fault().unwrap().contains("damaged"));
    }

    #[test]
    fn any_event_comes_back_whole_within_the_brokers_limits() {
        let mut random = fastrand::Rng::with_seed(7);
        let words = ["a", "b", "c", "d", "e", "f", "g", "é", "😀\n", "", " ", "\u{7f}", KEY, EXTRA, BODY];
        let fits =
            |name: &str, value: &str| [name, value].iter().all(|text| text.is_ascii() && !text.is_empty());
        for _ in 0..5000 {
            let count = random.usize(..15);
            let mut word = || words[random.usize(..words.len())];
            let event = Event::new("1", "t").with_key(word()).with_event_type(word());
            let event = (0..count).fold(event, |event, _| event.with_header(word(), word()));
            let headers = seal(&event, None, 6, fits);
            assert!(headers.len() <= 6 && headers.iter().all(|(name, value)| fits(name, value)));
            assert_eq!(open("t", headers, None).unwrap(), (event, Some(TOMBSTONE.to_owned())));
        }
    }
}
