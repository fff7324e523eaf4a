//! Reads one stream in its order: as [`Logs`] if it keeps its messages, and else through a [`durable`].

use std::time::Duration;

use async_nats::Subject;
use async_nats::connection::State;
use async_nats::jetstream::Context;
use async_nats::jetstream::consumer::pull;
use async_nats::jetstream::stream::{RetentionPolicy, Stream};
use tokio::time::{Instant, timeout};
use txoutbox_core::BoxError;
use txoutbox_core::consumer::{Batch, Subscription};

use crate::delivery::Delivery;
use crate::discovery::{origin, stream_with_majority};
use crate::durable::{self, ANOTHER_READER};
use crate::logs::{Assignments, Logs, created, extent};
use crate::names::Names;
use crate::wire::StoredMessage;

/// How often a stream that delivers nothing is asked how it is.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const CLOSE_WAIT: Duration = Duration::from_millis(250);
/// A try can keep the other streams waiting for a timeout.
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// A failure is forgotten if no try follows, as when another process has taken over.
const FAILURE_MEMORY: Duration = Duration::from_secs(15);
const LOST: &str = "a message was lost on the connection, so the stream is read again from there";

pub(crate) enum Kind {
    Logs(Logs),
    Queue {
        name: String,
        /// The stream's creation time, if ids are derived from that.
        old_ids: Option<i128>,
    },
}

pub(crate) struct Reader {
    /// As the last survey found it.
    pub stream: Stream,
    pub subjects: Vec<String>,
    pub kind: Kind,
    pub delivery: Option<Delivery>,
    /// Whether the stream may have changed since the consumer verified its logs.
    pub must_be_verified: bool,
    /// Whether the last delivery was cut short. The next message may then be one that the client cannot parse.
    was_cut_short: bool,
    /// The subject on which to acknowledge the queue's last message.
    pub unacknowledged: Option<Subject>,
    failure: Option<(Instant, String)>,
    looked_at: Instant,
}

impl Reader {
    pub(crate) async fn new(
        stream: Stream,
        subjects: Vec<String>,
        names: &Names,
        subscription: &Subscription,
    ) -> Result<Self, BoxError> {
        let config = &stream.cached_info().config;
        let kind = match config.retention {
            RetentionPolicy::Limits => Kind::Logs(Logs::new(&stream, &subjects, names, subscription).await?),
            _ => Kind::Queue { name: names.of(&config.name), old_ids: None },
        };
        Ok(Self {
            stream,
            subjects,
            kind,
            delivery: None,
            must_be_verified: false,
            was_cut_short: false,
            unacknowledged: None,
            failure: None,
            looked_at: Instant::now(),
        })
    }

    pub(crate) fn stream_name(&self) -> &str {
        &self.stream.cached_info().config.name
    }

    pub(crate) fn is_for(&self, stream: &Stream, subjects: &[String]) -> bool {
        created(stream) == created(&self.stream)
            && stream.cached_info().config.retention == self.stream.cached_info().config.retention
            && subjects == self.subjects
    }

    /// What the consumer calls its logs, or its queue.
    pub(crate) fn names(&self) -> Vec<&str> {
        match &self.kind {
            Kind::Logs(logs) => logs.each.iter().map(|log| &*log.name).collect(),
            Kind::Queue { name, .. } => vec![name],
        }
    }

    pub(crate) fn assigned_logs(&self, assigned: &Assignments) -> Vec<&str> {
        let is_a_log = matches!(self.kind, Kind::Logs(_));
        self.names().into_iter().filter(|&name| is_a_log && assigned.contains_key(name)).collect()
    }

    /// Some subjects alone are not read, since they would pass the messages of the others.
    pub(crate) fn is_assigned(&self, assigned: &Assignments) -> bool {
        self.names().into_iter().all(|name| assigned.contains_key(name))
    }

    /// Whether it reads a queue that may have more messages.
    pub(crate) fn may_have_a_backlog(&self, assigned: &Assignments) -> bool {
        matches!(self.kind, Kind::Queue { .. })
            && self.is_assigned(assigned)
            && !self.delivery.as_ref().is_some_and(Delivery::is_at_the_end)
    }

    pub(crate) fn should_open(&self, assigned: &Assignments) -> bool {
        self.delivery.is_none()
            && !self.must_be_verified
            && self.is_assigned(assigned)
            && self.failure.as_ref().is_none_or(|(at, _)| at.elapsed() >= RETRY_PAUSE)
    }

    pub(crate) fn failure(&self) -> Option<&str> {
        self.failure.as_ref().filter(|(at, _)| at.elapsed() < FAILURE_MEMORY).map(|(_, error)| &**error)
    }

