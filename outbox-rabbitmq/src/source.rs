use std::fmt;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use lapin::Connection;
use lapin::tcp::OwnedTLSConfig;
use lapin::types::ShortString;
use tokio::time::timeout;
use txoutbox_core::consumer::{Batch, Subscription};
use txoutbox_core::{BoxError, Error, ErrorKind, Result, Source};

use crate::connect::Connector;
use crate::reader::Reader;

const IDLE: Duration = Duration::from_millis(500);

/// Receives RabbitMQ queues. One of a consumer's processes receives at a time.
///
/// Key order needs a classic queue, or one with `x-single-active-consumer`. It warns of any other.
///
/// From an outbox through the broker to a handler.
///
#[cfg_attr(with_servers, doc = "```")]
#[cfg_attr(not(with_servers), doc = "```no_run")]
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_rabbitmq as rabbitmq; }
/// use txoutbox::rabbitmq::{RabbitMqPublisher, RabbitMqSource};
/// use txoutbox::memory::{MemoryInbox, MemoryStore, MemoryTransaction};
/// use txoutbox::{Event, Message, Relay};
///
/// async fn count(total: &mut MemoryTransaction<u32>, _: Event) -> txoutbox::Result<()> {
///     **total += 1;
///     Ok(())
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # let url = &*std::env::var("TEST_AMQP_URL")?;
/// # let topic = &*format!("example_{}", txoutbox::Uuid::now_v7().simple());
/// # use txoutbox::rabbitmq::lapin::{Connection, options::QueueDeclareOptions};
/// # let connection = Connection::connect(url, Default::default()).await?;
/// # connection.create_channel().await?.queue_declare(topic.into(), QueueDeclareOptions::durable(), Default::default()).await?;
/// let (store, inbox) = (MemoryStore::new(), MemoryInbox::new());
/// store.enqueue(Message::new(topic, "paid").key("order-42"))?;
/// Relay::new(store, RabbitMqPublisher::connect(url)?).run_until_empty(std::future::pending()).await?;
///
/// let source = RabbitMqSource::connect(url)?.queue(topic);
/// inbox.consumer("counting").from(source).on(count).run_until_empty(std::future::pending()).await?;
/// assert_eq!(inbox.state().await, 1);
/// # Ok(()) }
/// ```
#[must_use]
pub struct RabbitMqSource {
    connector: Connector,
    queues: Vec<String>,
    /// One for each queue, from the first use on.
    readers: Vec<Reader>,
}

impl RabbitMqSource {
    /// As [`RabbitMqPublisher::connect`](crate::RabbitMqPublisher::connect).
    pub fn connect(url: &str) -> Result<Self> {
        Self::connect_with(url, OwnedTLSConfig::default)
    }

    /// Like [`connect`](Self::connect), with a private authority or a client certificate.
    pub fn connect_with(url: &str, tls: impl Fn() -> OwnedTLSConfig + Send + Sync + 'static) -> Result<Self> {
        Connector::to_urls(url, tls).map(Self::with)
    }

    /// A source that calls `connect` whenever it needs a connection, and closes that when it is done.
    ///
    /// Prefer [`connect`](Self::connect). On a connection that it did not open, the source prefetches only eight
    /// messages, and stops reading a queue at one that lapin cannot parse.
    pub fn new<F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = lapin::Result<Connection>> + Send + 'static,
    {
        Self::with(Connector::by_calling(connect))
    }

    fn with(connector: Connector) -> Self {
        Self { connector, queues: Vec::new(), readers: Vec::new() }
    }

    /// Adds a queue, which must exist. An event's topic is its routing key.
    pub fn queue(mut self, queue: impl Into<String>) -> Self {
        self.queues.push(queue.into());
        self.queues.sort_unstable();
        self.queues.dedup();
        self
    }

    fn make_readers(&mut self) -> Result<()> {
        let wrong = || Error::new(ErrorKind::Config, "name a RabbitMQ queue, of 1 to 255 bytes");
        if self.queues.is_empty() {
            return Err(wrong());
        }
        if self.readers.len() == self.queues.len() {
            return Ok(());
        }
        let reader = |name: &String| {
            let name = ShortString::try_new(&**name).ok().filter(|_| !name.is_empty()).ok_or_else(wrong)?;
            Ok(Reader::new(name, self.connector.fork()))
        };
        self.readers = self.queues.iter().map(reader).collect::<Result<_>>()?;
        Ok(())
    }

    /// Waits for a message, and then takes those that have come. It stops at a reader's error, and gives its place.
    async fn fill(&mut self, batch: &mut Batch) -> Option<(usize, BoxError)> {
        poll_fn(|cx| {
            for (place, reader) in self.readers.iter_mut().enumerate() {
                while !batch.is_full()
                    && let Poll::Ready(taken) = reader.poll_into(batch, cx)
                {
                    if let Err(cause) = taken {
                        return Poll::Ready(Some((place, cause)));
                    }
                }
            }
            if batch.arrivals().is_empty() { Poll::Pending } else { Poll::Ready(None) }
        })
        .await
    }
}

#[async_trait]
impl Source for RabbitMqSource {
    /// A queue that fails is an error between the batches of the others, which stay subscribed.
    async fn receive(&mut self, subscription: &Subscription) -> Result<Batch> {
        self.make_readers()?;
        if let Some(error) = self.readers.iter_mut().find_map(Reader::unreported_error) {
            return Err(error);
        }
        let is_any_read = self.readers.iter().any(Reader::is_subscribed);
        join_all(self.readers.iter_mut().map(|reader| reader.open(subscription, is_any_read))).await;

        // The queues take turns at being first.
        self.readers.rotate_left(1);
        let mut batch = Batch::new();
        if self.readers.iter().any(Reader::is_subscribed)
            && let Ok(Some((place, cause))) = timeout(IDLE, self.fill(&mut batch)).await
        {
            self.readers[place].fail(cause, Duration::ZERO).await;
        }
        if batch.arrivals().is_empty()
            && let Some(error) = self.readers.iter_mut().find_map(Reader::error)
        {
            return Err(error);
        }
        Ok(batch)
    }

    async fn acknowledge(&mut self) -> Result<()> {
        join_all(self.readers.iter_mut().map(Reader::acknowledge)).await.into_iter().collect()
    }

    async fn close(&mut self) {
        join_all(self.readers.iter_mut().map(Reader::leave)).await;
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    async fn is_drained(&mut self, subscription: &Subscription) -> Result<bool> {
        self.make_readers()?;
        for reader in &mut self.readers {
            if !reader.is_drained(subscription).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Drop for RabbitMqSource {
    fn drop(&mut self) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        for reader in self.readers.iter_mut().filter(|reader| reader.is_connected()) {
            runtime.spawn(reader.leave());
        }
    }
}

impl fmt::Debug for RabbitMqSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RabbitMqSource").field("queues", &self.queues).finish_non_exhaustive()
    }
}
