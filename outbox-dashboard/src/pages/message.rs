//! One message.

use std::sync::Arc;

use askama::Template;
use axum::response::Response;
use txoutbox_core::admin::{Entry, State};
use txoutbox_core::{Admin, printable};

use super::frame::{Frame, respond};
use super::receipts::{add_receipts, blocker};
use super::rows::Row;
use crate::contents::Contents;
use crate::masking::Masking;
use crate::queries::{Cost, PageError};
use crate::text;
use crate::visit::Visit;
use crate::watch::Member;

#[derive(Template)]
#[template(path = "message.html")]
struct Message<'a> {
    frame: Frame<'a>,
    row: Row,
    blocker: Option<Row>,
    is_revealed: bool,
    contents: Result<Contents, PageError>,
    errors: Vec<PageError>,
}

async fn masked_contents(visit: &Visit, member: &Member, entry: &Entry) -> Result<Contents, PageError> {
    let event_id = entry.event_id.clone();
    let query = async move |admin: Arc<dyn Admin>| admin.header_names(&event_id).await;
    let names = visit.query(member, Cost::Indexed, query).await?;
    Ok(Contents {
        event_id: entry.event_id.clone(),
        headers: names.iter().map(|name| (printable(name), "••••••".to_owned())).collect(),
        payload: entry.payload_bytes.map(|bytes| format!("{} bytes, masked.", text::count(bytes))),
    })
}

pub(crate) async fn message(visit: &Visit, member: &Member, entry: Entry) -> Result<Response, PageError> {
    let frame = Frame::new(visit, "");
    let is_this = |contents: &Contents| {
        contents.event_id == entry.event_id || visit.params.raw("id") == Some(&contents.event_id)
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
    let mut errors = Vec::from_iter(asked.as_ref().err().cloned());
    errors.extend(add_receipts(visit, member, std::slice::from_mut(&mut row)).await);
    let blocker = asked.ok().flatten().map(|entry| Row::new(visit, member, entry));
    Ok(respond(&Message { frame, row, blocker, is_revealed, contents, errors }))
}
