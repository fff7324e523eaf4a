use std::time::SystemTime;

use async_trait::async_trait;

use super::{Inheritance, Lookup, Offset, Stream, Subscription};
use crate::{Error, Result};

/// A broker's logs and queues, for a [`Source`](super::Source) that leaves it to the consumer who reads each, and from
/// where.
///
/// The source reports facts, and reads only what it is [assigned](Self::assign). The consumer stores a position for each
/// log, notices a log that was trimmed, restored or replaced, and gives each stream to one of its processes. The source
/// adds a log's messages with [`Batch::push_at`](super::Batch::push_at), and a queue's with `push`.
///
/// [`MemorySource`](crate::memory::MemorySource) is a short example.
#[async_trait]
pub trait Streams: Send {
    /// Every stream that the source is meant to read, as it is now. It is asked every few seconds, also in processes
    /// that read nothing. It fails if the broker does not answer; one stream's trouble is that [`Stream`]'s.
    async fn survey(&mut self, subscription: &Subscription) -> Result<Vec<Stream>>;

    /// Reads `stream` from this offset on, or with `None` no longer. It forgets what it has fetched of that stream.
    /// A queue gets the default offset. [`Source::close`](super::Source::close) ends every assignment.
    async fn assign(&mut self, stream: &str, from: Option<&Offset>) -> Result<()>;

    /// The message that ends at `offset`, exactly as `receive` would yield it. This must not disturb the reading.
    async fn message_before(&mut self, stream: &str, offset: &Offset) -> Result<Lookup>;

    /// The offset before the first message of this time or later, or else the log's end.
    async fn offset_at(&mut self, stream: &str, time: SystemTime) -> Result<Offset>;

    /// The offset before the message that an operator names. By default a position is an offset's number.
    async fn offset_of(&mut self, stream: &str, position: &str) -> Result<Offset> {
        let number = position.parse::<u64>();
        number.map(Offset::from).map_err(|_| Error::invalid(format!("a position in {stream} is a number")))
    }

    /// Where an earlier reader of this consumer stopped. It is asked of a log for which no position is stored.
    async fn inheritance(&mut self, stream: &str, subscription: &Subscription) -> Result<Inheritance> {
        let _ = (stream, subscription);
        Ok(Inheritance::None)
    }
}
