use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use async_nats::connection::State;
use async_nats::jetstream::consumer::pull::MessagesError;
use async_nats::jetstream::{self, Context, Message};
use async_nats::{Client, ConnectOptions, Subject};
use async_trait::async_trait;
use futures::stream::{BoxStream, SelectAll};
use futures::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use txoutbox_core::consumer::{Batch, Subscription};
use txoutbox_core::{BoxError, Error, ErrorKind, Result, Source};

use crate::NatsPublisher;
use crate::nodes::Nodes;
use crate::reader::{Reader, stream_with_majority};
use crate::server_errors::ServerErrors;

const IDLE: Duration = Duration::from_millis(500);
/// How often an idle source looks whether its connection was lost.
const LOOK_INTERVAL: Duration = Duration::from_millis(50);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A cluster drops the requests that it gets during an election.
const CLUSTERS_TIMEOUT: Duration = Duration::from_millis(1500);
const ACK_TIMEOUT: Duration = Duration::from_secs(5);

/// Receives JetStream subjects. One of a consumer's processes receives at a time. Give all subjects of a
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
/// Relay::new(store, NatsPublisher::connect(url).await?).run_until_empty(std::future::pending()).await?;
///
/// let source = NatsSource::connect(url).await?.subject(topic);
/// inbox.consumer("counting").from(source).on(count).run_until_empty(std::future::pending()).await?;
/// assert_eq!(inbox.state().await, 1);
/// # Ok(()) }
/// ```
#[must_use]
pub struct NatsSource {
    nodes: Nodes,
    server_errors: watch::Receiver<ServerErrors>,
    context: Context,
    /// When the source last saw that its node is part of the cluster.
    checked: Instant,
    subjects: Vec<String>,
    from_latest: bool,
    readers: Vec<Reader>,
    /// Each with its reader's place.
    messages: SelectAll<BoxStream<'static, (usize, Result<Message, MessagesError>)>>,
    /// The number of the connection on which the readers were opened.
    connection: u64,
    /// Whether the last read was cut short. The next message may then be one that the client cannot parse.
    was_interrupted: bool,
    /// Why messages could not be fetched after that.
    fetch_error: Option<BoxError>,
    /// The reply subjects of the last batch.
    unacknowledged: Vec<Subject>,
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
            checked: Instant::now(),
            subjects: Vec::new(),
            from_latest: false,
            readers: Vec::new(),
            messages: SelectAll::new(),
            connection: 0,
            was_interrupted: false,
            fetch_error: None,
            unacknowledged: Vec::new(),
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
        self.subjects.push(subject.into());
        self.subjects.sort_unstable();
        self.subjects.dedup();
        self
    }

    /// Passes over what a limits stream holds when the consumer first reads a subject.
    pub fn start_at_latest(self) -> Self {
        Self { from_latest: true, ..self }
    }

    async fn open(&mut self, subscription: &Subscription) -> Result<Vec<Reader>, BoxError> {
        if !self.nodes.connects().await {
            return Err("not connected".into());
        }
        if self.nodes.is_cluster() {
            self.context.set_timeout(CLUSTERS_TIMEOUT);
        }
        let mut streams = BTreeMap::<String, Vec<String>>::new();
        let mut readers = Vec::new();
        for subject in &self.subjects {
            let names = self.nodes.or_leave(streams_with(&self.context, subject).await)?;
            if names.is_empty() {
                return Err(format!("no JetStream stream has the subject {subject:?}; create one").into());
            }
            names.into_iter().for_each(|name| streams.entry(name).or_default().push(subject.clone()));
        }
        for (stream, subjects) in streams {
            let stream = self.nodes.or_leave(stream_with_majority(&self.context, &stream).await)?;
            readers.push(Reader::open(stream, subjects, self.from_latest, subscription).await?);
        }
        Ok(readers)
    }

    /// Reads one batch in the slow way that works for any message.
    async fn fetch(&mut self) -> Batch {
        let mut batch = Batch::new();
        self.fetch_error = None;
        for reader in &mut self.readers {
            match reader.fetch(&self.context, &mut batch).await {
                Ok(reply) => self.unacknowledged.extend(reply),
                Err(error) => self.fetch_error = Some(error),
            }
            reader.note_position(&mut batch);
        }
        batch
    }

    async fn close_readers(&mut self) {
        self.messages.clear();
        for reader in std::mem::take(&mut self.readers).into_iter().filter(|_| self.nodes.is_connected()) {
            reader.close(&self.context).await;
        }
    }

    /// The client reconnects by itself, and would meet the same message again without a word.
    fn check_the_connection(&self) -> Result<(), BoxError> {
        if self.nodes.is_connected() && self.nodes.connection() == self.connection {
            return Ok(());
        }
        let lost =
            "the connection was lost, as also happens at a subject or a header that the client cannot parse";
        Err(match &self.fetch_error {
            Some(error) => {
                format!("{lost}; reading such a message needs $JS.API.STREAM.MSG.GET, which failed: {error}")
            }
            None => format!("{lost}; the next messages are fetched singly"),
        }
        .into())
    }

    async fn read(&mut self, subscription: &Subscription) -> Result<Batch, BoxError> {
        let mut batch = Batch::new();
        if self.readers.is_empty() {
            self.readers = self.open(subscription).await?;
            self.connection = self.nodes.connection();
            if std::mem::take(&mut self.was_interrupted) {
                let fetched = self.fetch().await;
                if !fetched.arrivals().is_empty() {
                    // The readers' consumers would start before these messages.
                    self.close_readers().await;
                    return Ok(fetched);
                }
            }
            for (place, reader) in self.readers.iter().enumerate() {
                let messages = reader.messages(self.nodes.client.server_info().max_payload).await?;
                self.messages.push(messages.map(move |message| (place, message)).boxed());
                // Where it starts must last, even if no message comes.
                reader.note_position(&mut batch);
            }
        }
        let began = Instant::now();
        let mut next = loop {
            self.check_the_connection()?;
            match timeout(LOOK_INTERVAL, self.messages.next()).await {
                Err(_) if began.elapsed() < IDLE => {}
                next => break next.ok(),
            }
        };
        let is_idle = next.is_none();
        if !is_idle {
            self.checked = Instant::now();
        } else if self.checked.elapsed() >= CHECK_INTERVAL && self.nodes.is_cluster() {
            for reader in &self.readers {
                self.nodes.or_leave(stream_with_majority(&self.context, &reader.stream).await)?;
            }
            self.checked = Instant::now();
        }
        while let Some(item) = next {
            let (place, message) = item.ok_or("the subscription has ended")?;
            let message = message?;
            self.readers[place].take(&message, &mut batch)?;
            self.unacknowledged.extend(message.message.reply.filter(|_| self.readers[place].is_durable));
            next = if batch.is_full() { None } else { self.messages.next().now_or_never() };
        }
        self.readers.iter().filter(|_| !is_idle).for_each(|reader| reader.note_position(&mut batch));
        Ok(batch)
    }

    fn check(&self) -> Result<()> {
        let is_subject = |subject: &String| {
            !subject.contains(char::is_whitespace) && subject.split('.').all(|token| !token.is_empty())
        };
        if self.subjects.is_empty() || !self.subjects.iter().all(is_subject) {
            return Err(Error::new(
                ErrorKind::Config,
                "name a NATS subject, with no space and no empty token",
            ));
        }
        Ok(())
    }
}

