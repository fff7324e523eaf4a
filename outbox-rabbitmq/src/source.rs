use std::fmt;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use lapin::Connection;
use lapin::tcp::OwnedTLSConfig;
use lapin::types::ShortString;
use tokio::time::{Instant, timeout};
use txoutbox_core::consumer::{Batch, Streams, Subscription, exact_topics};
use txoutbox_core::{BoxError, Error, ErrorKind, Result, Source};

use crate::connect::Connector;
use crate::reader::{Assignment, Reader};
use crate::transport::FlowControl;

const IDLE: Duration = Duration::from_millis(500);
/// How often the queues' messages are counted while an event waits for its predecessor.
const COUNT_INTERVAL: Duration = Duration::from_millis(250);

/// Receives RabbitMQ queues and streams. One of a consumer's processes reads each at a time.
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
/// Relay::new(store, RabbitMqPublisher::connect(url)?).drain().await?;
///
/// let source = RabbitMqSource::connect(url)?.queue(topic);
/// inbox.consumer("counting").from(source).on(count).drain().await?;
/// assert_eq!(inbox.state().await, 1);
/// # Ok(()) }
/// ```
#[must_use]
pub struct RabbitMqSource {
    connector: Connector,
    queues: Vec<String>,
    server: Option<String>,
    pub(crate) at_latest: bool,
    /// Each queue has a reader, from the first use on.
    pub(crate) readers: Vec<Reader>,
    next_count: Instant,
}

impl RabbitMqSource {
    /// Connects as [`RabbitMqPublisher::connect`](crate::RabbitMqPublisher::connect) does.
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
        Self {
            connector,
            queues: Vec::new(),
            server: None,
            at_latest: false,
            readers: Vec::new(),
            next_count: Instant::now(),
        }
    }

    /// Adds a queue or a stream, which is read once it exists. An event's topic is its routing key.
    pub fn queue(mut self, queue: impl Into<String>) -> Self {
        self.queues.push(queue.into());
        self.queues.sort_unstable();
        self.queues.dedup();
        self
    }

    /// Passes over what a stream holds when the consumer first sees it. A queue is then refused.
    pub fn start_at_latest(mut self) -> Self {
        self.at_latest = true;
        self
    }

    /// Keeps the positions of its streams apart from those of the same names on another server or virtual host, which a
    /// consumer of both needs. The label is stored, so under a new one a stream is new to the consumer.
    pub fn server_label(mut self, label: impl Into<String>) -> Self {
        self.server = Some(label.into());
        self
    }

    pub(crate) fn make_readers(&mut self) -> Result<()> {
        let wrong = || Error::new(ErrorKind::Config, "name a RabbitMQ queue, of 1 to 255 bytes");
        if self.queues.is_empty() {
            return Err(wrong());
        }
        if self.readers.len() == self.queues.len() {
            return Ok(());
        }
        let reader = |name: &String| {
            let name = ShortString::try_new(&**name).ok().filter(|_| !name.is_empty()).ok_or_else(wrong)?;
            Ok(Reader::new(
                name,
                self.server.as_deref(),
                &self.connector,
                FlowControl::for_one_of(self.queues.len()),
            ))
        };
        self.readers = self.queues.iter().map(reader).collect::<Result<_>>()?;
        Ok(())
    }

    /// Whether the broker has sent all that the queues hold, if it is time to ask. That nothing has come says little,
    /// since the broker waits for acknowledgements.
    async fn has_been_sent_all(&mut self, subscription: &Subscription) -> bool {
        if !subscription.has_early_events() || Instant::now() < self.next_count {
            return false;
        }
        let began = Instant::now();
        let answers = join_all(self.readers.iter_mut().map(Reader::has_been_sent_all)).await;
        self.next_count = Instant::now() + COUNT_INTERVAL.max(4 * began.elapsed());
        answers.into_iter().all(|has_all| has_all)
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
            let has_news = !batch.arrivals().is_empty() || self.readers.iter().any(Reader::is_interrupted);
            if has_news { Poll::Ready(None) } else { Poll::Pending }
        })
        .await
    }
}

#[async_trait]
impl Source for RabbitMqSource {
    /// A queue that fails is an error only if no other is being read. Otherwise the next survey tells of it.
    async fn receive(&mut self, subscription: &Subscription) -> Result<Batch> {
        if !self.readers.iter().any(Reader::is_assigned) {
            let message =
                "no queue is assigned; drive the source with a `Feed`, and have a wrapper forward `streams`";
            return Err(Error::new(ErrorKind::Config, message));
        }
        let is_any_read = self.readers.iter().any(Reader::is_subscribed);
        join_all(self.readers.iter_mut().map(|reader| reader.open(subscription, is_any_read))).await;

        let has_been_sent_all = self.has_been_sent_all(subscription).await;
        // The queues take turns at being first.
        self.readers.rotate_left(1);
        let mut batch = Batch::new();
        if self.readers.iter().any(Reader::is_subscribed)
            && let Ok(Some((place, cause))) = timeout(IDLE, self.fill(&mut batch)).await
        {
            self.readers[place].fail(cause, Duration::ZERO).await;
        } else if has_been_sent_all && !batch.is_full() {
            batch.reach_the_end();
        }
        if batch.arrivals().is_empty()
            && !self.readers.iter().any(Reader::is_subscribed)
            && let Some(error) = self.readers.iter().find_map(Reader::error)
        {
            return Err(error);
        }
        for reader in self.readers.iter().filter(|reader| reader.is_interrupted()) {
            batch.interrupt(&reader.stream_name);
        }
        Ok(batch)
    }

    async fn acknowledge(&mut self) -> Result<()> {
        join_all(self.readers.iter_mut().map(Reader::acknowledge)).await.into_iter().collect()
    }

    async fn close(&mut self) {
        self.readers.iter_mut().for_each(|reader| reader.inspector.disconnect());
        join_all(self.readers.iter_mut().map(|reader| reader.assign(Assignment::None))).await;
    }

    /// The default exchange gives a queue the topic of its name. AMQP does not show a queue's other bindings.
    fn topics(&self) -> Vec<String> {
        exact_topics(&self.queues)
    }

    fn streams(&mut self) -> Option<&mut dyn Streams> {
        Some(self)
    }

    async fn is_drained(&mut self, subscription: &Subscription) -> Result<bool> {
        self.make_readers()?;
        for reader in self.readers.iter_mut().filter(|reader| !reader.is_a_stream()) {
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
