use std::fmt;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use async_nats::connection::State;
use async_nats::jetstream::{self, Context};
use async_nats::{Client, ConnectOptions};
use async_trait::async_trait;
use tokio::sync::watch;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, timeout};
use txoutbox_core::consumer::{Batch, Streams, Subscription};
use txoutbox_core::{BoxError, Error, ErrorKind, Result, Source};

use crate::discovery::Discovery;
use crate::logs::Assignments;
use crate::names::Names;
use crate::nodes::Nodes;
use crate::reader::{Kind, Reader};
use crate::server_errors::ServerErrors;
use crate::{NatsPublisher, durable};

const IDLE: Duration = Duration::from_millis(500);
/// How often an idle source looks whether its connection was lost.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);
/// A cluster drops the requests that it gets during an election.
const CLUSTERS_TIMEOUT: Duration = Duration::from_millis(1500);
const ACK_TIMEOUT: Duration = Duration::from_secs(5);
const BATCH_MESSAGES: usize = 1000;
const BATCH_BYTES: usize = 2 << 20;
const CONNECTION_LOST: &str = "the connection was lost, as also happens at a subject or a header that the client cannot \
                               parse; the next messages are fetched singly";

/// Receives JetStream subjects. One of a consumer's processes reads a stream at a time. Give all subjects of a
/// stream to one source, so that they stay in order.
///
/// From an outbox through the broker to a handler.
///
#[cfg_attr(with_servers, doc = "```")]
#[cfg_attr(not(with_servers), doc = "```no_run")]
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_nats as nats; }
/// use txoutbox::nats::{NatsPublisher, NatsSource};
/// use txoutbox::memory::{MemoryInbox, MemoryStore, MemoryTransaction};
/// use txoutbox::{Event, Message, Relay};
///
/// async fn count(total: &mut MemoryTransaction<u32>, _: Event) -> txoutbox::Result<()> {
///     **total += 1;
///     Ok(())
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # let url = &*std::env::var("TEST_NATS_URL")?;
/// # let topic = &*format!("example_{}", txoutbox::Uuid::now_v7().simple());
/// # txoutbox::nats::async_nats::jetstream::new(txoutbox::nats::async_nats::connect(url).await?).create_stream(topic).await?;
/// let (store, inbox) = (MemoryStore::new(), MemoryInbox::new());
/// store.enqueue(Message::new(topic, "paid").key("order-42"))?;
/// Relay::new(store, NatsPublisher::connect(url).await?).drain().await?;
///
/// let source = NatsSource::connect(url).await?.subject(topic);
/// inbox.consumer("counting").from(source).on(count).drain().await?;
/// assert_eq!(inbox.state().await, 1);
/// # Ok(()) }
/// ```
#[must_use]
pub struct NatsSource {
    pub(crate) nodes: Nodes,
    server_errors: watch::Receiver<ServerErrors>,
    pub(crate) context: Context,
    pub(crate) subjects: Vec<Discovery>,
    pub(crate) names: Names,
    pub(crate) from_latest: bool,
    /// One for each stream that the last survey could look at.
    pub(crate) readers: Vec<Reader>,
    pub(crate) assigned: Assignments,
    /// The number of the connection of the last survey.
    connection: u64,
}

impl NatsSource {
    /// A source on a client that the service already has.
    pub fn new(client: Client) -> Self {
        Self::on(NatsPublisher::new(client))
    }

    fn on(NatsPublisher { nodes, server_errors, .. }: NatsPublisher) -> Self {
        Self {
            context: jetstream::new(nodes.client.clone()),
            nodes,
            server_errors,
            subjects: Vec::new(),
            names: Names::default(),
            from_latest: false,
            readers: Vec::new(),
            assigned: Assignments::new(),
            connection: 0,
        }
    }

    /// Connects as [`NatsPublisher::connect`] does.
    pub async fn connect(urls: &str) -> Result<Self> {
        Ok(Self::on(NatsPublisher::connect(urls).await?))
    }

    /// Connects as [`NatsPublisher::connect_with`] does.
    pub async fn connect_with(urls: &str, options: ConnectOptions) -> Result<Self> {
        Ok(Self::on(NatsPublisher::connect_with(urls, options).await?))
    }

    /// Adds a subject, which may have wildcards.
    pub fn subject(mut self, subject: impl Into<String>) -> Self {
        self.subjects.push(Discovery::new(subject.into()));
        self.subjects.sort_unstable_by(|a, b| a.subject.cmp(&b.subject));
        self.subjects.dedup_by(|a, b| a.subject == b.subject);
        self
    }

