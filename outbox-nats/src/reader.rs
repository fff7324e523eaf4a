//! Reads one stream in its order.
//!
//! JetStream hands later messages to the next pull while earlier ones await redelivery. So on a stream that
//! keeps its messages, nothing is acknowledged: the position is stored with the rows, and a throwaway
//! consumer starts there. A stream that deletes acknowledged messages gets a durable, with one pending.

use std::time::Duration;

use async_nats::Subject;
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, PullConsumer, pull};
use async_nats::jetstream::stream::{RetentionPolicy, Stream};
use async_nats::jetstream::{Context, Message};
use tokio::time::{Instant, timeout};
use txoutbox_core::BoxError;
use txoutbox_core::consumer::{Arrival, Batch, Subscription};

use crate::wire::{self, Parts};
use crate::{durable, stored};

const PULL_MESSAGES: usize = 1000;
const PULL_BYTES: usize = 4 << 20;
/// How much of one stream is fetched at a time.
const FETCH_BYTES: usize = 2 << 20;
const FETCH_TIME: Duration = Duration::from_millis(500);
const HEARTBEAT: Duration = Duration::from_secs(1);
/// Replicas answer their leader every second.
const REPLICA_SILENCE: Duration = Duration::from_secs(3);
const CLOSE_WAIT: Duration = Duration::from_millis(250);
/// How long the server keeps a throwaway consumer that nobody pulls from.
const INACTIVE: Duration = Duration::from_secs(60);

pub(crate) struct Reader {
    pub stream: String,
    /// Tells the stream from an earlier one of its name, whose sequence numbers it repeats.
    created: i128,
    /// The stream's last sequence number, when it was opened.
    end: u64,
    /// Each subject, and the sequence number up to which it is stored.
    subjects: Vec<(String, u64)>,
    consumer: PullConsumer,
    pub is_durable: bool,
    delivered: u64,
}

impl Reader {
    pub(crate) async fn open(
        found: Stream,
        filters: Vec<String>,
        from_latest: bool,
        subscription: &Subscription,
    ) -> Result<Self, BoxError> {
        let info = found.cached_info();
        let mut subjects = Vec::new();
        let stream = info.config.name.clone();
        let created = info.created.unix_timestamp_nanos();
        let is_durable = info.config.retention != RetentionPolicy::Limits;
        for subject in &filters {
            let position = subscription.position(&position_name(&stream, subject)).await?;
            let stored = position
                .as_deref()
                .map(|position| position.strip_prefix(&format!("{created}/")).map(str::parse));
            subjects.push((
                subject.clone(),
                match stored {
                    _ if is_durable => 0,
                    Some(Some(sequence)) => sequence?,
                    None if from_latest => info.state.last_sequence,
                    // The position is of another stream that had this name.
                    _ => 0,
                },
            ));
        }
        let mut config = pull::Config::default();
        match &filters[..] {
            [only] => config.filter_subject.clone_from(only),
            _ => config.filter_subjects = filters,
        }
        let consumer = if is_durable {
            durable::open(&found, config, subscription).await?
        } else {
            let start_sequence = subjects.iter().map(|(_, stored)| stored + 1).min().unwrap_or(1);
            config.deliver_policy = DeliverPolicy::ByStartSequence { start_sequence };
            config.ack_policy = AckPolicy::None;
            config.inactive_threshold = INACTIVE;
            config.memory_storage = true;
            config.num_replicas = 1;
            found.create_consumer(config).await?
        };
        // A position beyond the end, after the stream was restored from a backup, would skip new messages.
        subjects.iter_mut().filter(|(_, stored)| *stored > info.state.last_sequence).try_for_each(|(subject, stored)| {
            Err(format!(
                "the stream {stream} ends at {}, and {subject} is stored up to {stored}; if the stream was restored, delete its row of the streams table",
                info.state.last_sequence
            ))
        })?;
        Ok(Self {
            stream,
            created,
            end: info.state.last_sequence,
            subjects,
            consumer,
            is_durable,
            delivered: 0,
        })
    }

    pub(crate) async fn messages(&self, largest: usize) -> Result<pull::Stream, BoxError> {
        let pulls =
            self.consumer.stream().max_messages_per_batch(if self.is_durable { 1 } else { PULL_MESSAGES });
        Ok(pulls
            .max_bytes_per_batch(PULL_BYTES.max(4 * largest))
            .heartbeat(HEARTBEAT)
            .expires(10 * HEARTBEAT)
            .messages()
            .await?)
    }

    /// Adds the message to the batch. It fails if one before it was lost on the way.
    pub(crate) fn take(&mut self, message: &Message, batch: &mut Batch) -> Result<(), BoxError> {
        let info = message.info()?;
        self.delivered += 1;
        if !self.is_durable && info.consumer_sequence != self.delivered {
            return Err("a message was lost on the connection, so the stream is read again from there".into());
        }
        self.add(&Parts::from(&message.message), info.stream_sequence, batch);
        Ok(())
    }