/// A node that has lost its cluster answers with an error.
async fn streams_with(context: &Context, subject: &str) -> Result<Vec<String>, BoxError> {
    let answer: serde_json::Value =
        context.request("STREAM.NAMES", &serde_json::json!({ "subject": subject })).await?;
    if let Some(error) = answer["error"]["description"].as_str() {
        return Err(error.into());
    }
    Ok(serde_json::from_value::<Option<_>>(answer["streams"].clone())?.unwrap_or_default())
}

/// An outage, unless the cause is a wrong setting.
fn read_error(cause: BoxError) -> Error {
    let is_config = cause.downcast_ref().is_some_and(|error: &Error| error.kind() == ErrorKind::Config);
    let kind = if is_config { ErrorKind::Config } else { ErrorKind::Unavailable };
    Error::new(kind, "cannot read from JetStream").with_source(cause)
}

#[async_trait]
impl Source for NatsSource {
    async fn receive(&mut self, subscription: &Subscription) -> Result<Batch> {
        self.check()?;
        let batch = self.read(subscription).await;
        if batch.is_err() {
            self.was_interrupted |= !self.readers.is_empty();
            self.close().await;
        }
        batch.map_err(|cause| match self.nodes.client.connection_state() {
            State::Connected => read_error(cause),
            _ => read_error(self.server_errors.borrow().not_connected().into()),
        })
    }

    async fn acknowledge(&mut self) -> Result<()> {
        for reply in std::mem::take(&mut self.unacknowledged) {
            // An empty request acknowledges, and the server confirms that.
            timeout(ACK_TIMEOUT, self.nodes.client.request(reply, Default::default()))
                .await
                .map_err(|late| read_error(late.into()))?
                .map_err(|error| read_error(error.into()))?;
        }
        Ok(())
    }

    async fn close(&mut self) {
        self.unacknowledged.clear();
        self.close_readers().await;
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    async fn is_drained(&mut self, subscription: &Subscription) -> Result<bool> {
        self.check()?;
        let mut borrowed = if self.readers.is_empty() {
            self.open(subscription).await.map_err(read_error)?
        } else {
            Vec::new()
        };
        let mut is_drained = true;
        for reader in self.readers.iter_mut().chain(&mut borrowed) {
            is_drained &= reader.is_at_the_end().await.map_err(read_error)?;
        }
        for reader in borrowed {
            reader.close(&self.context).await;
        }
        Ok(is_drained)
    }
}

impl fmt::Debug for NatsSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NatsSource").field("subjects", &self.subjects).finish_non_exhaustive()
    }
}
