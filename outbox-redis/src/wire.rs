//! An event as the fields of a stream's entry, and back.

use redis::Cmd;
use txoutbox_core::consumer::{Arrival, text_headers};
use txoutbox_core::{Event, Result, envelope};

use crate::log::Entry;

const PAYLOAD: &str = "payload";

pub(crate) fn add_fields(command: &mut Cmd, event: &Event) {
    command.arg(PAYLOAD).arg(event.payload().map_or(&[][..], |payload| payload));
    for (name, value) in envelope::seal(event, None, usize::MAX, |name, _| name != PAYLOAD) {
        command.arg(name).arg(value);
    }
}

/// The body is the first field `payload`. Any further one is a header.
fn headers_and_body(fields: &[(Vec<u8>, Vec<u8>)]) -> (Vec<(String, String)>, Vec<u8>) {
    let body = fields.iter().position(|(name, _)| name == PAYLOAD.as_bytes());
    let others = fields.iter().enumerate().filter(|&(place, _)| Some(place) != body);
    let headers = text_headers(others.map(|(_, (name, value))| (name, value)));
    (headers, body.map(|place| fields[place].1.clone()).unwrap_or_default())
}

/// The event in an entry of `stream`. Its payload is the field `payload`, and the other fields are its headers. Its id is
/// the field `event-id`, else `fallback_id`.
pub fn event_from(stream: &str, fields: &[(Vec<u8>, Vec<u8>)], fallback_id: Option<&str>) -> Result<Event> {
    let (headers, body) = headers_and_body(fields);
    envelope::open_with_body(stream, headers, body, fallback_id)
}

pub(crate) fn arrival(stream: &str, Entry { id, fields }: &Entry) -> Arrival {
    if let Ok(event) = event_from(stream, fields, None) {
        return event.into();
    }
    let contents = Vec::from_iter(fields.iter().flat_map(|(name, value)| [&name[..], value]));
    let derived = Arrival::derived_id(&format!("{stream}/{id}"), &contents);
    match event_from(stream, fields, Some(&derived)) {
        Ok(event) => Arrival::from(event).with_unique_id(),
        Err(fault) => {
            let (headers, body) = headers_and_body(fields);
            envelope::salvage(stream, headers, body, &derived, fault)
        }
    }
}
