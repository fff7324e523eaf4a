use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};
use txoutbox_core::consumer::{Batch, Subscription};
use txoutbox_core::{Error, ErrorKind, Result, Rotating, Source};

use crate::client::Callbacks;
use crate::member::Member;
use crate::polled::{Ends, Polled};
use crate::{Token, config, wire};

const IDLE: Duration = Duration::from_millis(500);
/// The least that brokers allow by default.
const SHORTEST_SESSION: Duration = Duration::from_secs(6);
/// A client can forget every broker's address, so one that fails for this long is replaced.
const PATIENCE: Duration = Duration::from_secs(15);

/// Receives Kafka topics, in a group that has the consumer's name. A new group starts from the earliest message.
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
/// Relay::new(store, KafkaPublisher::connect(brokers)?).run_until_empty(std::future::pending()).await?;
///
/// let source = KafkaSource::connect(brokers)?.topic(topic);
/// inbox.consumer("counting").from(source).on(count).run_until_empty(std::future::pending()).await?;
/// assert_eq!(inbox.state().await, 1);
/// # Ok(()) }
/// ```
#[must_use]
pub struct KafkaSource {
    config: ClientConfig,
    topics: Vec<String>,
    from_latest: bool,
    tokens: Option<Rotating<Token>>,
    member: Option<Arc<Member>>,
    /// What has been polled and not yet returned.
    polled: Polled,
    /// Polls the next batch while the last is stored. Meanwhile nothing else may poll.
    ahead: Option<JoinHandle<Polled>>,
    /// The ends of the last batch.
    ends: Ends,
    paused: Option<TopicPartitionList>,
    /// Since when the client has reported errors, and the last one.
    failing: Option<(Instant, Option<KafkaError>)>,
}

impl KafkaSource {
    /// A source with any librdkafka properties. Those that would void a guarantee are refused. It does not
    /// wait for the broker.
    pub fn new(config: &ClientConfig) -> Result<Self> {
        let mut config = config::for_consumer(config)?;
        let from_latest = match config.get("auto.offset.reset").map(str::to_lowercase).as_deref() {
            None | Some("earliest" | "smallest" | "beginning") => false,
            Some("latest" | "largest" | "end") => true,
            Some(_) => {
                return Err(Error::new(ErrorKind::Config, "auto.offset.reset must be earliest or latest"));
            }
        };
        config.set("auto.offset.reset", "earliest");
        Ok(Self {
            config,
            topics: Default::default(),
            from_latest,
            tokens: None,
            member: None,
            polled: Polled::default(),
            ahead: None,
            ends: Ends::default(),
            paused: None,
            failing: None,
        })
    }

    /// The same for `sasl.mechanism=OAUTHBEARER`, with tokens of your own.
    pub fn with_tokens(config: &ClientConfig, tokens: Rotating<Token>) -> Result<Self> {
        let mut source = Self::new(config)?;
        source.tokens = Some(tokens);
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

    /// Passes over what a topic holds when the group first reads it.
    pub fn start_at_latest(mut self) -> Self {
        self.from_latest = true;
        self
    }

    async fn member(&mut self, subscription: &Subscription) -> Result<Arc<Member>> {
        if let Some(member) = &self.member {
            return Ok(Arc::clone(member));
        } else if self.topics.is_empty() || !self.topics.iter().all(|topic| wire::is_topic(topic)) {
            return Err(Error::new(
                ErrorKind::Config,
                "name a Kafka topic, of 1 to 249 letters, digits, '.', '_' and '-'",
            ));
        }
        // A member whose session ends while its coordinator fails over joins anew, and the group then waits a whole
        // session for its former self. Brokers take 9 to 14 s over that.
        let session = (2 * subscription.lease()).clamp(SHORTEST_SESSION, 10 * PATIENCE);
        // The client refuses a session that is longer than this.
        let longest = config::duration(&self.config, "max.poll.interval.ms");
        let mut config = self.config.clone();
        let session = session.min(longest);
        let mut defaults = vec![("group.id", subscription.consumer().to_owned())];
        // With the newer protocol, the broker sets these.
        if config.get("group.protocol") != Some("consumer") {
            defaults.extend([
                ("session.timeout.ms", session.as_millis().to_string()),
                ("heartbeat.interval.ms", "500".to_owned()),
            ]);
        }
        config.extend(
            defaults
                .into_iter()
                .filter(|(name, _)| self.config.get(name).is_none())
                .map(|(name, value)| (name.to_owned(), value)),
        );
        let callbacks = Callbacks::new(self.tokens.clone());
        let topics = self.topics.clone();
        let from_latest = self.from_latest;
        let (joined, member) = tokio::sync::oneshot::channel();
        // If nobody waits for it any more, it is dropped on that thread too.
        tokio::task::spawn_blocking(move || {
            drop(joined.send(Member::join(&config, callbacks, topics, from_latest)))
        });
        Ok(Arc::clone(self.member.insert(Arc::new(member.await.map_err(stopped)??))))
    }

    /// Waits until `deadline` for a message or an error.
    async fn poll_one(&mut self, member: &Member, deadline: Instant) {
        while let Ok(next) = timeout_at(deadline, member.consumer.recv()).await {
            let is_only_an_end = matches!(next, Err(KafkaError::PartitionEOF(_)));
            self.polled.keep(next);
            if !is_only_an_end {
                return;
            }
        }
    }

    async fn catch_up(&mut self) -> Result<()> {
        let Some(ahead) = &mut self.ahead else { return Ok(()) };
        match (ahead.await, self.ahead.take()) {
            (Ok(polled), _) => self.polled = polled,
            // The client has gone past messages that we lack.
            (Err(cause), _) => {
                drop(self.leave());
                return Err(stopped(cause));
            }
        }
        Ok(())
    }

    fn note_any_error(&mut self) {
        if let Some(error) = self.polled.error.take() {
            self.failing.get_or_insert((Instant::now(), None)).1 = Some(error);
        }
    }

    /// The client reports most errors once and then retries in silence, so the broker is asked.
    async fn explain(&mut self, member: Arc<Member>) -> Result<()> {
        let Some((since, error)) = self.failing.take() else { return Ok(()) };
        let is_the_groups = error.as_ref().is_some_and(|error| {
            matches!(error, KafkaError::MessageConsumptionFatal(_))
                || !matches!(
                    error.rdkafka_error_code(),
                    Some(
                        Code::BrokerTransportFailure
                            | Code::AllBrokersDown
                            | Code::UnknownTopicOrPartition
                            | Code::Resolve
                    )
                )
        });
        let probed = blocking(member, move |member| match error.filter(|_| is_the_groups) {
            Some(error) => Err(member.unavailable(error)),
            None => member.probe(),
        });
        let result = probed.await;
        if result.is_err() {
            self.failing = Some((since, None));
            let is_fatal =
                self.member.as_ref().is_some_and(|member| member.consumer.client().fatal_error().is_some());
            if is_fatal || since.elapsed() >= PATIENCE {
                self.close().await;
                self.failing = Some((Instant::now(), None));
            }
        }
        result
    }

    /// Dropping the client commits its offsets and leaves the group, and blocks meanwhile.
    fn leave(&mut self) -> tokio::sync::oneshot::Receiver<()> {
        self.polled = Polled::default();
        self.ahead = None;
        self.ends = Ends::default();
        self.paused = None;
        self.failing = None;
        let (left, waiting) = tokio::sync::oneshot::channel();
        if let Some(mut member) = self.member.take() {
            let _ = std::thread::Builder::new().spawn(move || {
                while let Err(shared) = Arc::try_unwrap(member) {
                    member = shared;
                    std::thread::sleep(Duration::from_millis(50));
                }
                drop(left);
            });
        }
        waiting
    }
}

async fn blocking<T: Send + 'static>(
    member: Arc<Member>,
    ask: impl FnOnce(&Member) -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(move || ask(&member)).await.map_err(stopped)?
}

