use std::collections::{BTreeMap, HashSet};
use std::fmt;

use async_trait::async_trait;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use lapin::options::BasicPublishOptions;
use lapin::protocol::AMQPSoftError;
use lapin::tcp::OwnedTLSConfig;
use lapin::types::ShortString;
use lapin::{Confirmation, Connection};
use txoutbox_core::publisher::Outcomes;
use txoutbox_core::{Error, ErrorKind, Event, PublishError, Publisher, Result};

use crate::channels::{BorrowedChannel, Channels};
use crate::connect::{Connector, soft_error};
use crate::{queue, wire};

/// A run's outcomes are known only together, and a fault makes all of it go again.
const RUN: usize = 256;

type Run = Vec<(usize, Event)>;
type Settled = Vec<(usize, Result<(), PublishError>)>;

/// Publishes each event with its topic as the routing key: persistent, mandatory and confirmed.
///
/// The example of [`RabbitMqSource`](crate::RabbitMqSource) publishes with one.
#[must_use]
pub struct RabbitMqPublisher {
    channels: Channels,
    exchange: ShortString,
    accepts_loss: bool,
}

impl RabbitMqPublisher {
    /// A publisher for `amqp://user:password@host:port/vhost`, or `amqps://…` with the system's
    /// authorities. For a cluster, give each node's URL, with commas between them. It connects when it is
    /// first used, and again whenever it must.
    pub fn connect(url: &str) -> Result<Self> {
        Self::connect_with(url, OwnedTLSConfig::default)
    }

    /// Like [`connect`](Self::connect), with a private authority or a client certificate.
    pub fn connect_with(url: &str, tls: impl Fn() -> OwnedTLSConfig + Send + Sync + 'static) -> Result<Self> {
        Connector::to_urls(url, tls).map(Self::with)
    }

    /// A publisher that calls `connect` whenever it needs a connection.
    pub fn new<F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = lapin::Result<Connection>> + Send + 'static,
    {
        Self::with(Connector::by_calling(connect))
    }

    fn with(connector: Connector) -> Self {
        Self { channels: Channels::new(connector), exchange: ShortString::default(), accepts_loss: false }
    }

    /// Also publishes to a queue that is not durable, whose messages a restart of the broker loses.
    pub fn accept_loss(self) -> Self {
        Self { accepts_loss: true, ..self }
    }

    /// Publishes to this exchange, instead of the default one.
    pub fn exchange(self, name: &str) -> Result<Self> {
        let wrong =
            |cause| Error::new(ErrorKind::Config, "the exchange's name is not valid").with_source(cause);
        Ok(Self { exchange: ShortString::try_new(name).map_err(wrong)?, ..self })
    }

    /// Sends a run of one topic. If a message closes the channel, it halves the rest to find that one.
    async fn send(&self, run: Run) -> Settled {
        let mut settled = Vec::new();
        let mut runs = vec![run];
        while let Some(mut run) = runs.pop() {
            let topic = run.first().map_or("", |(_, event)| event.topic());
            let error = match self.channels.lend(topic).await {
                Err(error) => error,
                Ok(lent) => match self.send_unless_silent(&lent, &mut run, &mut settled).await {
                    None => PublishError::unavailable("the node confirms nothing; trying another"),
                    Some(Ok(())) => {
                        self.channels.give_back(lent).await;
                        continue;
                    }
                    Some(Err(error)) => match soft_error(&error) {
                        Some(AMQPSoftError::NOTFOUND | AMQPSoftError::ACCESSREFUSED) => {
                            PublishError::failed(error)
                        }
                        Some(_) if run.len() > 1 => {
                            runs.extend([run.split_off(run.len() / 2), run]);
                            continue;
                        }
                        Some(_) if error.to_string().contains("is larger than") => {
                            PublishError::too_large(error)
                        }
                        Some(_) => PublishError::rejected(error),
                        None => PublishError::unavailable(error),
                    },
                },
            };
            settled.extend(run.iter().map(|(position, _)| (*position, Err(error.clone()))));
        }
        settled
    }

    async fn send_unless_silent(
        &self,
        lent: &BorrowedChannel<'_>,
        run: &mut Run,
        settled: &mut Settled,
    ) -> Option<lapin::Result<()>> {
        tokio::select! {
            biased;
            sent = self.send_once(lent, run, settled) => Some(sent),
            () = self.channels.left_for_silence(lent) => None,
        }
    }

