//! How an outbox is doing.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Gap, StreamStatus};

/// The state of an outbox.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The consumer whose events these are, or `None` for an outbox.
    #[serde(skip)]
    pub consumer: Option<String>,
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
    /// Where a consumer is in each of its logs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub streams: Vec<StreamStatus>,
    /// How many events a consumer keeps that no handler took.
    pub skipped: u64,
    /// The same for each of their hundred commonest types. Events with no type are under empty text.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub skipped_types: BTreeMap<String, u64>,
    /// How many of a consumer's gaps are open.
    pub gaps: u64,
    /// The oldest twenty of them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub open_gaps: Vec<Gap>,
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
    /// A consumer's pending rows that wait for an earlier event of their key to arrive.
    pub early: u64,
    /// Rows whose delivery time has not come.
    pub scheduled: u64,
    /// Rows that wait for an operator.
    pub dead: u64,
    /// How long the oldest pending row has been due, or 0 if there is none.
    pub oldest_pending_seconds: f64,
}

/// Counts add up, and the age is the greater.
impl std::ops::AddAssign for Backlog {
    fn add_assign(&mut self, more: Self) {
        self.pending += more.pending;
        self.held += more.held;
        self.early += more.early;
        self.scheduled += more.scheduled;
        self.dead += more.dead;
        self.oldest_pending_seconds = self.oldest_pending_seconds.max(more.oldest_pending_seconds);
    }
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
    /// Its `HOSTNAME` variable or else `relay` or `consumer`, its process id, and a random part.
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
