//! A batch of arrivals as a statement's parameters. Drivers and servers log a statement's text.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use txoutbox_core::consumer::{Arrival, Batch};
use txoutbox_core::{Error, ErrorKind, Event, Result};

use crate::database::Database;
use crate::holes;
use crate::statement::{Hole, Statement};

/// A row as `stage_arrivals` reads it. MariaDB has read a JSON null as text, so those are left out.
#[derive(Serialize)]
struct Staged<'a, T> {
    event_id: &'a str,
    stamp: i64,
    shard: u8,
    bytes: usize,
    topic: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    message_key: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    order_key: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    event_type: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fault: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    early_rank: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    link: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    headers: Option<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<T>,
}

fn staged<T>(
    arrival: &Arrival,
    headers: impl FnOnce(&[u8]) -> T,
    payload: impl FnOnce(&[u8]) -> T,
) -> Staged<'_, T> {
    let event = arrival.event();
    Staged {
        event_id: event.id(),
        stamp: new_stamp(),
        shard: arrival.shard(),
        bytes: event.size(),
        topic: event.topic(),
        message_key: event.key(),
        order_key: arrival.order_key(),
        event_type: event.event_type(),
        fault: arrival.fault(),
        early_rank: arrival.early_rank(),
        link: stored_link(arrival),
        headers: stored_headers(event).map(|json| headers(&json)),
        payload: event.payload().map(|bytes| payload(bytes)),
    }
}

/// The batch as a JSON array of rows. The two functions say what stands there for the contents.
pub fn rows_as_json<T: Serialize>(
    batch: &Batch,
    mut headers: impl FnMut(&[u8]) -> T,
    mut payload: impl FnMut(&[u8]) -> T,
) -> Result<String> {
    let rows =
        Vec::from_iter(batch.arrivals().iter().map(|arrival| staged(arrival, &mut headers, &mut payload)));
    serde_json::to_string(&rows)
        .map_err(|cause| Error::new(ErrorKind::Other, "cannot write a batch as JSON").with_source(cause))
}

/// Tells a row from a later one that gets its id.
pub fn new_stamp() -> i64 {
    fastrand::i64(0..)
}

/// The `link` column, which only an early row needs.
pub fn stored_link(arrival: &Arrival) -> Option<&str> {
    arrival.early_rank().and_then(|_| arrival.event().link())
}

/// The `headers` column.
pub fn stored_headers(event: &Event) -> Option<Vec<u8>> {
    Some(event.headers())
        .filter(|headers| !headers.is_empty())
        .and_then(|headers| serde_json::to_vec(headers).ok())
}

impl<D: 'static> Database<D> {
    /// The statement, with these parameters and the consumer's name.
    pub fn stage_arrivals(&self, holes: &[Hole<'_>]) -> Result<Statement> {
        let holes = [holes, &holes![consumer = self.owner.consumer_name()]].concat();
        self.received_statements.bind("stage_arrivals", &self.table, &holes)
    }

    pub(crate) fn stage_as_json(&self, batch: &Batch) -> Result<Statement> {
        let encode = |bytes: &[u8]| BASE64_STANDARD.encode(bytes);
        let rows = rows_as_json(batch, encode, encode)?;
        self.stage_arrivals(&holes![rows = rows.as_str()])
    }
}
