//! A message's headers and payload, as its page shows them.

use txoutbox_core::{Event, printable};

const SHOWN_PAYLOAD_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub(crate) struct Contents {
    /// The id as the form gave it.
    pub event_id: String,
    pub headers: Vec<(String, String)>,
    pub payload: Option<String>,
}

impl Contents {
    pub(crate) fn of(event_id: &str, event: &Event) -> Self {
        let payload = event.payload().map(|payload| {
            let shown = match str::from_utf8(payload) {
                Ok(text) => {
                    let lines = text[..text.floor_char_boundary(SHOWN_PAYLOAD_BYTES)].lines();
                    Vec::from_iter(lines.map(|line| printable(&line.replace('\t', "    ")))).join("\n")
                }
                Err(_) => payload[..payload.len().min(SHOWN_PAYLOAD_BYTES)].escape_ascii().to_string(),
            };
            if payload.len() > SHOWN_PAYLOAD_BYTES {
                shown + "\n… see `outbox show` for the rest"
            } else {
                shown
            }
        });
        let headers =
            event.headers().iter().map(|(name, value)| (printable(name), printable(value))).collect();
        Self { event_id: event_id.to_owned(), headers, payload }
    }
}
