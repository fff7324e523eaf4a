//! Reads one queue, on a connection of its own, so that one queue's trouble returns no message of another.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use lapin::Connection;
use lapin::message::Delivery;
use lapin::options::BasicAckOptions;
use lapin::types::ShortString;
use tokio::time::{Instant, timeout};
use txoutbox_core::consumer::{Batch, Subscription};
use txoutbox_core::{BoxError, Error, ErrorKind, PublishError};

use crate::connect::{Connector, OPEN_TIMEOUT, outage};
use crate::inspector::Inspector;
use crate::queue::{self, CLOSE_TIMEOUT, Kind, Subscribed};
use crate::transport::FlowControl;
use crate::{probe, wire, witness};

/// How long a node of a cluster may deliver nothing of a stream that has more.
const STARVATION: Duration = Duration::from_secs(5);
const COUNT_TIMEOUT: Duration = Duration::from_secs(2);
const STARVED: &str = "messages wait, and this node delivers none; trying another";
/// The prefetch must not shrink from one subscription to the next. A quorum queue puts a returned message behind those
/// that were returned earlier, so order holds only if each subscription takes them all.
const PREFETCH: u16 = 256;
/// Where only the prefetch bounds memory. A message may have 16 MiB.
const PREFETCH_WITHOUT_FLOW_CONTROL: u16 = 8;
const UNPARSABLE: &str = "the client cannot parse one of the next messages, so the queue is not read again before a \
     restart; remove that message, or use RabbitMqSource::connect, which can read it";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Assignment {
    None,
    Queue,
    Stream {
        next: u64,
    },
    /// With no message in it, a stream cannot be verified. So its first one only interrupts it.
    EmptyStream,
    /// The stream may have changed, and is not read before it is assigned again.
    Interrupted,
}

pub(crate) struct Reader {
    queue: ShortString,
    /// The consumer's name for it, if it is a queue.
    pub queue_name: String,
    /// And if it is a stream.
    pub stream_name: String,
    pub inspector: Inspector,
    assignment: Assignment,
    connector: Arc<Connector>,
    connection: Option<Arc<Connection>>,
    flow: FlowControl,
    /// Kept until the connection is closed, as a finished subscription is: see [`Self::leave`].
    subscribing: Option<BoxFuture<'static, Result<Subscribed, BoxError>>>,
    subscribed: Option<Subscribed>,
    starvation: Option<BoxFuture<'static, ()>>,
    /// Since when a stream has had more, and has delivered nothing.
    behind_since: Option<Instant>,
    delivered: Arc<AtomicUsize>,
    /// The tag of the last delivery of the last batch.
    unacknowledged: Option<u64>,
    failure: Option<Failure>,
}

struct Failure {
    cause: PublishError,
    /// Another try would only use up the messages' deliveries.
    is_final: bool,
    /// While other queues are being read, this queue is not tried before this time.
    retry_at: Instant,
}

impl Reader {
    pub(crate) fn new(
        queue: ShortString,
        server: Option<&str>,
        connector: &Connector,
        flow: FlowControl,
    ) -> Self {
        let stream_name = match server {
            Some(server) => format!("amqp-stream@{server:?}/{queue}"),
            None => format!("amqp-stream/{queue}"),
        };
        Self {
            queue_name: format!("amqp/{queue}"),
            inspector: Inspector::new(queue.clone(), stream_name.clone(), connector.fork()),
            stream_name,
            queue,
            assignment: Assignment::None,
            connector: Arc::new(connector.fork()),
            connection: None,
            flow,
            subscribing: None,
            subscribed: None,
            starvation: None,
            behind_since: None,
            delivered: Arc::default(),
            unacknowledged: None,
            failure: None,
        }
    }

    pub(crate) fn name(&self) -> &str {
        if self.is_a_stream() { &self.stream_name } else { &self.queue_name }
    }

    pub(crate) fn is_a_stream(&self) -> bool {
        self.inspector.known_kind() == Some(Kind::Stream)
    }

    pub(crate) fn is_assigned(&self) -> bool {
        self.assignment != Assignment::None
    }

