use std::error::Error as _;
use std::fmt;
use std::time::Duration;

use async_nats::Client;
use async_nats::jetstream::context::{self, ContextBuilder, GetStreamByNameErrorKind, PublishErrorKind};
use async_nats::jetstream::publish::PublishAck;
use async_nats::jetstream::{self, Context, ErrorCode};
use async_trait::async_trait;
use tokio::sync::watch;
use tokio::time::Instant;
use txoutbox_core::publisher::Limits;
use txoutbox_core::publisher::{Durability, FailureClass};
use txoutbox_core::{BoxError, Error, ErrorKind, Event, PublishError, Publisher};

use crate::durability::StreamInfo;
use crate::known_streams::{self, Streams};
use crate::nodes::Nodes;
use crate::server_errors::ServerErrors;
use crate::wire;

const ACK_TIMEOUT: Duration = Duration::from_secs(5);
/// How often one publish is sent to a cluster that does not answer.
const TRIES: usize = 4;
/// This is under the client's own limit on unacknowledged messages.
const MAX_IN_FLIGHT: usize = 4096;

/// Publishes each event to JetStream, on the subject of its topic's name.
///
/// The example of [`NatsSource`](crate::NatsSource) publishes with one.
pub struct NatsPublisher {
    pub(crate) nodes: Nodes,
    jetstream: Context,
    pub(crate) server_errors: watch::Receiver<ServerErrors>,
    streams: Streams,
}

impl NatsPublisher {
    /// A publisher on a client that the service already has.
    pub fn new(client: Client) -> Self {
        let jetstream = ContextBuilder::new()
            .timeout(ACK_TIMEOUT)
            .max_ack_inflight(4 * MAX_IN_FLIGHT)
            .build(client.clone());
        let server_errors = watch::channel(ServerErrors::default()).1;
        Self { nodes: Nodes::new(client), streams: Streams::new(jetstream.clone()), jetstream, server_errors }
    }

    /// Keeps messages out of the client's queue, from which they would be sent long after we gave up.
    async fn connected(&self) -> Result<(), PublishError> {
        if self.nodes.connects().await {
            return Ok(());
        }
        Err(self.server_errors.borrow().not_connected())
    }

    async fn send(
        &self,
        event: &Event,
        deduplicates: bool,
        began: Instant,
    ) -> Result<PublishAck, PublishError> {
        let headers = wire::headers(event, deduplicates)?;
        let payload = event.payload().cloned().unwrap_or_default();
        // The first await only queues it. The second is the acknowledgement.
        let sent = async {
            self.jetstream.publish_with_headers(event.topic().to_owned(), headers, payload).await?.await
        };
        match sent.await {
            // Older servers call a repeat a duplicate while the first is not yet stored, and may never be.
            Ok(acknowledgement) if acknowledgement.sequence == 0 => {
                Err(PublishError::unavailable("JetStream did not confirm that it stored the message"))
            }
            Ok(acknowledgement) => {
                self.nodes.note_an_answer(began);
                Ok(acknowledgement)
            }
            Err(error) => Err(Box::pin(self.classify(error, event.topic(), began)).await),
        }
    }

    /// Sends until a node acknowledges.
    async fn deliver(&self, event: &Event, deduplicates: bool) -> Result<PublishAck, PublishError> {
        for _ in 0..TRIES {
            self.connected().await?;
            let began = Instant::now();
            match self.nodes.patiently(self.send(event, deduplicates, began)).await {
                Some(Err(error))
                    if error.class() == FailureClass::Unavailable && self.nodes.leave_if_silent() => {}
                Some(outcome) => return outcome,
                None if self.last_denied(event.topic()) >= Some(began) => return Err(denied(event.topic())),
                None => _ = self.nodes.leave_if_silent(),
            }
        }
        Err(PublishError::unavailable("no node of the cluster acknowledges; the stream may have no leader"))
    }

    fn last_denied(&self, subject: &str) -> Option<Instant> {
        self.server_errors.borrow().last_denied(subject)
    }

