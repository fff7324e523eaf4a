//! What an operator sees of rows.

use std::fmt;
use std::time::SystemTime;

use serde::Serialize;

use super::State;

/// A row, without its payload and headers.
#[derive(Clone)]
#[non_exhaustive]
pub struct Entry {
    /// Rises in enqueue order.
    pub id: i64,
    /// The event id as it is stored.
    pub event_id: String,
    /// Where it stands.
    pub state: State,
    /// Its topic.
    pub topic: String,
    /// The broker's key.
    pub key: Option<String>,
    /// The order key, if the writer gave one.
    pub order_key: Option<String>,
    /// Its event type.
    pub event_type: Option<String>,
    /// The payload's length, or `None` for a tombstone.
    pub payload_bytes: Option<u64>,
    /// How many attempts have been counted.
    pub attempts: u32,
    /// Why its last publish did not succeed.
    pub last_error: Option<String>,
    /// How many rows are held behind this one, if it is failing or dead.
    pub held: u64,
    /// When it was enqueued.
    pub created_at: SystemTime,
    /// When it is next due, if it waits for a time.
    pub due_at: Option<SystemTime>,
    /// When it was published.
    pub published_at: Option<SystemTime>,
}

impl Entry {
    /// An entry with only these fields filled in.
    pub fn new(id: i64, event_id: String, state: State, topic: String, created_at: SystemTime) -> Self {
        Self {
            id,
            event_id,
            state,
            topic,
            key: None,
            order_key: None,
            event_type: None,
            payload_bytes: None,
            attempts: 0,
            last_error: None,
            held: 0,
            created_at,
            due_at: None,
            published_at: None,
        }
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry")
            .field("event_id", &self.event_id)
            .field("state", &self.state)
            .field("topic", &self.topic)
            .field("attempts", &self.attempts)
            .field("last_error", &self.last_error)
            .finish_non_exhaustive()
    }
}

/// Rows that are failing or dead on one topic, with one error.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// [`State::Dead`] or [`State::Failing`].
    pub state: State,
    /// Their topic.
    pub topic: String,
    /// Their last error.
    pub error: String,
    /// How many there are.
    pub rows: u64,
    /// The most attempts of any. An outage counts none.
    pub attempts: u32,
}

impl Failure {
    /// A group of `rows`.
    pub fn new(state: State, topic: String, error: String, rows: u64, attempts: u32) -> Self {
        Self { state, topic, error, rows, attempts }
    }
}

/// What has become of an event that a consumer has received. If several are true, the first of them counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Outcome {
    /// An operator has discarded it, and a marker stops its copies.
    Discarded,
    /// A handler's work has committed.
    Applied,
    /// It has a row: it is pending, early or dead.
    Waiting,
    /// No handler took it, or a layer dropped it. A replay offers it to the handlers again.
    Skipped,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Discarded => "discarded",
            Self::Applied => "applied",
            Self::Waiting => "waiting",
            Self::Skipped => "skipped",
        })
    }
}

/// That a consumer in the same database has handled an event.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Receipt {
    /// Whose inbox it is.
    pub consumer: String,
    /// Which event.
    pub event_id: String,
    /// When the event was applied, skipped or discarded.
    pub at: SystemTime,
    /// An operator discarded the event, and the consumer never applied it.
    pub discarded: bool,
    /// No handler took the event.
    pub skipped: bool,
}

impl Receipt {
    /// That `consumer` applied the event.
    pub fn new(consumer: String, event_id: String, at: SystemTime) -> Self {
        Self { consumer, event_id, at, discarded: false, skipped: false }
    }

    /// Whether the event was applied, skipped or discarded.
    pub fn outcome(&self) -> Outcome {
        if self.discarded {
            Outcome::Discarded
        } else if self.skipped {
            Outcome::Skipped
        } else {
            Outcome::Applied
        }
    }
}
