//! An event as the fields of a stream's entry, and back.

use redis::Cmd;
use txoutbox_core::consumer::Arrival;
use txoutbox_core::{Event, Result, envelope};

const PAYLOAD: &str = "payload";

pub(crate) type Fields = Vec<(Vec<u8>, Vec<u8>)>;

pub(crate) fn add_fields(command: &mut Cmd, event: &Event) {
    command.arg(PAYLOAD).arg(event.payload().map_or(&[][..], |payload| payload));
    for (name, value) in envelope::seal(event, None, usize::MAX, |name, _| name != PAYLOAD) {
        command.arg(name).arg(value);
    }
}

fn headers_and_body(fields: &[(Vec<u8>, Vec<u8>)]) -> (impl Iterator<Item = (String, String)>, Vec<u8>) {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let body = fields.iter().find(|(name, _)| name == PAYLOAD.as_bytes()).map(|(_, body)| body.clone());
    let others = fields.iter().filter(|(name, _)| name != PAYLOAD.as_bytes());
    (others.map(move |(name, value)| (text(name), text(value))), body.unwrap_or_default())
}

/// The event in an entry of `stream`. Its payload is the field `payload`, and the other fields are its headers. Its id is
/// the field `event-id`, else `fallback_id`.
pub fn event_from(stream: &str, fields: &[(Vec<u8>, Vec<u8>)], fallback_id: Option<&str>) -> Result<Event> {
    let (headers, body) = headers_and_body(fields);
    envelope::open_with_body(stream, headers, body, fallback_id)
}

pub(crate) fn arrival(stream: &str, entry_id: &str, fields: &Fields) -> Arrival {
    let contents = Vec::from_iter(fields.iter().flat_map(|(name, value)| [&name[..], value]));
    let id = || Arrival::derived_id(&format!("{stream}/{entry_id}"), &contents);
    let event = event_from(stream, fields, None).or_else(|_| event_from(stream, fields, Some(&id())));
    event.map(Arrival::from).unwrap_or_else(|fault| {
        let (headers, body) = headers_and_body(fields);
        envelope::salvage(stream, headers, body, &id(), fault)
    })
}
