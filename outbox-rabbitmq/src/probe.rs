//! Asks a stream what it holds. AMQP has no request for that, so short subscriptions find it out.
//!
//! The broker's own records take offsets too. One begins each segment, so messages' offsets have holes.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::{FutureExt, StreamExt};
use lapin::Connection;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicQosOptions};
use lapin::protocol::AMQPSoftError;
use lapin::types::{AMQPValue, ShortString};
use tokio::time::timeout;
use txoutbox_core::BoxError;
use txoutbox_core::consumer::{Batch, Lookup, Subscription};

use crate::connect::soft_error;
use crate::queue::{self, Subscribed};
use crate::wire::{self, offset};

/// Nothing says that a subscription has no message, so it is given this long where there may be none.
const SHORT_WAIT: Duration = Duration::from_millis(300);
/// And this long where there should be one.
const LONG_WAIT: Duration = Duration::from_secs(2);
/// This many messages are on their way while a part of a stream is passed through.
const WINDOW: u16 = 16;
/// A search for markers begins this far before the end, and then goes further back.
const SEARCH_DEPTHS: [u64; 3] = [2_000, 16_000, 128_000];
/// A message may be a copy of one that is up to this far before it.
const COPY_DISTANCE: u64 = 1_000;

/// One queue, on a connection with no limit on what waits.
pub(crate) struct Probe {
    pub connection: Arc<Connection>,
    pub queue: ShortString,
    /// The stream's name, as the consumer knows it.
    pub stream: String,
}

/// What a stream held when it was asked.
pub(crate) struct Measurement {
    /// `None` if it has no message. It may have had some, and nothing tells how many.
    pub extent: Option<Range<u64>>,
    /// It gets the next message that is written, and ends if the stream is deleted.
    watch: Option<Tap>,
}

impl Measurement {
    /// Whether nothing has been written since. This costs a round trip, and no message.
    pub(crate) async fn still_holds(&mut self) -> bool {
        let Some(watch) = &mut self.watch else { return false };
        watch.flush().await.is_ok() && matches!(watch.waiting(), Ok(None))
    }
}

impl Probe {
    pub(crate) async fn measure(self) -> Result<Measurement, BoxError> {
        let mut watch = self.tap(named("next"), 1).await?;
        let mut first = self.tap(named("first"), 1).await?;
        let oldest = match first.within(SHORT_WAIT).await? {
            Some(oldest) => oldest,
            None if self.is_counted_empty().await? => {
                watch.close().await?;
                return Ok(Measurement { extent: None, watch: Some(first) });
            }
            None => first.expected().await?,
        };
        // The record before a segment's first message is no message that was lost.
        let start = offset(&oldest)?.saturating_sub(1);
        drop(oldest);
        first.close().await?;

        // `last` is the start of the last write, which can have thousands of messages.
        let mut last = self.tap(named("last"), WINDOW).await?;
        let mut newest = last.expected().await?;
        let (end, watch) = loop {
            // A busy stream is not chased: whatever was written after the watch began is past the end of that time.
            if let Some(written) = watch.waiting()? {
                watch.close().await?;
                break (offset(&written)?.max(offset(&newest)?) + 1, None);
            }
            match last.newest_after(&newest).await? {
                Some(newer) => newest = newer,
                None => break (offset(&newest)? + 1, Some(watch)),
            }
        };
        last.close().await?;
        Ok(Measurement { extent: Some(start..end), watch })
    }

    /// The count is a few seconds old, and includes the record that begins a segment.
    async fn is_counted_empty(&self) -> Result<bool, BoxError> {
        match queue::length(&self.connection, &self.queue).await {
            Err(error) if soft_error(&error) == Some(&AMQPSoftError::ACCESSREFUSED) => Ok(true),
            length => Ok(length? <= 1),
        }
    }

    /// What is at an offset that is before the stream's end.
    pub(crate) async fn message_at(self, wanted: u64) -> Result<Lookup, BoxError> {
        let found = self.first_from(numbered(wanted)?).await?;
        if offset(&found)? == wanted {
            let arrival = wire::stream_arrival(self.queue.as_str(), &self.stream, wanted, found);
            return Ok(Lookup::Found(arrival.into()));
        }
        drop(found);
        // Retention leaves no holes, so one of the broker's own records is there.
        let is_inside = offset(&self.first_from(named("first")).await?)? < wanted;
        Ok(if is_inside { Lookup::NeverThere } else { Lookup::Removed })
    }

    /// The offset of the first message that was written in the second of `time` or later.
    pub(crate) async fn offset_at(self, time: SystemTime) -> Result<Option<u64>, BoxError> {
        let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let mut tap = self.tap(AMQPValue::Timestamp(seconds), 1).await?;
        let found = tap.within(LONG_WAIT).await?;
        tap.close().await?;
        found.as_ref().map(offset).transpose()
    }