    /// Moves the messages whose outcome is known from `run` to `settled`.
    async fn send_once(
        &self,
        lent: &BorrowedChannel<'_>,
        run: &mut Run,
        settled: &mut Settled,
    ) -> lapin::Result<()> {
        let topic = run.first().map_or("", |(_, event)| event.topic()).to_owned();
        // Only on the default exchange does a topic name its queue.
        let checks_the_queue = self.exchange.as_str().is_empty() && !self.accepts_loss;
        if checks_the_queue && self.channels.is_transient(lent, &topic).await? {
            let refusal = PublishError::failed(format!(
                "the queue {topic:?} is not durable, so a restart would lose the message; declare it as durable, or \
                 accept that with accept_loss() or the command's ?accept_loss=true"
            ));
            settled.extend(run.drain(..).map(|(position, _)| (position, Err(refusal.clone()))));
            return Ok(());
        }

        let mut sends = Vec::new();
        run.retain(|(position, event)| {
            let routing_key = ShortString::try_new(event.topic()).map_err(PublishError::rejected);
            match (routing_key, wire::properties(event, lent.frame_bytes())) {
                (Ok(routing_key), Ok(properties)) => sends.push((routing_key, properties, event.clone())),
                (Err(error), _) | (_, Err(error)) => {
                    settled.push((*position, Err(error)));
                    return false;
                }
            }
            true
        });
        let confirms = join_all(sends.into_iter().map(|(routing_key, properties, event)| async move {
            let options = BasicPublishOptions { mandatory: true, immediate: false };
            let payload = event.payload().map_or(&[][..], |payload| payload);
            lent.channel
                .basic_publish(self.exchange.clone(), routing_key, options, payload, properties)
                .await?
                .await
                .inspect(|_| self.channels.note_a_confirm())
        }))
        .await;

        let is_nack = |confirm: &lapin::Result<_>| matches!(confirm, Ok(Confirmation::Nack(_)));
        let nack = match run.first().filter(|_| confirms.iter().any(is_nack)) {
            Some((_, event)) if queue::has_messages(lent.connection(), event.topic()).await => {
                PublishError::failed("a queue refused the message; it may be full")
            }
            _ => PublishError::unavailable(
                "a queue refused the message; its node may be down, or it may be full",
            ),
        };

        // The client attaches a return to whichever confirm comes next, so match them by id.
        let returns = confirms.iter().filter_map(|confirm| match confirm {
            Ok(Confirmation::Ack(returned) | Confirmation::Nack(returned)) => returned.as_ref(),
            _ => None,
        });
        let returned: HashSet<_> = returns
            .map(|message| message.properties.message_id().as_ref().map(ShortString::as_str))
            .collect();
        if !returned.is_empty() {
            self.channels.note_a_missing_queue(&topic).await;
        }
        let errors = || confirms.iter().filter_map(|confirm| confirm.as_ref().err());
        let failure = errors().find(|error| soft_error(error).is_some()).or_else(|| errors().next());
        // After a failure, a return may never have been attached to anything.
        if failure.is_none() || returned.is_empty() {
            let mut confirms = confirms.iter();
            run.retain(|(position, event)| {
                let outcome = match confirms.next() {
                    _ if returned.contains(&Some(event.id())) => {
                        Err(PublishError::failed(format!("no queue is bound to {:?}", event.topic())))
                    }
                    Some(Ok(Confirmation::Ack(_))) => Ok(()),
                    Some(Ok(_)) => Err(nack.clone()),
                    _ => return true,
                };
                settled.push((*position, outcome));
                false
            });
        }
        failure.cloned().map_or(Ok(()), Err)
    }
}

#[async_trait]
impl Publisher for RabbitMqPublisher {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        let outcome = self.send(vec![(0, event.clone())]).await.pop();
        outcome.map_or_else(|| Err(PublishError::unavailable("no confirm came")), |(_, outcome)| outcome)
    }

    /// Topics never share a channel, because one's error would fail the other's messages.
    fn publish_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        let mut topics = BTreeMap::<String, Run>::new();
        for (position, event) in events.into_iter().enumerate() {
            topics.entry(event.topic().to_owned()).or_default().push((position, event));
        }
        let runs = topics.values().flat_map(|events| events.chunks(RUN)).map(|run| self.send(run.to_vec()));
        runs.collect::<FuturesUnordered<_>>().flat_map(stream::iter).boxed()
    }

    async fn ping(&self) -> Option<Result<(), PublishError>> {
        Some(self.channels.lend("").await.map(drop))
    }
}

impl fmt::Debug for RabbitMqPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RabbitMqPublisher").field("exchange", &self.exchange).finish_non_exhaustive()
    }
}
