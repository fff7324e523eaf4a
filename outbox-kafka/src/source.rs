use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use async_trait::async_trait;
use rdkafka::ClientConfig;
use tokio::time::{Instant, timeout};
use txoutbox_core::consumer::{Batch, Streams, Subscription};
use txoutbox_core::{Result, Rotating, Source};

use crate::client::Callbacks;
use crate::connection::{Connector, on_a_thread};
use crate::group::{Commits, Group};
use crate::lookup::Lookups;
use crate::partition::Partition;
use crate::reader::Reader;
use crate::survey::{Survey, Surveyor};
use crate::watermarks::Watermarks;
use crate::{Token, config};

/// A client's log and its request for a token queue up behind its messages, so one that is not polled is ended.
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Receives Kafka topics. Each partition is a stream, such as `kafka/orders/0`, whose position the consumer keeps in its
/// database. The positions are also committed to a group that has the consumer's name, for the tools that show lag.
///
/// From an outbox through the broker to a handler.
///
#[cfg_attr(with_servers, doc = "```")]
#[cfg_attr(not(with_servers), doc = "```no_run")]
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_kafka as kafka; }
/// use txoutbox::kafka::{KafkaPublisher, KafkaSource};
/// use txoutbox::memory::{MemoryInbox, MemoryStore, MemoryTransaction};
/// use txoutbox::{Event, Message, Relay};
///
/// async fn count(total: &mut MemoryTransaction<u32>, _: Event) -> txoutbox::Result<()> {
///     **total += 1;
///     Ok(())
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # let brokers = &*std::env::var("TEST_KAFKA_BROKERS")?;
/// # let topic = &*format!("example_{}", txoutbox::Uuid::now_v7().simple());
/// # use txoutbox::kafka::rdkafka::{ClientConfig, admin};
/// # let client: admin::AdminClient<_> = ClientConfig::new().set("bootstrap.servers", brokers).create()?;
/// # client.create_topics([&admin::NewTopic::new(topic, 1, admin::TopicReplication::Fixed(1))], &Default::default()).await?;
/// let (store, inbox) = (MemoryStore::new(), MemoryInbox::new());
/// store.enqueue(Message::new(topic, "paid").key("order-42"))?;
/// Relay::new(store, KafkaPublisher::connect(brokers)?).drain().await?;
///
/// let source = KafkaSource::connect(brokers)?.topic(topic);
/// inbox.consumer("counting").from(source).on(count).drain().await?;
/// assert_eq!(inbox.state().await, 1);
/// # Ok(()) }
/// ```
#[must_use]
pub struct KafkaSource {
    pub(crate) connector: Connector,
    pub(crate) topics: Vec<String>,
    pub(crate) from_latest: bool,
    pub(crate) server: Option<String>,
    pub(crate) reader: Reader,
    pub(crate) surveyor: Surveyor,
    pub(crate) watermarks: Watermarks,
    pub(crate) lookups: Lookups,
    pub(crate) group: Group,
    /// The last survey.
    pub(crate) survey: Survey,
    /// The group's offsets, if they were asked for since then.
    pub(crate) commits: Option<Commits>,
    /// The partitions that were being read at an error. Each is tried alone before it is read again.
    pub(crate) suspects: BTreeSet<Partition>,
    pub(crate) obstacles: BTreeMap<Partition, Obstacle>,
    /// The ends of the last batch.
    unacknowledged: Vec<(Partition, i64)>,
    received_at: Instant,
}

/// A batch that cannot be unpacked.
pub(crate) struct Obstacle {
    pub offset: i64,
    pub cause: String,
    pub found_at: Instant,
}