    /// Where the last message with a marker ends. A later copy of a message does not count, since those before that
    /// copy may be unread.
    pub(crate) async fn end_of_applied(
        self,
        extent: Range<u64>,
        subscription: Subscription,
    ) -> Result<Option<u64>, BoxError> {
        for depth in SEARCH_DEPTHS {
            let from = extent.end.saturating_sub(depth).max(extent.start);
            let found = self.last_applied_in(from..extent.end, &subscription).await?;
            if from == extent.start || found.is_some_and(|end| end > from + COPY_DISTANCE) {
                return Ok(found);
            }
        }
        Ok(None)
    }

    async fn last_applied_in(
        &self,
        range: Range<u64>,
        subscription: &Subscription,
    ) -> Result<Option<u64>, BoxError> {
        let mut tap = self.tap(numbered(range.start)?, WINDOW).await?;
        let mut seen = HashSet::new();
        let mut found = None;
        let mut next = range.start;
        while next < range.end {
            let mut batch = Batch::new();
            let mut ends = Vec::new();
            while next < range.end && !batch.is_full() {
                let delivery = tap.expected().await?;
                tap.acknowledge(&delivery).await?;
                let at = offset(&delivery)?;
                batch.push(
                    &self.stream,
                    wire::stream_arrival(self.queue.as_str(), &self.stream, at, delivery),
                );
                next = at + 1;
                ends.push(next);
            }
            for (marker, end) in subscription.markers(batch.arrivals()).await?.into_iter().zip(ends) {
                if marker.is_some_and(|id| seen.insert(id)) {
                    found = Some(end);
                }
            }
        }
        tap.close().await?;
        Ok(found)
    }

    async fn first_from(&self, from: AMQPValue) -> Result<Delivery, BoxError> {
        let mut tap = self.tap(from, 1).await?;
        let first = tap.expected().await?;
        tap.close().await?;
        Ok(first)
    }

    async fn tap(&self, from: AMQPValue, prefetch: u16) -> lapin::Result<Tap> {
        queue::read_stream(&self.connection, &self.queue, from, prefetch).await.map(Tap)
    }
}

pub(crate) fn named(place: &str) -> AMQPValue {
    AMQPValue::LongString(place.into())
}

pub(crate) fn numbered(offset: u64) -> Result<AMQPValue, BoxError> {
    Ok(AMQPValue::LongLongInt(offset.try_into()?))
}

/// A short subscription. It takes nothing from a stream.
struct Tap(Subscribed);

impl Tap {
    /// Returns once all has come that the broker had sent. Any request would do, and this one changes no subscription.
    async fn flush(&self) -> lapin::Result<()> {
        self.0.channel.basic_qos(1, BasicQosOptions::default()).await
    }

    fn waiting(&mut self) -> Result<Option<Delivery>, BoxError> {
        self.0.consumer.next().now_or_never().map(queue::delivered).transpose()
    }

    /// A slow link does not count against the `wait`.
    async fn within(&mut self, wait: Duration) -> Result<Option<Delivery>, BoxError> {
        for _ in 0..2 {
            if let Ok(next) = timeout(wait / 2, self.0.consumer.next()).await {
                return queue::delivered(next).map(Some);
            }
            self.flush().await?;
        }
        self.waiting()
    }

    async fn expected(&mut self) -> Result<Delivery, BoxError> {
        Ok(self.within(LONG_WAIT).await?.ok_or("the stream has messages, and delivers none")?)
    }

    async fn acknowledge(&self, delivery: &Delivery) -> lapin::Result<()> {
        self.0.channel.basic_ack(delivery.delivery_tag, BasicAckOptions { multiple: true }).await
    }

    /// The broker answers an acknowledgement with further messages before it serves the next request. So if none has
    /// come by then, there is none. Only the newest is kept, which bounds memory.
    async fn newest_after(&mut self, delivery: &Delivery) -> Result<Option<Delivery>, BoxError> {
        self.acknowledge(delivery).await?;
        let Subscribed { channel, consumer, .. } = &mut self.0;
        let mut flushed = std::pin::pin!(channel.basic_qos(1, BasicQosOptions::default()));
        let mut newest = None;
        loop {
            tokio::select! {
                next = consumer.next() => newest = Some(queue::delivered(next)?),
                flushed = &mut flushed => break flushed?,
            }
        }
        while let Some(next) = consumer.next().now_or_never() {
            newest = Some(queue::delivered(next)?);
        }
        Ok(newest)
    }

    async fn close(self) -> lapin::Result<()> {
        self.0.channel.close(200, "".into()).await
    }
}
