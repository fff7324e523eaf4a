use std::panic::{AssertUnwindSafe, catch_unwind};

use rdkafka::message::{Header, Headers, Message};
use txoutbox_core::consumer::{Arrival, text_headers};
use txoutbox_core::{Bytes, Event, PublishError, Result};

/// Names a header whose value is null, and not empty.
const NULL_HEADER: &str = "outbox-null-header";
/// No handler gets a payload of a third of this size. Storing one takes several copies of it.
const LARGEST_STORED: usize = 32 << 20;

/// The event in a consumed message.
///
/// Its id is the `event-id` header, else `fallback_id`, else Debezium's `id` header. Headers become
/// [text](text_headers), and one whose name is not UTF-8 is left out. Such a key has its bad bytes replaced.
pub fn event_from(message: &impl Message, fallback_id: Option<&str>) -> Result<Event> {
    let (headers, _) = headers(message);
    let debezium_id = headers.iter().find(|(name, _)| name == "id").map(|(_, id)| id.clone());
    let event = Event::from_wire(message.topic(), headers, fallback_id.or(debezium_id.as_deref()))?;
    let event = with_payload(event, message);
    Ok(match message.key() {
        Some(key) => event.with_key(text(key)),
        None => event,
    })
}

/// A header named `id` is not taken for the id here. It may name an entity, and its later events would be lost.
pub(crate) fn arrival(message: &impl Message) -> Arrival {
    let (headers, has_all_headers) = headers(message);
    let place = || format!("{}/{}/{}", message.topic(), message.partition(), message.offset());
    let derived_id = || {
        let time = message.timestamp().to_millis().unwrap_or_default().to_be_bytes();
        Arrival::derived_id(
            &place(),
            &[&time, message.key().unwrap_or_default(), message.payload().unwrap_or_default()],
        )
    };
    let derived_id = headers
        .iter()
        .all(|(name, value)| value.is_empty() || !name.eq_ignore_ascii_case(Event::ID_HEADER))
        .then(derived_id);
    let event = Event::from_wire(message.topic(), headers, derived_id.as_deref());
    let event = event.unwrap_or_else(|_| Event::new("", message.topic()));
    let bytes = message.payload().map_or(0, <[u8]>::len);
    let mut arrival = if bytes > LARGEST_STORED {
        let reason =
            format!("its payload of {bytes} bytes is too large to store; Kafka has it at {}", place());
        Arrival::from(event).unreadable(reason)
    } else {
        Arrival::from(with_payload(event, message))
    };
    if !has_all_headers {
        arrival =
            arrival.unreadable(format!("a header's name is not UTF-8; Kafka has the header at {}", place()));
    }
    if derived_id.is_some() {
        arrival = arrival.with_unique_id();
    }
    match message.key() {
        Some(key) => arrival.with_key(key),
        None => arrival,
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn with_payload(event: Event, message: &impl Message) -> Event {
    match message.payload() {
        Some(payload) => event.with_payload(Bytes::copy_from_slice(payload)),
        None => event,
    }
}

/// Also returns whether that is all of them.
fn headers(message: &impl Message) -> (Vec<(String, String)>, bool) {
    let Some(all) = message.headers() else { return (Vec::new(), true) };
    let mut headers = Vec::new();
    let mut has_all = true;
    for position in 0..all.count() {
        // rdkafka panics on a name that is not UTF-8.
        match catch_unwind(AssertUnwindSafe(|| all.try_get(position))).ok().flatten() {
            Some(Header { key, value: Some(value) }) => headers.push((key, value)),
            Some(Header { key, value: None }) => {
                headers.extend([(key, &[][..]), (NULL_HEADER, key.as_bytes())])
            }
            None => has_all = false,
        }
    }
    (text_headers(headers), has_all)
}

/// What a writer has chosen for the record itself. The headers that say so are not sent.
#[derive(Default)]
pub(crate) struct Placement {
    pub key: Option<Vec<u8>>,
    pub partition: Option<i32>,
}

impl Placement {
    pub(crate) fn of(event: &Event) -> Result<Self, PublishError> {
        let wrong = |name, what| PublishError::rejected(format!("the header {name} must be {what}"));
        let key = event.header(Event::BINARY_KEY_HEADER).map(|digits| const_hex::decode(digits.trim()));
        let partition =
            event.header(Event::PARTITION_HEADER).map(|number| number.trim().parse::<u16>().map(i32::from));
        Ok(Self {
            key: key.transpose().map_err(|_| wrong(Event::BINARY_KEY_HEADER, "pairs of hex digits"))?,
            partition: partition
                .transpose()
                .map_err(|_| wrong(Event::PARTITION_HEADER, "a number from 0 to 65535"))?,
        })
    }

    pub(crate) fn is_its_header(name: &str) -> bool {
        [Event::BINARY_KEY_HEADER, Event::PARTITION_HEADER].iter().any(|ours| ours.eq_ignore_ascii_case(name))
    }
}

pub(crate) fn is_topic(name: &str) -> bool {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    name.len() <= 249 && !matches!(name, "" | "." | "..") && name.bytes().all(legal)
}
