//! What the source reports of its queues and streams.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures::future::join_all;
use txoutbox_core::consumer::{Inheritance, Lookup, Offset, Stream, Streams, Subscription};
use txoutbox_core::{Error, ErrorKind, Result};

use crate::RabbitMqSource;
use crate::connect::outage;
use crate::probe::Probe;
use crate::queue::{self, Kind};
use crate::reader::{Assignment, Reader};

/// The consumer gives one call a minute.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(45);
const TIME_TIMEOUT: Duration = Duration::from_secs(10);

#[async_trait]
impl Streams for RabbitMqSource {
    async fn survey(&mut self, subscription: &Subscription) -> Result<Vec<Stream>> {
        self.make_readers()?;
        let are_others_read = self.readers.iter().any(Reader::is_subscribed) && self.readers.len() > 1;
        let at_latest = self.at_latest;
        let surveys =
            self.readers.iter_mut().map(|reader| survey(reader, subscription, are_others_read, at_latest));
        let mut found = join_all(surveys).await;
        if found.iter().all(Result::is_err) {
            return found.swap_remove(0).map(|stream| vec![stream]);
        }
        let streams = found.into_iter().zip(&self.readers).map(|(found, reader)| {
            let stream = found.unwrap_or_else(|error| Stream::unreadable(reader.name(), error));
            if at_latest { stream.start_at_latest(&reader.stream_name) } else { stream }
        });
        Ok(streams.collect())
    }

    async fn assign(&mut self, stream: &str, from: Option<&Offset>) -> Result<()> {
        let reader = self.reader(stream)?;
        let assignment = match from {
            None => Assignment::None,
            Some(_) if stream == reader.queue_name => Assignment::Queue,
            Some(from) if from.number > 0 && reader.inspector.has_found_no_message() => {
                Assignment::EmptyStream
            }
            Some(from) => Assignment::Stream { next: from.number },
        };
        reader.assign(assignment).await;
        Ok(())
    }

    async fn message_before(&mut self, stream: &str, offset: &Offset) -> Result<Lookup> {
        let reader = self.reader(stream)?;
        let Some(wanted) = offset.number.checked_sub(1).filter(|_| !reader.inspector.has_found_no_message())
        else {
            return Ok(Lookup::Removed);
        };
        let found = reader.inspector.ask(|probe| probe.message_at(wanted)).await;
        found.map_err(|cause| reader.unavailable(outage(cause)))
    }

    async fn offset_at(&mut self, stream: &str, time: SystemTime) -> Result<Offset> {
        let reader = self.reader(stream)?;
        // The end is measured first, so that it passes nothing that is written during the search.
        let extent =
            reader.inspector.extent(None).await.map_err(|cause| reader.unavailable(outage(cause)))?;
        let found = reader.inspector.ask_within(TIME_TIMEOUT, |probe| probe.offset_at(time)).await;
        let found = found.map_err(|cause| reader.unavailable(outage(cause)))?;
        Ok(found.unwrap_or(extent.unwrap_or_default().end).into())
    }

    /// An earlier release read a stream as if it were a queue, from wherever it ended at each start.
    async fn inheritance(&mut self, stream: &str, subscription: &Subscription) -> Result<Inheritance> {
        let reader = self.reader(stream)?;
        if !subscription.was_read_without_position(&reader.queue_name).await? {
            return Ok(Inheritance::None);
        }
        let extent =
            reader.inspector.extent(None).await.map_err(|cause| reader.unavailable(outage(cause)))?;
        let Some(extent) = extent else { return Ok(Inheritance::Stored(Offset::default())) };
        let search = |probe: Probe| probe.end_of_applied(extent, subscription.clone());
        let found = reader.inspector.ask_within(SEARCH_TIMEOUT, search).await;
        let found = found.map_err(|cause| reader.unavailable(outage(cause)))?;
        Ok(found.map_or(Inheritance::OfAnotherLog, |end| Inheritance::Stored(end.into())))
    }
}

impl RabbitMqSource {
    fn reader(&mut self, stream: &str) -> Result<&mut Reader> {
        let is_its = |reader: &&mut Reader| reader.queue_name == stream || reader.stream_name == stream;
        let reader = self.readers.iter_mut().find(is_its);
        reader.ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, format!("this source does not read {stream:?}"))
        })
    }
}

/// It fails if the broker has not answered for this queue.
async fn survey(
    reader: &mut Reader,
    subscription: &Subscription,
    are_others_read: bool,
    at_latest: bool,
) -> Result<Stream> {
    if are_others_read && reader.inspector.is_still_silent().await {
        return Err(reader.unavailable(outage("the node does not answer for it".into())));
    }
    let cause = match reader.inspector.kind().await {
        Ok(Kind::Stream) => {
            let stored = subscription.offset(&reader.stream_name).await?;
            match reader.inspector.extent(stored.clone()).await {
                Ok(extent) => return Ok(of_a_stream(reader, extent, stored, are_others_read).await),
                Err(cause) => cause,
            }
        }
        Ok(_) if at_latest => {
            queue::refusal("only a stream can start at the latest message, and this is a queue")
        }
        Ok(_) => {
            return Ok(match reader.trouble(subscription).await {
                Some(error) => Stream::unreadable(reader.name(), error),
                None => Stream::queue(reader.name()),
            });
        }
        Err(cause) => cause,
    };
    if queue::is_missing(&cause) {
        let fix = "it does not exist; declare it, or correct its name or the virtual host";
        Ok(Stream::missing(reader.name(), reader.unavailable(outage(fix.into()))))
    } else if queue::is_refused(&cause) {
        Ok(Stream::unreadable(reader.name(), reader.cannot_read(ErrorKind::Config).with_source(cause)))
    } else {
        Err(reader.unavailable(outage(cause)))
    }
}

async fn of_a_stream(
    reader: &mut Reader,
    extent: Option<Range<u64>>,
    stored: Option<Offset>,
    are_others_read: bool,
) -> Stream {
    // An emptied stream and a new one look alike, so the judgement waits for a message.
    let stored = stored.unwrap_or_default().number;
    let mut extent = extent.unwrap_or(stored..stored);
    reader.leave_if_starved(extent.end).await;
    // The reader may be on a node whose replica is ahead.
    extent.end = extent.end.max(reader.delivered_up_to());
    match reader.recent_error().filter(|_| are_others_read) {
        Some(error) => Stream::unreadable(reader.name(), error),
        None => Stream::log(reader.name(), extent.start.into()..extent.end.into()),
    }
}
