//! What a source reports of its broker. The consumer draws the conclusions, in `tracker.rs`.

use std::ops::Range;

use super::{Arrival, Offset};
use crate::Error;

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
    /// Where a log ends if that is past its extent, or `None` if the source cannot tell.
    pub(super) written_end: Option<u64>,
}

#[derive(Debug)]
pub(super) enum Kind {
    Log(Range<Offset>),
    Queue,
    Missing(Error),
    Unreadable(Error),
}

impl Stream {
    fn of_kind(name: String, kind: Kind) -> Self {
        Self { name, kind, latest_of: None, group: None, created: None, written_end: Some(0) }
    }

    /// A stream that keeps its messages, and has those in `extent`. Its name is stored, so it must not change.
    pub fn log(name: impl Into<String>, extent: Range<Offset>) -> Self {
        Self::of_kind(name.into(), Kind::Log(extent))
    }

    /// A stream that deletes what is acknowledged, and that only one process may read at a time.
    pub fn queue(name: impl Into<String>) -> Self {
        Self::of_kind(name.into(), Kind::Queue)
    }

    /// A topic of which the broker says that it does not exist. The error names the fix.
    pub fn missing(name: impl Into<String>, error: Error) -> Self {
        Self::of_kind(name.into(), Kind::Missing(error))
    }

    /// A stream that cannot be read now. An error of kind [`Config`](crate::ErrorKind::Config) keeps a consumer from
    /// starting.
    pub fn unreadable(name: impl Into<String>, error: Error) -> Self {
        Self::of_kind(name.into(), Kind::Unreadable(error))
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

    /// For a log that can hold messages past its extent, as behind an open transaction: the number at which those end, or
    /// `None` if that is not known. A predecessor is missing only once the log has been read up to there.
    pub fn written_up_to(self, end: Option<u64>) -> Self {
        Self { written_end: end, ..self }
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