    /// Passes over what a limits stream holds when the consumer first sees a subject. A stream that is created later is
    /// read from its start.
    pub fn start_at_latest(self) -> Self {
        Self { from_latest: true, ..self }
    }

    /// Keeps its positions apart from those of streams of the same name in another cluster or account, which a consumer
    /// of both needs. The label is stored, so under a new one the source starts afresh.
    pub fn server_label(mut self, label: impl Into<String>) -> Self {
        self.names.server_label = Some(label.into());
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        let is_subject = |Discovery { subject, .. }: &Discovery| {
            !subject.contains(char::is_whitespace) && subject.split('.').all(|token| !token.is_empty())
        };
        if self.subjects.is_empty() || !self.subjects.iter().all(is_subject) {
            return Err(Error::new(
                ErrorKind::Config,
                "name a NATS subject, with no space and no empty token",
            ));
        }
        for (place, Discovery { subject, .. }) in self.subjects.iter().enumerate() {
            if let Some(other) =
                self.subjects[..place].iter().find(|other| crate::wire::overlap(subject, &other.subject))
            {
                let message = format!(
                    "the NATS subjects {:?} and {subject:?} overlap; name each message once",
                    other.subject
                );
                return Err(Error::new(ErrorKind::Config, message));
            }
        }
        Ok(())
    }

    /// Waits a little for a connection. On a new one, nothing is read before it is verified.
    pub(crate) async fn connect_or_fail(&mut self) -> Result<(), BoxError> {
        if !self.nodes.connects().await {
            return Err("not connected".into());
        }
        if self.nodes.is_cluster() {
            self.context.set_timeout(CLUSTERS_TIMEOUT);
        }
        let connection = self.nodes.connection();
        if connection != self.connection {
            self.cut_all_short().await;
            self.connection = connection;
        }
        Ok(())
    }

    async fn cut_all_short(&mut self) {
        for reader in &mut self.readers {
            reader.cut_short(&self.context, &self.assigned).await;
        }
    }

    /// The client reconnects by itself, and would meet the same message again without a word.
    fn check_the_connection(&self) -> Result<(), BoxError> {
        let is_kept = self.nodes.is_connected() && self.nodes.connection() == self.connection;
        if is_kept { Ok(()) } else { Err(CONNECTION_LOST.into()) }
    }

    async fn read(&mut self, subscription: &Subscription) -> Result<Batch, BoxError> {
        self.check_the_connection()?;
        let mut batch = Batch::new();
        // Each stream in turn is the first to fill the batch.
        let turn = usize::from(!self.readers.is_empty());
        self.readers.rotate_left(turn);
        for place in 0..self.readers.len() {
            let reader = &mut self.readers[place];
            if reader.should_open(&self.assigned) && !batch.is_full() {
                let opened = reader.open(&self.context, &mut self.assigned, subscription, &mut batch).await;
                self.isolate(place, opened).await?;
            }
        }
        if batch.arrivals().is_empty() && !self.readers.iter().any(|reader| reader.must_be_verified) {
            let is_idle = self.take_deliveries().await?;
            for place in 0..self.readers.len() {
                let finished =
                    self.readers[place].finish(&self.context, is_idle, &mut self.assigned, &mut batch).await;
                self.isolate(place, finished).await?;
            }
        }
        self.check_the_connection()?;
        for reader in self.readers.iter().filter(|reader| reader.must_be_verified) {
            reader.assigned_logs(&self.assigned).into_iter().for_each(|log| batch.interrupt(log));
        }
        if !self.readers.iter().any(|reader| reader.may_have_a_backlog(&self.assigned)) {
            batch.reach_the_end();
        }
        Ok(batch)
    }

    /// Waits for messages, and has the readers take a batch of them. It returns whether it has waited in vain.
    async fn take_deliveries(&mut self) -> Result<bool, BoxError> {
        let began = Instant::now();
        while began.elapsed() < IDLE {
            // Tokio's budget would end each batch after 128 messages.
            let taking = unconstrained(poll_fn(|context| poll_deliveries(&mut self.readers, context)));
            let taken = timeout(LOOK_INTERVAL, taking).await;
            self.check_the_connection()?;
            let Ok(failures) = taken else { continue };
            for (place, failure) in failures {
                self.isolate(place, Err(failure)).await?;
            }
            return Ok(false);
        }
        Ok(true)
    }

