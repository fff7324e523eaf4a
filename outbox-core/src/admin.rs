//! What an operator can ask of an outbox, and do to it.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use auto_impl::auto_impl;
use serde::Serialize;
use uuid::Uuid;

use crate::{Error, Event, Result};

/// The operator's queries. They are safe beside running relays and writers.
#[async_trait]
#[auto_impl(Arc, Box)]
pub trait Admin: Send + Sync {
    /// The backlog and the live relays. It reads no published row.
    async fn status(&self) -> Result<Status>;

    /// Up to `limit` matching rows, newest first. To get the next page, pass the last
    /// [`Entry::id`] as `before`.
    async fn list(&self, filter: &Filter, before: Option<i64>, limit: usize) -> Result<Vec<Entry>>;

    /// One event, with its payload and headers. It fails for a row that cannot be read.
    async fn event(&self, event_id: Uuid) -> Result<Option<Event>>;

    /// Like [`event`](Self::event), for a consumer's event, whose id may be any text.
    async fn event_named(&self, event_id: &str) -> Result<Option<Event>> {
        match event_id.parse() {
            Ok(event_id) => self.event(event_id).await,
            Err(_) => Ok(None),
        }
    }

    /// How many rows [`repair`](Self::repair) would change.
    async fn preview(&self, repair: Repair, filter: &Filter) -> Result<u64>;

    /// Repairs the matching rows in short batches, and returns how many it changed. After each batch
    /// it reports the count so far.
    async fn repair(&self, repair: Repair, filter: &Filter, progress: Progress<'_>) -> Result<u64>;

    /// Pauses or resumes a topic for every relay. Its messages wait, and hold their keys.
    async fn set_paused(&self, topic: &str, paused: bool) -> Result<()>;

    /// Deletes rows that were published longer ago than `retention`, in short batches, and returns
    /// how many.
    async fn cleanup(&self, retention: Duration, progress: Progress<'_>) -> Result<u64>;

    /// Forgets inbox markers older than `retention`, and returns how many. An event that comes again
    /// after its marker has gone is applied again.
    async fn cleanup_inbox(&self, retention: Duration, progress: Progress<'_>) -> Result<u64>;

    /// Forgets version gates that have not moved for `retention`, and returns how many.
    async fn cleanup_versions(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        let _ = (retention, progress);
        Err(Error::new(crate::ErrorKind::Config, "this store cannot expire version gates"))
    }
}

/// Hears how many rows a long operation has done so far. Pass `&|_| ()` to ignore that.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);

/// What to do to rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Repair {
    /// Makes dead and failing rows due now, with their attempts reset.
    Retry,
    /// Deletes rows, which releases their keys. Unless the filter names event ids or states, it
    /// takes only dead rows.
    Discard,
    /// Sends published rows again, under their event ids.
    Replay,
}

/// Where a row stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// Due and unpublished. As a filter it includes failing and held rows.
    Pending,
    /// Pending, and its last publish did not succeed.
    Failing,
    /// Pending, behind a failing or dead row of its key.
    Held,
    /// Its delivery time has not come.
    Scheduled,
    /// It waits for an operator.
    Dead,
    /// The broker has acknowledged it.
    Published,
}

impl State {
    /// Every state.
    pub const ALL: &[Self] =
        &[Self::Pending, Self::Failing, Self::Held, Self::Scheduled, Self::Dead, Self::Published];

    /// The name in the command and in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Failing => "failing",
            Self::Held => "held",
            Self::Scheduled => "scheduled",
            Self::Dead => "dead",
            Self::Published => "published",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for State {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|state| state.as_str().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|state| state.as_str()).collect();
            Error::invalid(format!("{name:?} is not a state; choose from {}", names.join(", ")))
        })
    }
}

