use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use auto_impl::auto_impl;

use super::{Batch, EarlyEvents, Fingerprint};
use crate::admin::{Gap, Outcome};
use crate::{Error, ErrorKind, Result, Store};

/// The events that one consumer has taken from its brokers and not yet handled. They are in the
/// database of its [`Inbox`](crate::Inbox), whose markers this can see.
///
/// Every write can be repeated, and none may leave a lock behind if the process freezes.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::Event;
/// use txoutbox::consumer::{Batch, Received};
/// use txoutbox::memory::MemoryInbox;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let (received, mut batch) = (MemoryInbox::<()>::new().received("shipping"), Batch::new());
/// batch.push("partition 0", Event::new("1", "orders"));
/// batch.set_position("partition 0", "17");
/// received.insert(&batch).await?;
/// received.insert(&batch).await?; // A redelivery adds nothing.
/// assert_eq!(received.load().await?.rows, 1);
/// assert_eq!(received.positions().await?["partition 0"], "17");
/// # Ok(()) }
/// ```
#[async_trait]
#[auto_impl(Arc, Box)]
pub trait Received: Send + Sync {
    /// The name that its rows and markers have. After a rename that is its first name, once its store has been used.
    fn consumer(&self) -> &str;

    /// The same consumer, which takes over all that a consumer named `former` has, and shares it with processes of that name.
    fn formerly(&self, former: &str) -> Result<Arc<dyn Received>> {
        let _ = former;
        Err(Error::new(ErrorKind::Config, "this consumer's store cannot rename it"))
    }

    /// The other consumers of this database that have a position in any of these streams.
    async fn other_readers(&self, streams: &[&str]) -> Result<Vec<String>> {
        let _ = streams;
        Ok(Vec::new())
    }

    /// The same rows as the relay sees them, with the consumer's own leases and pauses. It deletes a
    /// published row, and reports [`Leases::abandoned`](crate::store::Leases::abandoned).
    fn store(&self) -> Arc<dyn Store>;

    /// Those of the rows that wait for a predecessor.
    fn early(&self) -> &dyn EarlyEvents;

    /// Commits the batch's messages as fresh rows in their order, and its positions, all or nothing.
    /// It leaves out those that have a row or a marker. **Two calls that share a stream take turns.**
    ///
    /// A message with an [`early_rank`](super::Arrival::early_rank) gets an early row, with its link. If its event is early
    /// already, the lower rank and its link are kept. **The call fails if a message with no such rank has an early row,**
    /// since the later messages of its key would pass it.
    ///
    /// **It fails, with any kind but [`Unavailable`](crate::ErrorKind::Unavailable), if a stream's position is not the
    /// one that the batch [expects](Batch::expected).** Otherwise an error of kind
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) blames a message, and smaller batches follow. One of kind
    /// [`Other`](crate::ErrorKind::Other) does so only if it lasts.
    async fn insert(&self, batch: &Batch) -> Result<()>;

    /// Fails if no message could be stored now. It leaves no row.
    async fn try_writing(&self) -> Result<()>;

    /// The last position that was stored for each stream.
    async fn positions(&self) -> Result<BTreeMap<String, String>>;

    /// Whether batches of `stream` were stored, and none had a position. Only a database of an earlier release need tell.
    async fn was_read_without_position(&self, stream: &str) -> Result<bool> {
        let _ = stream;
        Ok(false)
    }

    /// What is left of the consumer's past.
    async fn history(&self) -> Result<History>;

    /// Keeps a gap for an operator, unless one with its id is there, or the event that it names has a row or a marker.
    async fn record_gap(&self, gap: &Gap) -> Result<()>;

    /// Commits a fingerprint for each of these event ids that has none, and no row or marker either. Keep it as long
    /// as a marker of that time, and while the id has a row or a marker.
    async fn claim(&self, claims: &[(&str, Fingerprint)]) -> Result<()>;

    /// The fingerprints of those of the event ids that have one.
    async fn claims(&self, event_ids: &[&str]) -> Result<HashMap<String, Fingerprint>>;

    /// How much is waiting.
    async fn load(&self) -> Result<Load>;

    /// Returns those of the events that have a marker.
    async fn applied(&self, event_ids: &[&str]) -> Result<Vec<String>>;

    /// What has become of those of the events that the consumer has received. **It reads one snapshot,** so that an event
    /// whose row gives way to a marker is seen as one or the other. Only a reconciliation needs it.
    async fn outcomes(&self, event_ids: &[&str]) -> Result<HashMap<String, Outcome>> {
        let _ = event_ids;
        Err(Error::new(ErrorKind::Config, "this consumer's store cannot say what has become of its events"))
    }

    /// The time by the clock that stamps the markers.
    async fn now(&self) -> Result<SystemTime> {
        Ok(SystemTime::now())
    }

    /// Gives these events markers, for work that was done outside any transaction.
    async fn mark(&self, event_ids: &[&str]) -> Result<()>;

    /// Notes that no handler has taken these events. Keep a note as long as a marker of that time.
    async fn skip(&self, event_ids: &[&str]) -> Result<()>;

    /// Keeps these events' rows as [skipped](crate::admin::State::Skipped), and raises their versions. Such a row holds no
    /// key, is in no [`Load`], and is not read until an operator retries it or a copy of it is inserted, which parks it as due.
    async fn keep_skipped(&self, event_ids: &[&str]) -> Result<()>;

    /// Deletes the oldest skipped rows until the rest are within `limits`, and returns how many.
    async fn trim_skipped(&self, limits: &SkippedLimits) -> Result<u64>;

    /// Adds 1 to [`Row::unfinished_runs`](crate::store::Row::unfinished_runs) of these events, and then lowers it
    /// to `runs` if it is higher. So 0 clears it, and a caller that read it before that cannot bring it back.
    /// A recorded failure sets it to 1 if it is counted and the number is higher, and otherwise to 0.
    async fn record_runs(&self, event_ids: &[&str], runs: u32) -> Result<()>;
}

