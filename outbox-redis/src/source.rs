use std::fmt;

use async_trait::async_trait;
use redis::{Client, Cmd, FromRedisValue, Value, cmd};
use txoutbox_core::consumer::{Batch, Subscription};
use txoutbox_core::{Error, ErrorKind, Result, Source, tracing};

use crate::link::{Link, client};
use crate::wire::{self, Fields};

const BEGINNING: &str = "0-0";
const IDLE_MILLISECONDS: u32 = 500;
/// Redis limits a reply only by its entries, so their number follows their size. It begins with one, which may be large.
const MAX_COUNT: usize = 1000;
const REPLY_BYTES: usize = 2 << 20;

/// Receives one stream from its beginning, in one process at a time. It keeps its position in the consumer's database, and
/// needs no group.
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
/// Relay::new(store, RedisPublisher::connect(url)?).run_until_empty(std::future::pending()).await?;
///
/// let source = RedisSource::connect(url, topic)?;
/// inbox.consumer("counting").from(source).on(count).run_until_empty(std::future::pending()).await?;
/// assert_eq!(inbox.state().await, 1);
/// # Ok(()) }
/// ```
#[must_use]
pub struct RedisSource {
    link: Link,
    stream: String,
    server: Option<String>,
    /// The id of the last entry that is stored, once it is known.
    position: Option<String>,
    unacknowledged: Option<String>,
    count: usize,
    /// Entries are trimmed from the front, so only a reader that is behind can miss some.
    may_be_behind: bool,
}

impl RedisSource {
    /// A source with a client that the service already has. It opens a connection of its own.
    pub fn new(client: Client, stream: impl Into<String>) -> Self {
        let link = Link::new(client);
        let stream = stream.into();
        Self {
            link,
            stream,
            server: None,
            position: None,
            unacknowledged: None,
            count: 1,
            may_be_behind: true,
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

    fn name(&self) -> String {
        match &self.server {
            Some(server) => format!("redis@{server:?}/{}", self.stream),
            None => format!("redis/{}", self.stream),
        }
    }

    async fn stored_position(&self, subscription: &Subscription) -> Result<String> {
        Ok(subscription.position(&self.name()).await?.unwrap_or(BEGINNING.to_owned()))
    }

    async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        self.link.ask(command).await.map_err(|cause| {
            Error::new(ErrorKind::Unavailable, format!("cannot read the Redis stream {:?}", self.stream))
                .with_source(cause)
        })
    }

    async fn has_any(&self, from: &str, to: &str) -> Result<bool> {
        let found: Vec<Value> =
            self.ask(cmd("XRANGE").arg(&self.stream).arg(from).arg(to).arg("COUNT").arg(1)).await?;
        Ok(!found.is_empty())
    }
}

#[async_trait]
impl Source for RedisSource {
    async fn receive(&mut self, subscription: &Subscription) -> Result<Batch> {
        let position = match self.position.take() {
            Some(position) => position,
            None => self.stored_position(subscription).await?,
        };
        let was_behind = std::mem::replace(&mut self.may_be_behind, true);
        let mut read = cmd("XREAD");
        read.arg("COUNT")
            .arg(self.count)
            .arg("BLOCK")
            .arg(IDLE_MILLISECONDS)
            .arg("STREAMS")
            .arg(&self.stream)
            .arg(&position);
        let reply: Option<Vec<(Value, Vec<Value>)>> = self.ask(&read).await?;
        let entries = reply.into_iter().flatten().flat_map(|(_, entries)| entries);
        let entries: Vec<(String, Fields)> =
            entries
                .map(redis::from_redis_value)
                .collect::<Result<_, _>>()
                .map_err(|_| Error::new(ErrorKind::Other, "Redis's reply is not a list of entries"))?;
        if was_behind && !entries.is_empty() && position != BEGINNING && !self.has_any("-", &position).await?
        {
            tracing::error!(stream = ?self.stream, "the stream is trimmed past our position, so entries may be lost");
        }

        let mut batch = Batch::new();
        let name = self.name();
        entries.iter().for_each(|(id, fields)| batch.push(&name, wire::arrival(&self.stream, id, fields)));
        self.unacknowledged = entries.last().map(|(id, _)| id.clone());
        self.unacknowledged.iter().for_each(|id| batch.set_position(&name, id));
        self.position = Some(position);
        self.may_be_behind = entries.len() == self.count;
        if let Some(largest) = batch.arrivals().iter().map(|arrival| arrival.event().size()).max() {
            self.count = (REPLY_BYTES / largest.max(1)).clamp(1, MAX_COUNT.min(self.count * 4));
        }
        Ok(batch)
    }

    /// The position was stored with the batch.
    async fn acknowledge(&mut self) -> Result<()> {
        self.position = self.unacknowledged.take().or(self.position.take());
        Ok(())
    }

    async fn close(&mut self) {
        self.position = None;
        self.unacknowledged = None;
        self.may_be_behind = true;
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    async fn is_drained(&mut self, subscription: &Subscription) -> Result<bool> {
        let after = format!("({}", self.stored_position(subscription).await?);
        Ok(!self.has_any(&after, "+").await?)
    }
}

impl fmt::Debug for RedisSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisSource").field("stream", &self.stream).finish_non_exhaustive()
    }
}
