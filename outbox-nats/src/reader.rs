//! Reads one stream in its order.
//!
//! JetStream hands later messages to the next pull while earlier ones await redelivery. So on a stream that
//! keeps its messages, nothing is acknowledged: the position is stored with the rows, and a throwaway
//! consumer starts there. A stream that deletes acknowledged messages gets a durable, with one pending.

use std::time::Duration;

use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, PullConsumer, pull};
use async_nats::jetstream::stream::{RetentionPolicy, Stream};
use async_nats::jetstream::{Context, Message};
use tokio::time::timeout;
use txoutbox_core::BoxError;
use txoutbox_core::consumer::{Arrival, Batch, Subscription};

use crate::wire;

const PULL: (usize, usize) = (1000, 4 << 20);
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
        let (info, mut subjects) = (found.cached_info(), Vec::new());
        let stream = info.config.name.clone();
        let (created, is_durable) =
            (info.created.unix_timestamp_nanos(), info.config.retention != RetentionPolicy::Limits);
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
                    // It is another stream of that name.
                    _ => 0,
                },
            ));
        }
        let mut config = pull::Config::default();
        match &filters[..] {
            [only] => config.filter_subject.clone_from(only),
            _ => config.filter_subjects = filters,
        }
        if is_durable {
            config.durable_name = Some(durable_name(subscription.consumer()));
            (config.ack_policy, config.max_ack_pending, config.ack_wait) =
                (AckPolicy::Explicit, 1, subscription.lease());
        } else {
            let start_sequence = subjects.iter().map(|(_, stored)| stored + 1).min().unwrap_or(1);
            config.deliver_policy = DeliverPolicy::ByStartSequence { start_sequence };
            (config.ack_policy, config.inactive_threshold, config.memory_storage) =
                (AckPolicy::None, INACTIVE, true);
            config.num_replicas = 1;
        }
        let consumer = found.create_consumer(config).await?;
        // A position beyond the end, after the stream was restored from a backup, would skip new messages.
        subjects.iter_mut().filter(|(_, stored)| *stored > info.state.last_sequence).try_for_each(|(subject, stored)| {
            Err(format!(
                "the stream {stream} ends at {}, and {subject} is stored up to {stored}; if the stream was restored, delete its row of the streams table",
                info.state.last_sequence
            ))
        })?;
        Ok(Self { stream, created, subjects, consumer, is_durable, delivered: 0 })
    }

    pub(crate) async fn messages(&self, largest: usize) -> Result<pull::Stream, BoxError> {
        let pulls = self.consumer.stream().max_messages_per_batch(if self.is_durable { 1 } else { PULL.0 });
        Ok(pulls
            .max_bytes_per_batch(PULL.1.max(4 * largest))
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
        let is_stored = |(filter, stored): &(String, u64)| {
            *stored >= info.stream_sequence && wire::matches(filter, &message.subject)
        };
        if self.is_durable || !self.subjects.iter().any(is_stored) {
            let place = || {
                Arrival::derived_id(
                    &format!("{}/{}", self.stream, info.stream_sequence),
                    &[&self.created.to_be_bytes()],
                )
            };
            batch.push(&format!("nats/{}", self.stream), wire::arrival(message, place));
        }
        self.subjects.iter_mut().for_each(|(_, stored)| *stored = info.stream_sequence.max(*stored));
        Ok(())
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
            // It expires anyway.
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

/// The consumer's name, where NATS allows that.
fn durable_name(consumer: &str) -> String {
    let is_plain = consumer.len() <= 64
        && consumer.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if is_plain {
        consumer.to_owned()
    } else {
        Arrival::derived_id("txoutbox", &[consumer.as_bytes()]).replace(':', "-")
    }
}