/// How much a consumer keeps of the events that no handler took.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SkippedLimits {
    /// For how long after they were received, or `None` for ever.
    pub retention: Option<Duration>,
    /// The most rows.
    pub rows: u64,
    /// The most bytes.
    pub bytes: u64,
}

impl Default for SkippedLimits {
    fn default() -> Self {
        Self { retention: Some(crate::Relay::DEFAULT_RETENTION), rows: 100_000, bytes: 256 << 20 }
    }
}

/// What is left of a consumer's past. It says whether a log can be read again with no event applied twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct History {
    /// Whether the consumer has a row or a marker, or has lost a marker.
    pub has_had_events: bool,
    /// If cleanup has deleted any of its markers, the time that they were all older than.
    pub markers_expired_before: Option<SystemTime>,
}

/// The size of a consumer's backlog. Bytes are those of [`Event::size`](crate::Event::size).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    /// All rows but the early ones, so also those that are held or dead.
    pub rows: u64,
    /// Their size, in bytes.
    pub bytes: u64,
    /// The rows that are not failing or dead, held behind such a row, or waiting for a paused topic.
    pub runnable_rows: u64,
    /// The size of the runnable rows, in bytes.
    pub runnable_bytes: u64,
    /// The rows that wait for a predecessor.
    pub early_rows: u64,
    /// Their size, in bytes.
    pub early_bytes: u64,
    runnable: Vec<TopicLoad>,
}

/// Runnable rows that wait for one topic: that of their key's first held row, or else their own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicLoad {
    topic: String,
    rows: u64,
    bytes: u64,
}

impl TopicLoad {
    /// A topic's backlog, with this many `rows` and `bytes`.
    pub fn new(topic: impl Into<String>, rows: u64, bytes: u64) -> Self {
        Self { topic: topic.into(), rows, bytes }
    }
}

impl Load {
    /// A backlog of so many `rows` and `bytes`, of which some are `runnable`.
    pub fn new(rows: u64, bytes: u64, runnable: impl IntoIterator<Item = TopicLoad>) -> Self {
        let runnable = Vec::from_iter(runnable);
        Self {
            rows,
            bytes,
            runnable_rows: runnable.iter().map(|part| part.rows).sum(),
            runnable_bytes: runnable.iter().map(|part| part.bytes).sum(),
            runnable,
            ..Self::default()
        }
    }

    /// Takes the rows that wait for these topics out of the runnable ones.
    pub(super) fn block(&mut self, topics: &HashSet<String>) {
        for part in self.runnable.extract_if(.., |part| topics.contains(&part.topic)) {
            self.runnable_rows = self.runnable_rows.saturating_sub(part.rows);
            self.runnable_bytes = self.runnable_bytes.saturating_sub(part.bytes);
        }
    }
}