    fn add(&mut self, message: &Parts, sequence: u64, batch: &mut Batch) {
        let is_stored =
            |(filter, stored): &(String, u64)| *stored >= sequence && wire::matches(filter, &message.subject);
        if self.is_durable || !self.subjects.iter().any(is_stored) {
            let place = || {
                Arrival::derived_id(&format!("{}/{sequence}", self.stream), &[&self.created.to_be_bytes()])
            };
            batch.push(&format!("nats/{}", self.stream), message.arrival(place));
        }
        self.subjects.iter_mut().for_each(|(_, stored)| *stored = sequence.max(*stored));
    }

    /// Adds the next messages to the batch [without having them delivered](stored). For a durable it gives the subject
    /// on which to acknowledge. What it has added before an error is still in order.
    pub(crate) async fn fetch(
        &mut self,
        context: &Context,
        batch: &mut Batch,
    ) -> Result<Option<Subject>, BoxError> {
        if self.is_durable {
            return self.fetch_the_pending(context, batch).await;
        }
        // The next message of each subject. One from after `end` could pass another subject's that came meanwhile.
        let mut heads = Vec::new();
        for (filter, stored) in &self.subjects {
            let head = stored::next(context, &self.stream, filter, stored + 1).await?;
            heads.extend(head.map(|head| (filter.clone(), head)));
        }
        let began = Instant::now();
        let mut bytes = 0;
        for _ in 0..PULL_MESSAGES {
            heads.sort_unstable_by_key(|(_, head)| std::cmp::Reverse(head.sequence));
            let Some((filter, head)) = heads.pop_if(|(_, head)| head.sequence <= self.end) else { break };
            self.add(&head.parts, head.sequence, batch);
            bytes += head.parts.size();
            if bytes >= FETCH_BYTES || began.elapsed() >= FETCH_TIME {
                break;
            }
            let next = stored::next(context, &self.stream, &filter, head.sequence + 1).await?;
            heads.extend(next.map(|next| (filter, next)));
        }
        Ok(None)
    }

    /// Only one message is pending at a time, so it is the last that was delivered.
    async fn fetch_the_pending(
        &mut self,
        context: &Context,
        batch: &mut Batch,
    ) -> Result<Option<Subject>, BoxError> {
        let info = self.consumer.cached_info();
        let last = info.delivered;
        if info.num_ack_pending != 1 {
            return Ok(None);
        }
        let is_ours = |subject| self.subjects.iter().any(|(filter, _)| wire::matches(filter, subject));
        let found = stored::next(context, &self.stream, ">", last.stream_sequence).await?;
        let Some(pending) =
            found.as_ref().filter(|it| it.sequence == last.stream_sequence && is_ours(&it.parts.subject))
        else {
            return Ok(None);
        };
        // The reply subject of its delivery. The server does not read the time and the count at its end.
        let reply = format!(
            "$JS.ACK.{}.{}.1.{}.{}.0.0",
            self.stream, info.name, last.stream_sequence, last.consumer_sequence
        );
        self.add(&pending.parts, pending.sequence, batch);
        Ok(Some(reply.into()))
    }

    pub(crate) fn note_position(&self, batch: &mut Batch) {
        for (subject, stored) in self.subjects.iter().filter(|_| !self.is_durable) {
            batch.set_position(&position_name(&self.stream, subject), format!("{}/{stored}", self.created));
        }
    }

    pub(crate) async fn is_at_the_end(&mut self) -> Result<bool, BoxError> {
        let info = self.consumer.info().await?;
        let has_all = if self.is_durable {
            info.num_ack_pending == 0
        } else {
            info.delivered.consumer_sequence == self.delivered
        };
        Ok(has_all && info.num_pending == 0)
    }

    pub(crate) async fn close(self, context: &Context) {
        if !self.is_durable {
            // The consumer expires anyway, so a failure is harmless.
            let deleted =
                context.delete_consumer_from_stream(&self.consumer.cached_info().name, &self.stream);
            let _ = timeout(CLOSE_WAIT, deleted).await;
        }
    }
}

/// Fails on a node that is cut off from the stream's majority. Such a node still sends heartbeats, and if it
/// led the stream, it answers as the leader for 10 to 20 s more.
pub(crate) async fn stream_with_majority(context: &Context, name: &str) -> Result<Stream, BoxError> {
    let stream = context.get_stream(name).await?;
    if let Some(cluster) = &stream.cached_info().cluster {
        let silent = cluster.replicas.iter().filter(|replica| replica.active > REPLICA_SILENCE).count();
        if cluster.leader.is_none() || 2 * silent > cluster.replicas.len() {
            return Err(format!("this node reaches no majority of the replicas of {name}").into());
        }
    }
    Ok(stream)
}

fn position_name(stream: &str, subject: &str) -> String {
    format!("nats/{stream}/{subject}")
}