impl KafkaSource {
    /// A source with any librdkafka properties. Those that would void a guarantee are refused. It does not
    /// wait for the broker.
    pub fn new(config: &ClientConfig) -> Result<Self> {
        Ok(Self {
            from_latest: config::starts_at_latest(config)?,
            connector: Connector { config: config::for_consumer(config)?, callbacks: Callbacks::default() },
            topics: Vec::new(),
            server: None,
            reader: Reader::default(),
            surveyor: Surveyor::default(),
            watermarks: Watermarks::default(),
            lookups: Lookups::default(),
            group: Group::default(),
            survey: Survey::default(),
            commits: None,
            suspects: BTreeSet::new(),
            obstacles: BTreeMap::new(),
            unacknowledged: Vec::new(),
            received_at: Instant::now(),
        })
    }

    /// The same for `sasl.mechanism=OAUTHBEARER`, with tokens of your own.
    pub fn with_tokens(config: &ClientConfig, tokens: Rotating<Token>) -> Result<Self> {
        let mut source = Self::new(config)?;
        source.connector.callbacks = Callbacks::new(Some(tokens));
        Ok(source)
    }

    /// A source for `host:port`, or several with commas between them.
    pub fn connect(brokers: &str) -> Result<Self> {
        Self::new(ClientConfig::new().set("bootstrap.servers", brokers))
    }

    /// Adds a topic.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.topics.push(topic.into());
        self.topics.sort_unstable();
        self.topics.dedup();
        self
    }

    /// Passes over what a topic holds when the consumer first sees it.
    pub fn start_at_latest(mut self) -> Self {
        self.from_latest = true;
        self
    }

    /// Lets consumers in other databases use the same group, which is otherwise refused. **Each database gets every
    /// message**, and the group's lag is that of whichever committed last.
    pub fn share_group(mut self) -> Self {
        self.group.is_shared = true;
        self
    }

    /// Keeps its positions apart from those of a topic of the same name in another cluster, which a consumer of both
    /// needs. The label is stored, in names such as `kafka@label/orders/0`, so under a new one the topics are new.
    pub fn server_label(mut self, label: impl Into<String>) -> Self {
        self.server = Some(label.into());
        self
    }

    fn commit(&mut self) {
        if let Some(connection) = &self.surveyor.connection {
            self.group.commit(&self.connector, connection);
        }
    }
}

#[async_trait]
impl Source for KafkaSource {
    async fn receive(&mut self, subscription: &Subscription) -> Result<Batch> {
        self.group.identify(subscription).await?;
        self.commit();
        let polled = self.reader.receive(&self.connector, subscription.room()).await?;
        self.received_at = Instant::now();
        self.suspects.extend(polled.suspects);
        self.unacknowledged = polled.ends;
        Ok(polled.batch)
    }

    /// The positions were stored with the batch, so nothing waits for the commit.
    async fn acknowledge(&mut self) -> Result<()> {
        let ends = self.unacknowledged.drain(..);
        self.group.note_stored(ends.filter(|(partition, _)| self.reader.has(partition)));
        Ok(())
    }

    async fn close(&mut self) {
        self.unacknowledged.clear();
        let reader = std::mem::take(&mut self.reader).disconnect();
        let group = self.group.leave(std::mem::take(&mut self.surveyor).connection);
        let others = (self.lookups.connection.take(), std::mem::take(&mut self.watermarks));
        let others = on_a_thread(move || drop(others));
        drop(timeout(CLOSE_TIMEOUT, futures::future::join3(reader, group, others)).await);
    }

    async fn keep_alive(&mut self) {
        self.commit();
        self.lookups.serve();
        self.watermarks.serve();
        if let Some(connection) = &self.surveyor.connection {
            connection.serve();
        }
        if self.received_at.elapsed() >= LONGEST_PAUSE {
            self.reader.disconnect().await;
        }
    }

    fn topics(&self) -> Vec<String> {
        self.topics.clone()
    }

    fn streams(&mut self) -> Option<&mut dyn Streams> {
        Some(self)
    }

    /// It has only logs.
    async fn is_drained(&mut self, _: &Subscription) -> Result<bool> {
        Ok(true)
    }
}

impl fmt::Debug for KafkaSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaSource").field("topics", &self.topics).finish_non_exhaustive()
    }
}
