//! What relays say of themselves.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::Result;

/// Keeps each relay's last [`Report`], for a dashboard in another process.
#[async_trait]
pub trait Reports: Send + Sync {
    /// Keeps a relay's report in place of its last. A relay calls this at most once a second, when it has news.
    async fn record(&self, report: &Report) -> Result<()>;

    /// The last report of each relay, and of some that have ended.
    async fn latest(&self) -> Result<Vec<Report>>;
}

/// What a relay tells operators in other processes, since no row shows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// The relay's id.
    pub relay: String,
    /// When it started, in seconds since 1970 by its own clock.
    #[serde(rename = "started")]
    pub started_unix_seconds: u64,
    /// How many messages it has published since.
    pub published: u64,
    /// The sum of their times from enqueue to acknowledgement.
    #[serde(rename = "latency_millis")]
    pub latency_sum_millis: u64,
    /// A topic that it cannot send to.
    pub stall: Option<Stall>,
    /// Its calls to the database fail, though it may keep its lease.
    pub store_fails: bool,
    /// The database or the broker refuses its credentials.
    pub refused: bool,
    /// How many of a consumer's sources cannot be received from, or stored.
    pub unavailable_sources: usize,
}

/// A topic whose broker or handler is unavailable, or does not answer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stall {
    /// The first such topic, by name.
    pub topic: String,
    /// How many there are.
    pub topics: usize,
    /// What its last send said, or `None` if that has not ended.
    pub error: Option<String>,
}