    pub(crate) async fn assign(&mut self, assignment: Assignment) {
        self.assignment = assignment;
        self.leave().await;
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    pub(crate) fn is_subscribed(&self) -> bool {
        self.subscribed.is_some()
    }

    /// Why it is not subscribed.
    pub(crate) fn error(&self) -> Option<Error> {
        Some(self.unavailable(self.failure.as_ref().filter(|_| self.is_assigned())?.cause.clone()))
    }

    /// Why it is too early to subscribe again.
    pub(crate) fn recent_error(&self) -> Option<Error> {
        let failure = self.failure.as_ref().filter(|it| it.is_final || Instant::now() < it.retry_at)?;
        Some(self.unavailable(failure.cause.clone()))
    }

    /// Why a queue that is this process's to read delivers nothing.
    pub(crate) async fn trouble(&mut self, subscription: &Subscription) -> Option<Error> {
        // The broker counts only the active consumer, and does not say which that is. So this one steps out to count.
        if self.may_stand_by() {
            self.leave().await;
            self.open(subscription, false).await;
        }
        if self.may_stand_by() { Some(self.unavailable(outage(queue::TAKEN.into()))) } else { self.error() }
    }

    fn may_stand_by(&mut self) -> bool {
        self.subscribed.as_ref().is_some_and(|subscribed| subscribed.may_stand_by) && !self.has_a_message()
    }

    /// The end of what a stream's subscription has delivered.
    pub(crate) fn delivered_up_to(&self) -> u64 {
        match self.assignment {
            Assignment::Stream { next } if self.is_subscribed() => next,
            _ => 0,
        }
    }

    /// A node that is cut off from its cluster looks merely idle, while another has a stream's later messages.
    pub(crate) async fn leave_if_starved(&mut self, end: u64) {
        let is_behind = self.connector.has_several_nodes()
            && matches!(self.assignment, Assignment::Stream { next } if next < end)
            && self.is_subscribed();
        if is_behind && self.behind_since.get_or_insert_with(Instant::now).elapsed() >= STARVATION {
            self.fail(STARVED.into(), Duration::ZERO).await;
        }
    }

    /// Subscribes, unless it has, or should wait.
    pub(crate) async fn open(&mut self, subscription: &Subscription, are_others_read: bool) {
        let from = match self.assignment {
            _ if self.is_subscribed() => return,
            Assignment::None | Assignment::Interrupted => return,
            Assignment::Queue => None,
            Assignment::Stream { next } => Some(next),
            Assignment::EmptyStream => Some(0),
        };
        if self.failure.as_ref().is_some_and(|failure| failure.is_final)
            || are_others_read && (self.recent_error().is_some() || self.inspector.is_still_silent().await)
        {
            return;
        }
        let began = Instant::now();
        match self.subscribe(subscription, from).await {
            Ok(()) => self.failure = None,
            Err(cause) => self.fail(cause, began.elapsed()).await,
        }
    }

    /// A node can wait 7 s or more for a peer that has gone silent, while the others already serve.
    async fn subscribe(&mut self, subscription: &Subscription, from: Option<u64>) -> Result<(), BoxError> {
        let connection = self.connection(subscription).await?;
        let name = self.queue.clone();
        let prefetch =
            if self.connector.has_flow_control() { PREFETCH } else { PREFETCH_WITHOUT_FLOW_CONTROL };
        let subscribing = async move {
            match from {
                Some(from) => {
                    Ok(queue::read_stream(&connection, &name, probe::numbered(from)?, prefetch).await?)
                }
                None => queue::subscribe(&connection, &name, prefetch).await,
            }
        };
        let patience = self.connector.patience().unwrap_or(OPEN_TIMEOUT);
        let Ok(subscribed) = timeout(patience, self.subscribing.insert(subscribing.boxed())).await else {
            self.connector.note_a_silence();
            self.inspector.note_a_silence();
            // A silent node would not answer a close either, so nothing waits for that.
            tokio::spawn(self.leave());
            return Err(format!("the node did not answer a subscription within {patience:?}").into());
        };
        self.subscribing = None;
        self.subscribed = Some(subscribed?);
        self.connector.note_an_answer();
        if from.is_none() && self.connector.has_several_nodes() {
            let starved =
                witness::starvation(self.connector.clone(), self.queue.clone(), self.delivered.clone());
            self.starvation = Some(starved.boxed());
        }
        Ok(())
    }

    async fn connection(&mut self, subscription: &Subscription) -> Result<Arc<Connection>, BoxError> {
        if let Some(connection) = &self.connection {
            return Ok(Arc::clone(connection));
        }
        // The broker gives up after two or three heartbeats.
        let heartbeat = (subscription.lease().as_secs() / 3).clamp(1, 60) as u16;
        let connection = timeout(OPEN_TIMEOUT, self.connector.connect(heartbeat, Some(&self.flow))).await??;
        Ok(Arc::clone(self.connection.insert(connection.into())))
    }

    /// Adds the next message to the batch. With no subscription, it stays pending.
    pub(crate) fn poll_into(
        &mut self,
        batch: &mut Batch,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), BoxError>> {
        let is_read = self.assignment != Assignment::Interrupted;
        let Some(subscribed) = self.subscribed.as_mut().filter(|_| is_read) else { return Poll::Pending };
        if let Poll::Ready(next) = subscribed.consumer.poll_next_unpin(cx) {
            subscribed.may_stand_by = false;
            return Poll::Ready(self.take(queue::delivered(next)?, batch));
        }
        match self.starvation.take_if(|starvation| starvation.poll_unpin(cx).is_ready()) {
            Some(_) => Poll::Ready(Err(STARVED.into())),
            None => Poll::Pending,
        }
    }

    fn take(&mut self, delivery: Delivery, batch: &mut Batch) -> Result<(), BoxError> {
        self.flow.release(delivery.data.len());
        self.delivered.fetch_add(1, Relaxed);
        self.behind_since = None;
        // If there is a hole before this message, the consumer asks where the stream begins now.
        self.inspector.forget_extent();
        let tag = delivery.delivery_tag;
        let queue = self.queue.as_str();
        match &mut self.assignment {
            Assignment::Queue => batch.push(&self.queue_name, wire::queue_arrival(queue, delivery)),
            Assignment::Stream { next } => {
                let offset = wire::offset(&delivery)?;
                *next = offset + 1;
                batch.push_at(
                    &self.stream_name,
                    *next,
                    wire::stream_arrival(queue, &self.stream_name, offset, delivery),
                );
            }
            _ => {
                self.assignment = Assignment::Interrupted;
                return Ok(());
            }
        }
        self.unacknowledged = Some(tag);
        Ok(())
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.assignment == Assignment::Interrupted
    }

    fn has_a_message(&mut self) -> bool {
        let Some(subscribed) = &mut self.subscribed else { return false };
        Pin::new(&mut subscribed.consumer).peek().now_or_never().is_some()
    }

    pub(crate) async fn acknowledge(&mut self) -> Result<(), Error> {
        let (Some(tag), Some(subscribed)) = (self.unacknowledged.take(), &self.subscribed) else {
            return Ok(());
        };
        if let Err(cause) = subscribed.channel.basic_ack(tag, BasicAckOptions { multiple: true }).await {
            self.fail(cause.into(), Duration::ZERO).await;
        }
        self.error().map_or(Ok(()), Err)
    }

    /// Whether the broker has no message ready. It is true of a stream, and of a queue that another process reads.
    pub(crate) async fn has_been_sent_all(&mut self) -> bool {
        if self.assignment != Assignment::Queue {
            return true;
        }
        let (Some(connection), Some(_)) = (&self.connection, &self.subscribed) else { return false };
        tokio::select! {
            length = timeout(COUNT_TIMEOUT, queue::length(connection, &self.queue)) => matches!(length, Ok(Ok(0))),
            // The answer would wait behind the messages that have come meanwhile.
            () = self.flow.fills() => false,
        }
    }

    /// Whether the broker has no message ready, and none has been on its way to us.
    pub(crate) async fn is_drained(&mut self, subscription: &Subscription) -> Result<bool, Error> {
        let counted = async {
            let connection = self.connection(subscription).await?;
            tokio::select! {
                length = queue::length(&connection, &self.queue) => Ok(length? == 0),
                // The answer would wait behind the messages that have come meanwhile.
                () = self.flow.fills() => Ok(false),
            }
        };
        let counted: Result<bool, BoxError> = counted.await;
        if counted.is_err() {
            self.leave().await;
        }
        let has_none_ready = counted.map_err(|cause| self.unavailable(outage(cause)))?;
        Ok(has_none_ready && !self.has_a_message())
    }

    /// Closes the connection. `wasted` is how long the try kept the source from its other queues.
    pub(crate) async fn fail(&mut self, cause: BoxError, wasted: Duration) {
        let is_unparsable = |error: &lapin::Error| matches!(error.kind(), lapin::ErrorKind::ParsingError(_));
        let is_final = self.is_connected() && cause.downcast_ref().is_some_and(is_unparsable);
        if queue::has_changed(&cause) {
            self.inspector.forget_kind();
        }
        if matches!(self.assignment, Assignment::Stream { .. } | Assignment::EmptyStream) {
            self.assignment = Assignment::Interrupted;
            self.inspector.disconnect();
        }
        self.failure = Some(Failure {
            cause: outage(if is_final { UNPARSABLE.into() } else { cause }),
            is_final,
            retry_at: Instant::now() + Duration::from_secs(1).max(4 * wasted),
        });
        self.leave().await;
    }

    /// Closes the channel, which returns its messages first. Dropping a subscription would cancel it, and
    /// the next consumer would get later messages while this one still had earlier ones.
    pub(crate) fn leave(&mut self) -> impl Future<Output = ()> + use<> {
        let connection = self.connection.take();
        let flow = self.flow.take();
        let subscribing = self.subscribing.take();
        let subscribed = self.subscribed.take();
        self.starvation = None;
        self.behind_since = None;
        self.unacknowledged = None;
        async move {
            let closing = async {
                if let Some(subscribed) = &subscribed {
                    let _ = subscribed.channel.close(200, "".into()).await;
                }
                if let Some(connection) = &connection {
                    let _ = connection.close(200, "".into()).await;
                }
            };
            tokio::select! {
                _ = timeout(CLOSE_TIMEOUT, closing) => {}
                () = flow.fills() => {}
            }
            flow.abort();
            drop((subscribed, subscribing));
        }
    }

    pub(crate) fn cannot_read(&self, kind: ErrorKind) -> Error {
        Error::new(kind, format!("cannot read from RabbitMQ's queue {:?}", self.queue.as_str()))
    }

    pub(crate) fn unavailable(&self, cause: PublishError) -> Error {
        self.cannot_read(ErrorKind::Unavailable).with_source(cause)
    }
}
