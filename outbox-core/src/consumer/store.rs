//! Storing a batch, even if the database refuses one of its messages.

use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::arrival::storable;
use super::calls::{BACKOFF, call};
use super::identity::settle_ids;
use super::links::Admission;
use super::{Arrival, Batch, Received};
use crate::{Error, ErrorKind, Event, Result, limits};

/// The header of a stand-in, which has its [`Original`].
const HEADER: &str = "outbox-refused";
/// An error of unknown cause may pass, so the message is blamed only after this many tries, which take about 5 s.
const TRIES: u32 = 9;

/// The texts that a stand-in's columns lack. Headers are stored as bytes, so any database can hold them there.
#[derive(Serialize, Deserialize)]
pub(super) struct Original {
    pub reason: String,
    topic: String,
    key: Option<String>,
    event_type: Option<String>,
}

impl Original {
    /// Reads the original's texts from `event`, if that is a stand-in.
    pub(super) fn of(event: &Event) -> Option<Self> {
        serde_json::from_str(event.headers().get(HEADER)?).ok()
    }

    /// The event as it arrived.
    pub(super) fn restore(self, stand_in: &Event) -> Event {
        let mut event = stand_in.clone().without_header(HEADER).with_topic(self.topic);
        if let Some(key) = self.key {
            event = event.with_key(key);
        }
        if let Some(event_type) = self.event_type {
            event = event.with_event_type(event_type);
        }
        event
    }
}

/// Inserts a batch, and returns `false` if a position is not the one that it expects.
pub(super) async fn insert(received: &dyn Received, batch: &Batch) -> Result<bool> {
    let Err(error) = call(received.insert(batch)).await else { return Ok(true) };
    let expected = || batch.streams().filter_map(|(stream, _)| Some((stream, batch.expected(stream)?)));
    if error.kind() == ErrorKind::Unavailable || expected().next().is_none() {
        return Err(error);
    }
    let positions = call(received.positions()).await?;
    let is_in_step =
        expected().all(|(stream, expected)| positions.get(stream).map_or("", |it| it) == expected);
    if is_in_step { Err(error) } else { Ok(false) }
}

/// Inserts the last of `parts` until none is left. A part that the database refuses is halved, until one message is
/// refused alone. Parts that are stored leave the list, so that the rest can be tried again after an outage.
///
/// It returns `false` if a position is not the one that they expect.
pub(super) async fn store(admission: &Admission, parts: &mut Vec<Batch>) -> Result<bool> {
    while let Some(batch) = parts.last_mut() {
        let is_stored = match (settle_and_insert(admission, batch).await, batch.arrivals.len()) {
            (Err(error), 1) if may_blame_a_message(&error) => store_alone(admission, batch, error).await?,
            (Err(error), 2..) if may_blame_a_message(&error) => {
                let first = batch.first_half();
                parts.push(first);
                continue;
            }
            (outcome, _) => outcome?,
        };
        if !is_stored {
            return Ok(false);
        }
        parts.pop();
    }
    Ok(true)
}

async fn settle_and_insert(admission: &Admission, batch: &mut Batch) -> Result<bool> {
    settle_ids(&*admission.received, &mut batch.arrivals).await?;
    let has_keys = batch.arrivals.iter().any(|arrival| arrival.order_key().is_some());
    match sort_and_insert(admission, batch).await {
        // Another process may have just stored one of the events as early, which a second look shows.
        Err(error) if has_keys && error.kind() != ErrorKind::Unavailable => {
            sort_and_insert(admission, batch).await
        }
        outcome => outcome,
    }
}

async fn sort_and_insert(admission: &Admission, batch: &Batch) -> Result<bool> {
    let Some(sorted) = admission.sort(batch).await? else { return insert(&*admission.received, batch).await };
    let is_stored = insert(&*admission.received, &sorted.batch).await?;
    admission.look_again(&sorted).await;
    Ok(is_stored)
}

fn may_blame_a_message(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Other)
}

/// Stores the one message of `batch`, which `refusal` has kept out, or else the most of it that the database takes.
async fn store_alone(admission: &Admission, batch: &mut Batch, mut refusal: Error) -> Result<bool> {
    for tries in 0..TRIES {
        if refusal.kind() != ErrorKind::Other {
            break;
        }
        sleep(BACKOFF.after(tries)).await;
        // A database that refuses everything has an outage.
        call(admission.received.try_writing()).await?;
        match settle_and_insert(admission, batch).await {
            Err(error) if may_blame_a_message(&error) => refusal = error,
            stored => return stored,
        }
    }
    for substitute in substitutes(&batch.arrivals[0], &refusal) {
        let mut batch = batch.clone();
        batch.arrivals[0] = substitute;
        match settle_and_insert(admission, &mut batch).await {
            Err(error) if may_blame_a_message(&error) => {}
            stored => return stored,
        }
    }
    Err(refusal)
}

/// Lists the dead rows that could be stored in place of a refused message, best first.
fn substitutes(arrival: &Arrival, refusal: &Error) -> Vec<Arrival> {
    let reason = format!("the database refused it: {refusal:#}");
    let mut substitutes = vec![stand_in(arrival, &reason)];
    // No handler could get a message that is past our own limits. Any other waits in the broker until it fits.
    if refusal.kind() == ErrorKind::InvalidInput && arrival.event().check_limits().is_err() {
        let reason = format!("it is stored without its contents, because {reason}");
        let emptied = arrival.clone().map_event(emptied).unreadable(ascii(&reason));
        let escaped = stand_in(&emptied, &reason);
        substitutes.extend([emptied, escaped]);
    }
    substitutes
}

/// The whole message, with only ASCII in its columns. It dies when it is first run, and a retry runs the original.
fn stand_in(arrival: &Arrival, reason: &str) -> Arrival {
    let event = arrival.event();
    let original = Original {
        reason: reason.to_owned(),
        topic: event.topic().to_owned(),
        key: event.key().map(str::to_owned),
        event_type: event.event_type().map(str::to_owned),
    };
    let column = |text: &str| storable(ascii(text).as_bytes());
    let mut stand_in = Event::new(column(event.id()), column(event.topic()))
        .with_headers(event.headers().clone())
        .with_header(HEADER, serde_json::json!(original).to_string());
    if let Some(payload) = event.payload() {
        stand_in = stand_in.with_payload(payload.clone());
    }
    arrival.with_parts(stand_in, arrival.order_key().map(column), arrival.fault().map(ascii))
}

/// Removes the payload, and the headers too if they are too large.
fn emptied(event: Event) -> Event {
    match limits::check_headers(event.headers()) {
        Ok(()) => event.with_payload(""),
        Err(_) => event.with_payload("").with_headers(Default::default()),
    }
}

/// Text that is ASCII already stays as it is, so that an id still stops its copies and a key is still held.
fn ascii(text: &str) -> String {
    if text.is_ascii() { text.to_owned() } else { text.escape_default().to_string() }
}