    pub(crate) fn note_failure(&mut self, error: String) {
        self.failure = Some((Instant::now(), error));
    }

    /// Starts the delivery. After one that was cut short, it may instead add messages in the way that works for any.
    pub(crate) async fn open(
        &mut self,
        context: &Context,
        assigned: &mut Assignments,
        subscription: &Subscription,
        batch: &mut Batch,
    ) -> Result<(), BoxError> {
        let was_cut_short = std::mem::take(&mut self.was_cut_short);
        let largest = context.client().server_info().max_payload;
        let mut filter = pull::Config::default();
        match &self.subjects[..] {
            [only] => filter.filter_subject.clone_from(only),
            several => filter.filter_subjects = several.to_vec(),
        }
        self.delivery = Some(match &mut self.kind {
            Kind::Logs(logs) => {
                let end = extent(&self.stream).end;
                // A quiet subject resumes at its last message, and all the others' since then would be delivered again.
                if !logs.are_level(assigned) {
                    logs.pass_other_subjects(context, end, assigned, batch).await?;
                }
                let fetched =
                    if was_cut_short { logs.fetch(context, end, assigned).await? } else { Vec::new() };
                if !fetched.is_empty() {
                    return self.add(context, fetched, assigned, batch).await;
                }
                let consumer = logs.consumer(&self.stream, filter, assigned).await?;
                logs.look(context).await?;
                Delivery::start(&consumer, largest, Some(LOST)).await?
            }
            Kind::Queue { old_ids, .. } => {
                let consumer = durable::open(&self.stream, filter, subscription).await?;
                let info = consumer.cached_info();
                *old_ids = durable::old_ids(info, &self.stream);
                if was_cut_short
                    && let Some((pending, reply)) = durable::pending(context, info, &self.subjects).await?
                {
                    self.unacknowledged = Some(reply);
                    return self.add(context, vec![pending], assigned, batch).await;
                }
                Delivery::start(&consumer, largest, (!durable::is_marked(info)).then_some(ANOTHER_READER))
                    .await?
            }
        });
        self.failure = None;
        self.looked_at = Instant::now();
        Ok(())
    }

    /// Adds what was delivered to the batch. `is_idle` says that no stream has delivered anything for a while.
    pub(crate) async fn finish(
        &mut self,
        context: &Context,
        is_idle: bool,
        assigned: &mut Assignments,
        batch: &mut Batch,
    ) -> Result<(), BoxError> {
        let Some(delivery) = &mut self.delivery else { return Ok(()) };
        let messages = std::mem::take(&mut delivery.taken);
        if !messages.is_empty() {
            self.unacknowledged = delivery.reply.take().filter(|_| matches!(self.kind, Kind::Queue { .. }));
            self.looked_at = Instant::now();
            return self.add(context, messages, assigned, batch).await;
        }
        let is_due = self.looked_at.elapsed() >= LOOK_INTERVAL;
        match &self.kind {
            Kind::Logs(logs) if is_due || is_idle && logs.next(assigned) < extent(&self.stream).end => {
                let end = extent(&logs.look(context).await?).end;
                logs.pass_other_subjects(context, end, assigned, batch).await?;
            }
            Kind::Queue { .. } if is_due => drop(stream_with_majority(context, self.stream_name()).await?),
            _ => return Ok(()),
        }
        self.looked_at = Instant::now();
        Ok(())
    }

    async fn add(
        &mut self,
        context: &Context,
        messages: Vec<StoredMessage>,
        assigned: &mut Assignments,
        batch: &mut Batch,
    ) -> Result<(), BoxError> {
        match &self.kind {
            Kind::Logs(logs) => {
                self.must_be_verified |= !logs.add(context, &messages, assigned, batch).await?
            }
            Kind::Queue { name, old_ids } => {
                let origin = origin(&self.stream);
                messages.iter().for_each(|message| batch.push(name, message.arrival(&origin, *old_ids)));
            }
        }
        Ok(())
    }

    /// Stops after an error. The stream may be another by the time it is read again.
    pub(crate) async fn cut_short(&mut self, context: &Context, assigned: &Assignments) {
        self.was_cut_short |= self.delivery.is_some();
        self.must_be_verified = !self.assigned_logs(assigned).is_empty();
        self.close(context).await;
    }

    pub(crate) async fn close(&mut self, context: &Context) {
        let Some(consumer) = self.delivery.take().map(|delivery| delivery.consumer) else { return };
        if matches!(self.kind, Kind::Logs(_)) && context.client().connection_state() == State::Connected {
            // The consumer expires anyway, so a failure is harmless.
            let _ =
                timeout(CLOSE_WAIT, context.delete_consumer_from_stream(consumer, self.stream_name())).await;
        }
    }
}
