//! The messages that one JetStream consumer delivers.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use async_nats::Subject;
use async_nats::jetstream::consumer::{PullConsumer, pull};
use futures::StreamExt;
use txoutbox_core::BoxError;

use crate::wire::{Parts, StoredMessage};

const PULL_MESSAGES: usize = 1000;
const PULL_BYTES: usize = 4 << 20;
const HEARTBEAT: Duration = Duration::from_secs(1);

pub(crate) struct Delivery {
    pub consumer: String,
    messages: pull::Stream,
    /// The consumer's number for its last delivery.
    delivered: u64,
    /// How many messages the server still had for it after that.
    pending: u64,
    /// What it means if a delivery does not come here, unless that does no harm.
    if_skipped: Option<&'static str>,
    /// What has come, and is in no batch yet.
    pub taken: Vec<StoredMessage>,
    /// The subject on which to acknowledge the last of those.
    pub reply: Option<Subject>,
}

impl Delivery {
    /// `largest` is the size of the largest message that the server takes.
    pub(crate) async fn start(
        consumer: &PullConsumer,
        largest: usize,
        if_skipped: Option<&'static str>,
    ) -> Result<Self, BoxError> {
        let info = consumer.cached_info();
        // The server's limits show in the consumer's settings.
        let within = |limit: i64, wanted: usize| {
            usize::try_from(limit).ok().filter(|&it| it > 0).map_or(wanted, |it| it.min(wanted))
        };
        let pulls = consumer
            .stream()
            .max_messages_per_batch(within(
                info.config.max_batch,
                within(info.config.max_ack_pending, PULL_MESSAGES),
            ))
            .max_bytes_per_batch(PULL_BYTES.max(4 * largest))
            .heartbeat(HEARTBEAT)
            .expires(10 * HEARTBEAT);
        Ok(Self {
            consumer: info.name.clone(),
            messages: pulls.messages().await?,
            delivered: info.delivered.consumer_sequence,
            pending: info.num_pending.saturating_add(info.num_ack_pending as u64),
            if_skipped,
            taken: Vec::new(),
            reply: None,
        })
    }

    /// Whether the server's last word was that it has no more, and all that came is in a batch.
    pub(crate) fn is_at_the_end(&self) -> bool {
        self.pending == 0 && self.taken.is_empty()
    }

    /// Takes the next message, and returns its size.
    pub(crate) fn poll_take(&mut self, context: &mut Context<'_>) -> Poll<Result<usize, BoxError>> {
        let message =
            ready!(self.messages.poll_next_unpin(context)).ok_or("the subscription has ended")??;
        let info = message.info()?;
        self.delivered += 1;
        if let Some(fault) = self.if_skipped.filter(|_| info.consumer_sequence != self.delivered) {
            return Poll::Ready(Err(fault.into()));
        }
        self.pending = info.pending;
        let parts = Parts::from(&message.message);
        let size = parts.size();
        let time = info.published.unix_timestamp_nanos();
        self.taken.push(StoredMessage { sequence: info.stream_sequence, time, parts });
        self.reply = message.message.reply;
        Poll::Ready(Ok(size))
    }
}
