//! What a source reports of its broker. The consumer draws the conclusions, in `tracker.rs`.

use std::fmt;
use std::ops::Range;
use std::time::SystemTime;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Arrival, Subscription};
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

/// A place between two messages of a log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Offset {
    /// The number of the next message. Numbers rise by one, and a removed message keeps its own.
    pub number: u64,
    /// The id of the message before it, for a broker that finds messages by id. Up to 64 bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
}

impl Offset {
    /// Adds the [`id`](Self::id).
    #[must_use]
    pub fn with_id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }
}

impl From<u64> for Offset {
    fn from(number: u64) -> Self {
        Self { number, id: None }
    }
}

/// As the broker's own tools write it.
impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.id {
            Some(id) => f.write_str(id),
            None => self.number.fmt(f),
        }
    }
}

/// Whatever has an order of its own: a partition, a stream's subject, or a queue.
#[derive(Debug)]
#[must_use]
pub struct Stream {
    pub(super) name: String,
    pub(super) kind: Kind,
    /// The topic, if the consumer is to begin at its end.
    pub(super) latest_of: Option<String>,
    pub(super) group: Option<String>,
    pub(super) created: Option<String>,
}

#[derive(Debug)]
pub(super) enum Kind {
    Log(Range<Offset>),
    Queue,
    Missing(Error),
    Unreadable(Error),
}

impl Stream {
    /// A stream that keeps its messages, and has those in `extent`. Its name is stored, so it must not change.
    pub fn log(name: impl Into<String>, extent: Range<Offset>) -> Self {
        Self { name: name.into(), kind: Kind::Log(extent), latest_of: None, group: None, created: None }
    }

    /// A stream that deletes what is acknowledged, and that only one process may read at a time.
    pub fn queue(name: impl Into<String>) -> Self {
        Self { name: name.into(), kind: Kind::Queue, latest_of: None, group: None, created: None }
    }

    /// A topic of which the broker says that it does not exist. The error names the fix.
    pub fn missing(name: impl Into<String>, error: Error) -> Self {
        Self { name: name.into(), kind: Kind::Missing(error), latest_of: None, group: None, created: None }
    }

    /// A stream that cannot be read now. An error of kind [`Config`](crate::ErrorKind::Config) keeps a consumer from
    /// starting.
    pub fn unreadable(name: impl Into<String>, error: Error) -> Self {
        Self { name: name.into(), kind: Kind::Unreadable(error), latest_of: None, group: None, created: None }
    }

    /// Passes over what `topic`, to which this stream belongs, holds when the consumer first sees it. A stream that the
    /// topic gains later is read from its start, and so is a topic that was missing.
    pub fn start_at_latest(self, topic: impl Into<String>) -> Self {
        Self { latest_of: Some(topic.into()), ..self }
    }

    /// Adds when a log was created, in any form. That alone decides nothing, since a restore can change it. It settles
    /// whether a log is another where the consumer's last message has been deleted from its middle.
    pub fn created(self, time: impl ToString) -> Self {
        Self { created: Some(time.to_string()), ..self }
    }

    /// Has one process read all the streams of `group`, as those must be that share an order. A process takes none of them
    /// while another has one.
    pub fn in_group(self, group: impl Into<String>) -> Self {
        Self { group: Some(group.into()), ..self }
    }
}

/// What a log has at an offset.
#[derive(Debug)]
pub enum Lookup {
    /// This message.
    Found(Box<Arrival>),
    /// No message, though there may have been one: it has expired, or was compacted or deleted.
    Removed,
    /// No message, and the broker can tell that this log never had one there.
    NeverThere,
}

/// Where an earlier reader of a consumer stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Inheritance {
    /// There was none.
    None,
    /// The consumer's database has this offset, in an earlier form.
    Stored(Offset),
    /// The consumer's database has an offset, in an earlier form, that is not of this log.
    OfAnotherLog,
    /// The broker has this offset under the consumer's name. It may be that of another database.
    Committed(Offset),
    /// Its messages have been read before, and it is not known how far: under another name, or by a database of which
    /// this one may be an older copy.
    StoredElsewhere,
}
