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

use crate::connect::{Connector, outage};
use crate::queue::{self, Subscribed};
use crate::transport::FlowControl;
use crate::{wire, witness};

const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// It must not shrink from one subscription to the next. A quorum queue puts a returned message behind those that
/// were returned earlier, so order holds only if each subscription takes them all.
const PREFETCH: u16 = 256;
/// Where only the prefetch bounds memory. A message may have 16 MiB.
const PREFETCH_WITHOUT_FLOW_CONTROL: u16 = 8;
const UNPARSABLE: &str = "the client cannot parse one of the next messages, so the queue is not read again before a \
     restart; remove that message, or use RabbitMqSource::connect, which can read it";

pub(crate) struct Reader {
    name: ShortString,
    connector: Arc<Connector>,
    connection: Option<Arc<Connection>>,
    flow: FlowControl,
    /// Kept until the connection is closed, as a finished subscription is: see [`Self::leave`].
    subscribing: Option<BoxFuture<'static, Result<Subscribed, BoxError>>>,
    subscribed: Option<Subscribed>,
    starvation: Option<BoxFuture<'static, ()>>,
    delivered: Arc<AtomicUsize>,
    /// The tag of the last delivery of the last batch.
    unacknowledged: Option<u64>,
    failure: Option<Failure>,
}

struct Failure {
    cause: PublishError,
    is_reported: bool,
    /// Another try would only use up the messages' deliveries.
    is_final: bool,
    /// While other queues are being read, it is not tried before this.
    retry_at: Instant,
}

impl Reader {
    pub(crate) fn new(name: ShortString, connector: Connector) -> Self {
        Self {
            name,
            connector: Arc::new(connector),
            connection: None,
            flow: FlowControl::default(),
            subscribing: None,
            subscribed: None,
            starvation: None,
            delivered: Arc::default(),
            unacknowledged: None,
            failure: None,
        }
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    pub(crate) fn is_subscribed(&self) -> bool {
        self.subscribed.is_some()
    }

    /// Why it is not subscribed.
    pub(crate) fn error(&mut self) -> Option<Error> {
        let failure = self.failure.as_mut()?;
        failure.is_reported = true;
        Some(unavailable(&self.name, failure.cause.clone()))
    }

    pub(crate) fn unreported_error(&mut self) -> Option<Error> {
        if self.failure.as_ref()?.is_reported { None } else { self.error() }
    }

    /// Subscribes, unless it has, or should wait.
    pub(crate) async fn open(&mut self, subscription: &Subscription, are_others_read: bool) {
        let waits =
            |failure: &Failure| failure.is_final || are_others_read && Instant::now() < failure.retry_at;
        if self.is_subscribed() || self.failure.as_ref().is_some_and(waits) {
            return;
        }
        let began = Instant::now();
        match self.subscribe(subscription).await {
            Ok(()) => self.failure = None,
            Err(cause) => self.fail(cause, began.elapsed()).await,
        }
    }

    /// A node can wait 7 s or more for a peer that has gone silent, while the others already serve.
    async fn subscribe(&mut self, subscription: &Subscription) -> Result<(), BoxError> {
        let connection = self.connection(subscription).await?;
        let name = self.name.clone();
        let prefetch =
            if self.connector.has_flow_control() { PREFETCH } else { PREFETCH_WITHOUT_FLOW_CONTROL };
        let subscribing = async move { queue::subscribe(&connection, name, prefetch).await };
        let patience = self.connector.patience().unwrap_or(OPEN_TIMEOUT);
        let Ok(subscribed) = timeout(patience, self.subscribing.insert(subscribing.boxed())).await else {
            self.connector.note_a_silence();
            // It would not answer that either.
            tokio::spawn(self.leave());
            return Err(format!("the node did not answer a subscription within {patience:?}").into());
        };
        self.subscribing = None;
        self.subscribed = Some(subscribed?);
        self.connector.note_an_answer();
        if self.connector.has_several_nodes() {
            let starved =
                witness::starvation(self.connector.clone(), self.name.clone(), self.delivered.clone());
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
        let Some(subscribed) = &mut self.subscribed else { return Poll::Pending };
        if let Poll::Ready(next) = subscribed.consumer.poll_next_unpin(cx) {
            self.take(&next.ok_or("the broker has ended the subscription")??, batch);
            return Poll::Ready(Ok(()));
        }
        match self.starvation.take_if(|starvation| starvation.poll_unpin(cx).is_ready()) {
            Some(_) => Poll::Ready(Err("messages wait, and this node delivers none; trying another".into())),
            None => Poll::Pending,
        }
    }

    fn take(&mut self, delivery: &Delivery, batch: &mut Batch) {
        self.flow.release(delivery.data.len());
        self.delivered.fetch_add(1, Relaxed);
        batch.push(&format!("amqp/{}", self.name), wire::arrival(self.name.as_str(), delivery));
        self.unacknowledged = Some(delivery.delivery_tag);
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

    /// Whether the broker has no message ready, and none has been on its way to us.
    pub(crate) async fn is_drained(&mut self, subscription: &Subscription) -> Result<bool, Error> {
        let counted = async {
            let connection = self.connection(subscription).await?;
            tokio::select! {
                length = queue::length(&connection, &self.name) => Ok(length? == 0),
                // The answer would wait behind the messages that have come meanwhile.
                () = self.flow.fills() => Ok(false),
            }
        };
        let counted: Result<bool, BoxError> = counted.await;
        if counted.is_err() {
            self.leave().await;
        }
        let has_none_ready = counted.map_err(|cause| unavailable(&self.name, outage(cause)))?;
        let has_one =
            |subscribed: &mut Subscribed| Pin::new(&mut subscribed.consumer).peek().now_or_never().is_some();
        Ok(has_none_ready && !self.subscribed.as_mut().is_some_and(has_one))
    }

    /// Closes the connection. `wasted` is how long the try kept the source from its other queues.
    pub(crate) async fn fail(&mut self, cause: BoxError, wasted: Duration) {
        let is_unparsable = |error: &lapin::Error| matches!(error.kind(), lapin::ErrorKind::ParsingError(_));
        let is_final = self.is_connected() && cause.downcast_ref().is_some_and(is_unparsable);
        self.failure = Some(Failure {
            cause: outage(if is_final { UNPARSABLE.into() } else { cause }),
            is_reported: false,
            is_final,
            retry_at: Instant::now() + Duration::from_secs(1).max(4 * wasted),
        });
        self.leave().await;
    }

    /// Closes the channel, which returns its messages first. Dropping a subscription would cancel it, and
    /// the next consumer would get later messages while this one still had earlier ones.
    pub(crate) fn leave(&mut self) -> impl Future<Output = ()> + use<> {
        let connection = self.connection.take();
        let flow = std::mem::take(&mut self.flow);
        let subscribing = self.subscribing.take();
        let subscribed = self.subscribed.take();
        self.starvation = None;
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
}

fn unavailable(queue: &ShortString, cause: PublishError) -> Error {
    let message = format!("cannot read from RabbitMQ's queue {:?}", queue.as_str());
    Error::new(ErrorKind::Unavailable, message).with_source(cause)
}