fn stopped(cause: impl Into<txoutbox_core::BoxError>) -> Error {
    Error::new(ErrorKind::Other, "the Kafka client has stopped").with_source(cause)
}

#[async_trait]
impl Source for KafkaSource {
    async fn receive(&mut self, subscription: &Subscription) -> Result<Batch> {
        self.catch_up().await?;
        let member = self.member(subscription).await?;
        if let Some(paused) = &self.paused {
            member.consumer.resume(paused).map_err(|error| member.unavailable(error))?;
            self.paused = None;
        }
        if self.polled.batch.arrivals().is_empty() && self.polled.error.is_none() {
            self.poll_one(&member, Instant::now() + IDLE).await;
        }
        self.polled.top_up(&member);
        self.note_any_error();
        if self.polled.batch.arrivals().is_empty() {
            self.explain(Arc::clone(&member)).await?;
        }
        let Polled { batch, ends, .. } = std::mem::take(&mut self.polled);
        self.ends = ends;
        if batch.is_full() {
            let room = subscription.room().saturating_sub(batch.arrivals().len());
            self.ahead = Some(tokio::task::spawn_blocking(move || {
                let mut next = Polled { batch: Batch::with_room(room), ..Polled::default() };
                next.top_up(&member);
                next
            }));
        }
        Ok(batch)
    }

    /// The client commits stored offsets by itself. It refuses one of a partition that has moved on, whose
    /// next owner will bring repeats.
    async fn acknowledge(&mut self) -> Result<()> {
        let Some(member) = &self.member else { return Ok(()) };
        let mut offsets = TopicPartitionList::new();
        for ((topic, partition), end) in self.ends.drain() {
            offsets
                .add_partition_offset(&topic, partition, Offset::Offset(end))
                .map_err(|error| member.unavailable(error))?;
        }
        if let Err(error) = member.consumer.store_offsets(&offsets) {
            tracing::debug!(%error, "the partitions have moved");
        }
        Ok(())
    }

    async fn close(&mut self) {
        let _ = self.leave().await;
    }

    /// A member that does not poll holds up the group's rebalances, and is expelled in the end.
    async fn keep_alive(&mut self) {
        let (Ok(()), Some(member)) = (self.catch_up().await, self.member.clone()) else { return };
        let Ok(assigned) = member.consumer.assignment() else { return };
        if member.consumer.pause(&assigned).is_ok() {
            let paused = self.paused.get_or_insert_default();
            for one in assigned.elements() {
                if paused.find_partition(one.topic(), one.partition()).is_none() {
                    paused.add_partition(one.topic(), one.partition());
                }
            }
        }
        // A partition that is assigned just now can yield one message, which is kept for the next batch.
        self.poll_one(&member, Instant::now() + IDLE / 10).await;
        self.note_any_error();
    }

    async fn is_drained(&mut self, subscription: &Subscription) -> Result<bool> {
        let member = self.member(subscription).await?;
        blocking(member, |member| {
            member.probe().and_then(|()| member.is_at_the_end().map_err(|error| member.unavailable(error)))
        })
        .await
    }
}

impl Drop for KafkaSource {
    fn drop(&mut self) {
        drop(self.leave());
    }
}

impl fmt::Debug for KafkaSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaSource").field("topics", &self.topics).finish_non_exhaustive()
    }
}
