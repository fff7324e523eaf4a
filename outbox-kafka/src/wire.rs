use std::panic::{AssertUnwindSafe, catch_unwind};

use rdkafka::message::{Headers, Message};
use txoutbox_core::consumer::Arrival;
use txoutbox_core::{Bytes, Event, PublishError, Result};

/// The event in a consumed message.
///
/// Its id is the `event-id` header, else `fallback_id`, else Debezium's `id` header. Text that is
/// not UTF-8 has its bad bytes replaced, and a header with such a name is left out.
pub fn event_from(message: &impl Message, fallback_id: Option<&str>) -> Result<Event> {
    let headers = headers(message);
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
    let headers = headers(message);
    let derived_id = || {
        let place = format!("{}/{}/{}", message.topic(), message.partition(), message.offset());
        let time = message.timestamp().to_millis().unwrap_or_default().to_be_bytes();
        Arrival::derived_id(
            &place,
            &[&time, message.key().unwrap_or_default(), message.payload().unwrap_or_default()],
        )
    };
    let derived_id = headers
        .iter()
        .all(|(name, value)| value.is_empty() || !name.eq_ignore_ascii_case(Event::ID_HEADER))
        .then(derived_id);
    let event = Event::from_wire(message.topic(), headers, derived_id.as_deref());
    let event = event.unwrap_or_else(|_| Event::new("", message.topic()));
    let arrival = Arrival::from(with_payload(event, message));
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

fn headers(message: &impl Message) -> Vec<(String, String)> {
    let mut headers = Vec::new();
    for (all, position) in
        message.headers().iter().flat_map(|&all| (0..all.count()).map(move |position| (all, position)))
    {
        // rdkafka panics on a name that is not UTF-8.
        let header = catch_unwind(AssertUnwindSafe(|| all.try_get(position))).ok().flatten();
        headers.extend(header.map(|header| {
            let value = header.value.unwrap_or_default();
            // Two binary ids must not become the same text.
            let is_binary_id = str::from_utf8(value).is_err() && header.key.to_lowercase().ends_with("id");
            (header.key.to_owned(), if is_binary_id { value.escape_ascii().to_string() } else { text(value) })
        }));
    }
    headers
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
