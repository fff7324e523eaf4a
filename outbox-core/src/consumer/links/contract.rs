use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;

use crate::Result;

/// A consumer's rows that wait for a predecessor. [`Received::insert`](crate::consumer::Received::insert) stores them,
/// and its store does not read them. The consumer decides when they go.
#[async_trait]
pub trait EarlyEvents: Send + Sync {
    /// What the database has of these events and keys, from one snapshot. Either list may be empty.
    async fn look(&self, event_ids: &[&str], keys: &[&str]) -> Result<Sighting>;

    /// The next `limit` keys that have an early event, in the order of their bytes.
    async fn keys(&self, after: Option<&str>, limit: usize) -> Result<Vec<String>>;

    /// The first `limit` early events of each key, by rank and then by arrival. They may be returned in any order.
    async fn first(&self, keys: &[&str], limit: usize) -> Result<Vec<EarlyEvent>>;

    /// Makes those of these events that are early the newest fresh rows, in this order, all or none. Two calls that share an
    /// event take turns.
    async fn admit(&self, event_ids: &[&str]) -> Result<()>;

    /// Notes that the consumer has given up on these events, unless it has [skipped](crate::consumer::Received::skip)
    /// them. A note expires as a marker does.
    async fn note_missing(&self, event_ids: &[&str]) -> Result<()>;

    /// Closes the gaps that name these events, which have come.
    async fn mend_gaps(&self, event_ids: &[&str]) -> Result<()>;
}

/// What a consumer's database has of an event. If several are true, the last of them counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    /// The consumer has given up on it.
    Missing,
    /// It has an early row.
    Early,
    /// It has another row or a marker, or was skipped.
    Admitted,
}

/// The answer to [`EarlyEvents::look`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sighting {
    /// Those of the events of which the database has anything.
    pub events: HashMap<String, Presence>,
    /// Those of the keys that have early events, each with the highest rank of those.
    pub last_ranks: HashMap<String, i64>,
    /// Whether any of the consumer's gaps names an event.
    pub has_gaps: bool,
}

/// An early row, without its contents.
#[derive(Clone)]
#[expect(missing_debug_implementations, reason = "keys often name a person")]
pub struct EarlyEvent {
    /// Its id.
    pub event_id: String,
    /// Its order key.
    pub key: String,
    /// The [rank](crate::consumer::Arrival::early_rank) with which it was stored.
    pub rank: i64,
    /// Its [link](crate::Event::link), if it came with one.
    pub link: Option<String>,
    /// A number that rises in the order of arrival.
    pub arrival: i64,
    /// The time since it was stored.
    pub age: Duration,
}