    async fn classify(&self, error: context::PublishError, subject: &str, began: Instant) -> PublishError {
        let refusal = error.source().and_then(|cause| cause.downcast_ref::<jetstream::Error>());
        match (error.kind(), refusal.map(jetstream::Error::error_code)) {
            (PublishErrorKind::MaxPayloadExceeded, _)
            | (
                _,
                Some(ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM | ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM),
            ) => PublishError::too_large(error),
            (_, Some(ErrorCode::STREAM_STORE_FAILED))
                if !refusal.is_some_and(|refusal| refusal.to_string().contains("closed")) =>
            {
                PublishError::failed(error)
            }
            (_, Some(ErrorCode::STREAM_SEALED)) => PublishError::failed(error),
            // A stream that is restarting does not answer either, so ask JetStream whether there is one.
            (PublishErrorKind::StreamNotFound, _) => match self.jetstream.stream_by_subject(subject).await {
                Err(absent) if absent.kind() == GetStreamByNameErrorKind::NotFound => PublishError::failed(
                    format!("no JetStream stream has the subject {subject:?}; create one"),
                ),
                asked => {
                    let cause: BoxError = asked.err().map_or_else(|| error.into(), Into::into);
                    let message = "JetStream does not answer; it may be starting, or not enabled";
                    PublishError::unavailable(Error::new(ErrorKind::Unavailable, message).with_source(cause))
                }
            },
            (PublishErrorKind::TimedOut, _) if self.last_denied(subject) >= Some(began) => denied(subject),
            _ => PublishError::unavailable(error),
        }
    }
}

fn denied(subject: &str) -> PublishError {
    PublishError::failed(format!("the NATS user may not publish to {subject:?}"))
}

#[async_trait]
impl Publisher for NatsPublisher {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        let subject = event.topic();
        wire::check_subject(subject)?;
        self.connected().await?;
        // The client never frees its record of a publish that gets no answer, so few are tried.
        if self.last_denied(subject).is_some_and(|at| at.elapsed() < ACK_TIMEOUT) {
            return Err(denied(subject));
        }
        let before = Box::pin(self.streams.check_subject(subject)).await?;
        let acknowledgement = self.deliver(event, true).await?;
        let after = Box::pin(self.streams.check_stream(&acknowledgement.stream, subject)).await?;
        // An interest stream remembers the id of a message that it has dropped, so there a duplicate proves nothing.
        // Nor does a consumer that was only seen afterwards.
        let is_in_doubt = |facts: &StreamInfo| {
            let was_seen_before = before.as_ref().is_some_and(|before| before.needs_interest());
            facts.needs_interest() && (acknowledgement.duplicate || facts.has(subject) && !was_seen_before)
        };
        if after.as_deref().is_some_and(is_in_doubt) {
            Box::pin(self.deliver(event, false)).await?;
        }
        Ok(())
    }

    fn limits(&self, _topic: &str) -> Limits {
        Limits::default().with_in_flight(MAX_IN_FLIGHT)
    }

    async fn ping(&self) -> Option<Result<(), PublishError>> {
        let asked = async {
            self.connected().await?;
            self.jetstream.query_account().await.map(drop).map_err(PublishError::unavailable)
        };
        Some(asked.await)
    }

    async fn durability(&self, topic: &str) -> Option<Result<Durability, PublishError>> {
        wire::check_subject(topic).ok()?;
        let asked = async {
            let stream = self.jetstream.stream_by_subject(topic).await.map_err(PublishError::unavailable)?;
            let facts = StreamInfo::of(&self.jetstream, &stream, known_streams::WAIT).await;
            facts.map(|facts| facts.durability(topic)).map_err(|_| {
                PublishError::unavailable(format!("cannot read the settings of the stream {stream}"))
            })
        };
        Some(asked.await)
    }
}

impl fmt::Debug for NatsPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NatsPublisher").finish_non_exhaustive()
    }
}