    /// Leaves one stream's failure to the next survey, so that the others go on. With no others it is the source's.
    async fn isolate(&mut self, place: usize, outcome: Result<(), BoxError>) -> Result<(), BoxError> {
        let Err(cause) = outcome else { return Ok(()) };
        self.check_the_connection()?;
        if self.readers.iter().filter(|reader| reader.is_assigned(&self.assigned)).count() <= 1 {
            return self.nodes.or_leave(Err(stream_error(self.readers[place].stream_name(), cause).into()));
        }
        self.readers[place].note_failure(cause.to_string());
        self.readers[place].cut_short(&self.context, &self.assigned).await;
        Ok(())
    }

    pub(crate) fn error(&self, cause: BoxError) -> Error {
        let cause = match self.nodes.client.connection_state() {
            State::Connected => cause,
            _ => self.server_errors.borrow().not_connected().into(),
        };
        cause
            .downcast()
            .map_or_else(|cause| read_error("cannot read from JetStream".to_owned(), cause), |error| *error)
    }
}

/// It is ready once any reader has taken a message or failed, and gives the failures with their readers' places.
fn poll_deliveries(
    readers: &mut [Reader],
    context: &mut std::task::Context<'_>,
) -> Poll<Vec<(usize, BoxError)>> {
    let mut messages = 0;
    let mut bytes = 0;
    let mut failures = Vec::new();
    for (place, reader) in readers.iter_mut().enumerate() {
        let Some(delivery) = &mut reader.delivery else { continue };
        // A queue's next message comes only after an acknowledgement, or is the same one again.
        let most = if matches!(reader.kind, Kind::Logs(_)) { BATCH_MESSAGES } else { 1 };
        while delivery.taken.len() < most && messages < BATCH_MESSAGES && bytes < BATCH_BYTES {
            match delivery.poll_take(context) {
                Poll::Pending => break,
                Poll::Ready(Ok(size)) => bytes += size,
                Poll::Ready(Err(failure)) => {
                    failures.push((place, failure));
                    break;
                }
            }
            messages += 1;
        }
    }
    if messages == 0 && failures.is_empty() { Poll::Pending } else { Poll::Ready(failures) }
}

pub(crate) fn stream_error(stream: &str, cause: BoxError) -> Error {
    read_error(format!("cannot read the JetStream stream {stream:?}"), cause)
}

/// An outage, unless the cause is a wrong setting.
fn read_error(message: String, cause: BoxError) -> Error {
    let is_config = cause.downcast_ref().is_some_and(|error: &Error| error.kind() == ErrorKind::Config);
    let kind = if is_config { ErrorKind::Config } else { ErrorKind::Unavailable };
    Error::new(kind, message).with_source(cause)
}

#[async_trait]
impl Source for NatsSource {
    async fn receive(&mut self, subscription: &Subscription) -> Result<Batch> {
        let batch = self.read(subscription).await.map_err(|cause| self.error(cause));
        if batch.is_err() {
            self.readers.iter_mut().for_each(|reader| reader.unacknowledged = None);
            self.cut_all_short().await;
        }
        batch
    }

    async fn acknowledge(&mut self) -> Result<()> {
        let replies =
            Vec::from_iter(self.readers.iter_mut().filter_map(|reader| reader.unacknowledged.take()));
        for reply in replies {
            // An empty request acknowledges, and the server confirms that.
            timeout(ACK_TIMEOUT, self.nodes.client.request(reply, Default::default()))
                .await
                .map_err(|late| self.error(late.into()))?
                .map_err(|error| self.error(error.into()))?;
        }
        Ok(())
    }

    async fn close(&mut self) {
        self.assigned.clear();
        for mut reader in std::mem::take(&mut self.readers) {
            reader.close(&self.context).await;
        }
    }

    fn topics(&self) -> Vec<String> {
        self.subjects.iter().map(|discovery| discovery.subject.clone()).collect()
    }

    fn streams(&mut self) -> Option<&mut dyn Streams> {
        Some(self)
    }

    async fn is_drained(&mut self, subscription: &Subscription) -> Result<bool> {
        for reader in self.readers.iter().filter(|reader| matches!(reader.kind, Kind::Queue { .. })) {
            let info = durable::inspect(&reader.stream, &reader.subjects, subscription).await;
            let info = info.map_err(|cause| stream_error(reader.stream_name(), cause))?;
            if info.is_none_or(|info| info.num_pending > 0 || info.num_ack_pending > 0) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl fmt::Debug for NatsSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subjects = Vec::from_iter(self.subjects.iter().map(|discovery| &discovery.subject));
        f.debug_struct("NatsSource").field("subjects", &subjects).finish_non_exhaustive()
    }
}
