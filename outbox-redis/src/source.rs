use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use redis::Client;
use txoutbox_core::consumer::{Batch, Streams, Subscription, exact_topics};
use txoutbox_core::{Result, Source};

use crate::link::{Link, client};
use crate::log::{EntryId, Log};
use crate::reader::Reader;

pub(crate) const PREFIX: &str = "redis-stream";

/// Receives one stream, in one process at a time. Its position is in the consumer's database, so it needs no group.
///
/// From an outbox through the broker to a handler.
///
#[cfg_attr(with_servers, doc = "```")]
#[cfg_attr(not(with_servers), doc = "```no_run")]
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_redis as redis; }
/// use txoutbox::redis::{RedisPublisher, RedisSource};
/// use txoutbox::memory::{MemoryInbox, MemoryStore, MemoryTransaction};
/// use txoutbox::{Event, Message, Relay};
///
/// async fn count(total: &mut MemoryTransaction<u32>, _: Event) -> txoutbox::Result<()> {
///     **total += 1;
///     Ok(())
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # let url = &*std::env::var("TEST_REDIS_URL")?;
/// # let topic = &*format!("example_{}", txoutbox::Uuid::now_v7().simple());
/// let (store, inbox) = (MemoryStore::new(), MemoryInbox::new());
/// store.enqueue(Message::new(topic, "paid").key("order-42"))?;
/// Relay::new(store, RedisPublisher::connect(url)?).drain().await?;
///
/// let source = RedisSource::connect(url, topic)?;
/// inbox.consumer("counting").from(source).on(count).drain().await?;
/// assert_eq!(inbox.state().await, 1);
/// # Ok(()) }
/// ```
#[must_use]
pub struct RedisSource {
    pub(crate) log: Arc<Log>,
    server: Option<String>,
    pub(crate) from_latest: bool,
    /// There is one while the stream is assigned.
    pub(crate) reader: Option<Reader>,
    /// Where the source last doubted the stream. If it is assigned there again, the consumer has found nothing wrong.
    pub(crate) interrupted_at: Option<u64>,
    pub(crate) count: Option<Count>,
}

/// How far a count back from the stream's end has got. A long one outlasts the consumer's patience, and then goes on
/// at its next try.
#[derive(Clone, Copy)]
pub(crate) struct Count {
    pub target: EntryId,
    /// `number` entries have this id or a lower one.
    pub reached: EntryId,
    pub number: u64,
}

impl RedisSource {
    /// A source with a client that the service already has. It opens a connection of its own.
    pub fn new(client: Client, stream: impl Into<String>) -> Self {
        Self {
            log: Arc::new(Log { link: Link::new(client), key: stream.into() }),
            server: None,
            from_latest: false,
            reader: None,
            interrupted_at: None,
            count: None,
        }
    }

    /// A source for `redis://` or `rediss://`. It does not wait for the server.
    pub fn connect(url: &str, stream: impl Into<String>) -> Result<Self> {
        Ok(Self::new(client(url)?, stream))
    }

    /// Keeps its position apart from that of a stream of the same name on another server, which a consumer of both
    /// needs. The label is stored, so under a new one the source starts again from the beginning.
    pub fn server_label(self, label: impl Into<String>) -> Self {
        Self { server: Some(label.into()), ..self }
    }

    /// Passes over what the stream holds when the consumer first sees it.
    pub fn start_at_latest(self) -> Self {
        Self { from_latest: true, ..self }
    }

    pub(crate) fn name(&self, prefix: &str) -> String {
        match &self.server {
            Some(server) => format!("{prefix}@{server:?}/{}", self.log.key),
            None => format!("{prefix}/{}", self.log.key),
        }
    }
}

#[async_trait]
impl Source for RedisSource {
    async fn receive(&mut self, _: &Subscription) -> Result<Batch> {
        let name = self.name(PREFIX);
        let mut batch = Batch::new();
        if let Some(reader) = &mut self.reader
            && !reader.read(&name, &mut batch).await?
        {
            self.interrupted_at = Some(reader.number());
            batch.interrupt(&name);
        }
        Ok(batch)
    }

    /// The position was stored with the batch.
    async fn acknowledge(&mut self) -> Result<()> {
        Ok(())
    }

    async fn close(&mut self) {
        self.reader = None;
    }

    fn topics(&self) -> Vec<String> {
        exact_topics([&self.log.key])
    }

    fn streams(&mut self) -> Option<&mut dyn Streams> {
        Some(self)
    }

    async fn is_drained(&mut self, _: &Subscription) -> Result<bool> {
        Ok(true)
    }
}

impl fmt::Debug for RedisSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisSource").field("stream", &self.log.key).finish_non_exhaustive()
    }
}
