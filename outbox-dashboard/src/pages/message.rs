//! One message.

use std::sync::Arc;

use askama::Template;
use axum::response::Response;
use txoutbox_core::admin::{Entry, State};
use txoutbox_core::{Admin, Event, printable};

use super::receipts::{add_receipts, blocker};
use super::rows::Row;
use super::{Frame, respond};
use crate::lookups::{Cost, Gap};
use crate::masking::Masking;
use crate::text;
use crate::visit::Visit;
use crate::watch::Member;

const SHOWN_PAYLOAD_BYTES: usize = 64 << 10;

/// What a reveal shows.
#[derive(Clone)]
pub(crate) struct Contents {
    /// As it was asked for.
    event_id: String,
    headers: Vec<(String, String)>,
    payload: Option<String>,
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

#[derive(Template)]
#[template(path = "message.html")]
struct Message<'a> {
    frame: Frame<'a>,
    row: Row,
    blocker: Option<Row>,
    is_revealed: bool,
    contents: Result<Contents, Gap>,
    gaps: Vec<Gap>,
}

async fn masked_contents(visit: &Visit, member: &Member, entry: &Entry) -> Result<Contents, Gap> {
    let event_id = entry.event_id.clone();
    let name = (format!("headers {event_id}"), Cost::Indexed);
    let names = visit
        .look(member, name, async move |admin: Arc<dyn Admin>| admin.header_names(&event_id).await)
        .await?;
    Ok(Contents {
        event_id: entry.event_id.clone(),
        headers: names.value.iter().map(|name| (printable(name), "••••••".to_owned())).collect(),
        payload: entry.payload_bytes.map(|bytes| format!("{} bytes, masked.", text::count(bytes))),
    })
}

pub(crate) async fn message(visit: &Visit, member: &Member, entry: Entry) -> Result<Response, Gap> {
    let frame = Frame::new(visit, "");
    let is_this = |contents: &Contents| {
        contents.event_id == entry.event_id || visit.place.raw("id") == Some(&contents.event_id)
    };
    let revealed = frame
        .outcome
        .as_ref()
        .and_then(|outcome| outcome.revealed.clone())
        .filter(|it| is_this(it) && frame.may("reveal"));
    let is_revealed = revealed.is_some();
    let contents = if let Some(contents) = revealed {
        Ok(contents)
    } else {
        masked_contents(visit, member, &entry).await
    };
    let held_key = entry.order_key.clone().or(entry.key.clone()).filter(|_| entry.state == State::Held);
    let asked = if let Some(key) = held_key { blocker(visit, member, key).await } else { Ok(None) };
    let mut row = if is_revealed {
        Row::showing(visit, member, entry, Masking::NONE)
    } else {
        Row::new(visit, member, entry)
    };
    let mut gaps = Vec::from_iter(asked.as_ref().err().cloned());
    gaps.extend(add_receipts(visit, member, std::slice::from_mut(&mut row)).await);
    let blocker = asked.ok().flatten().map(|entry| Row::new(visit, member, entry));
    Ok(respond(&Message { frame, row, blocker, is_revealed, contents, gaps }))
}