/// Selects the rows that meet all of its conditions. The default selects every row.
#[derive(Clone, Default)]
#[non_exhaustive]
#[must_use]
pub struct Filter {
    /// Any of these events. An empty list selects no row.
    pub event_ids: Option<Vec<Uuid>>,
    /// Set by [`events_named`](Self::events_named), for a store whose event ids are any text. It takes
    /// the place of `event_ids` there.
    pub event_names: Option<Vec<String>>,
    /// Any of these states, if there are any.
    pub states: Vec<State>,
    /// This topic.
    pub topic: Option<String>,
    /// This key or order key.
    pub key: Option<String>,
    /// Enqueued at or after this time.
    pub since: Option<SystemTime>,
    /// Enqueued before this time.
    pub until: Option<SystemTime>,
}

impl Filter {
    /// Selects one event.
    pub fn event(event_id: Uuid) -> Self {
        Self::events([event_id])
    }

    /// Selects these events.
    pub fn events(event_ids: impl IntoIterator<Item = Uuid>) -> Self {
        Self { event_ids: Some(event_ids.into_iter().collect()), ..Self::default() }
    }

    /// Selects these events of a consumer, whose ids may be any text.
    pub fn events_named(event_ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let names: Vec<String> = event_ids.into_iter().map(Into::into).collect();
        let uuids = Self::events(names.iter().filter_map(|name| name.parse().ok()));
        Self { event_names: Some(names), ..uuids }
    }

    /// Narrows it to these states.
    pub fn states(mut self, states: &[State]) -> Self {
        self.states = states.to_vec();
        self
    }

    /// Narrows it to a topic.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.topic = Some(topic.into());
        self
    }

    /// Narrows it to a key or order key.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Narrows it to rows enqueued at or after this time.
    pub fn since(self, time: SystemTime) -> Self {
        Self { since: Some(time), ..self }
    }

    /// Narrows it to rows enqueued before this time.
    pub fn until(self, time: SystemTime) -> Self {
        Self { until: Some(time), ..self }
    }
}

// Keys often name a person.
impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filter")
            .field("event_ids", &self.event_ids)
            .field("states", &self.states)
            .field("topic", &self.topic)
            .finish_non_exhaustive()
    }
}

impl Repair {
    /// The states of the rows that this repair may touch under `filter`. A row must also match the
    /// filter itself.
    pub fn states(self, filter: &Filter) -> &'static [State] {
        match self {
            Self::Retry => &[State::Dead, State::Failing],
            Self::Replay => &[State::Published],
            Self::Discard if filter.event_ids.is_none() && filter.states.is_empty() => &[State::Dead],
            Self::Discard => State::ALL,
        }
    }
}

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

/// The state of an outbox.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// All topics together.
    #[serde(flatten)]
    pub backlog: Backlog,
    /// Each topic that has unpublished rows or is paused.
    pub topics: Vec<TopicStatus>,
    /// The live relays.
    pub relays: Vec<RelayStatus>,
    /// The replication slot, if change data capture is set up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<SlotStatus>,
    /// What keeps messages from arriving or from keeping their order, though no count shows it. Each
    /// names its fix.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<String>,
}

/// Counts of unpublished rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Backlog {
    /// Due, unpublished and not dead.
    pub pending: u64,
    /// The pending rows that are behind a failing or dead row.
    pub held: u64,
    /// Rows whose delivery time has not come.
    pub scheduled: u64,
    /// Rows that wait for an operator.
    pub dead: u64,
    /// How long the oldest pending row has been due, or 0 if there is none.
    pub oldest_pending_seconds: f64,
}

/// The state of one topic.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct TopicStatus {
    /// Which topic.
    pub topic: String,
    /// Its unpublished rows.
    #[serde(flatten)]
    pub backlog: Backlog,
    /// Whether an operator has paused it.
    pub paused: bool,
}

/// A live relay.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct RelayStatus {
    /// Its `HOSTNAME` variable or else `relay`, its process id, and a random part.
    pub id: String,
    /// How many shards it claims.
    pub shards: usize,
}

/// The state of a replication slot.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct SlotStatus {
    /// The slot's name.
    pub name: String,
    /// Whether a relay is reading it.
    pub active: bool,
    /// Whether the slot, its publication or log that it needs has gone.
    pub lost: bool,
    /// How much log has been written and not yet confirmed.
    pub lag_bytes: u64,
    /// How much log the server keeps for the slot.
    pub retained_bytes: u64,
}
