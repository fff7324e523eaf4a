//! What a consumer stores of each stream, and how it judges a log by that. Nothing here does I/O.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Arrival, Lookup, Offset};
use crate::admin::Rewind;

/// It is stored as JSON, in the transaction that stores the messages before it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Position {
    /// The lease of the process that reads the stream. Another takes over when that lease has ended.
    pub reader: Option<String>,
    /// Every message before this has a row or a marker. A queue has none.
    pub next: Option<Offset>,
    /// The last message that was read.
    pub last: Option<Evidence>,
    /// The message that was the last when the log was verified. If the log was replaced while it was being read,
    /// `last` is of the new log already, and only this one shows the change.
    pub verified: Option<Evidence>,
    /// Where the reading began, if no message is known there.
    pub began: Option<Offset>,
    /// Where the log began, while there is no message to know it by. Only another log can begin earlier.
    pub floor: u64,
    /// When the log was created, if its broker says.
    pub created: Option<String>,
    /// Whether the consumer has read the log from its start, under the ids that it gives today.
    pub has_read_all: bool,
    /// Whether the log has had messages that the consumer did not read: before it began, or in holes.
    pub has_holes: bool,
    /// For a queue, how often its reader has found it empty and had stored all before that, while an early event waited.
    pub ends_seen: u64,
    /// Whether the log is another, which only an operator may have read.
    pub is_stopped: bool,
    /// An operator's request, which the reader has yet to carry out.
    pub rewind: Option<Rewind>,
}

/// A message by which to know a log again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Evidence {
    /// Where the message ends.
    pub end: Offset,
    digest: String,
}

impl Evidence {
    pub(super) fn of(arrival: &Arrival, end: Offset) -> Self {
        let event = arrival.event();
        let mut digest = Sha256::new();
        for part in [event.id(), event.topic(), event.key().unwrap_or_default()] {
            digest.update(part);
            digest.update([0]);
        }
        digest.update(event.payload().map_or(&[][..], |payload| payload));
        Self { end, digest: const_hex::encode(&digest.finalize()[..8]) }
    }

    /// A place that has no message, and so never will in this log.
    pub(super) fn of_nothing(end: Offset) -> Self {
        Self { end, digest: String::new() }
    }

    /// An absent message is not a different one.
    pub(super) fn is_refuted_by(&self, lookup: &Lookup) -> bool {
        match lookup {
            Lookup::Found(arrival) => Self::of(arrival, self.end.clone()) != *self,
            Lookup::Removed => false,
            Lookup::NeverThere => !self.digest.is_empty(),
        }
    }
}

/// What a log is, to a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Same,
    /// It is the same log, and has dropped messages that were not read.
    Trimmed,
    /// It was restored from a backup or made anew, or is on another server.
    Replaced,
}

impl Position {
    /// `None` for text that is no position of this kind, such as one that a source keeps for itself.
    pub(crate) fn decode(stored: &str) -> Option<Self> {
        serde_json::from_str(stored).ok()
    }

    pub(crate) fn encode(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// The messages that the log must still have, unless it has removed them.
    pub(super) fn evidence(&self) -> impl Iterator<Item = &Evidence> {
        self.last.iter().chain(self.verified.iter().filter(|&verified| Some(verified) != self.last.as_ref()))
    }

    /// The furthest offset that can be verified. What was passed after it may since have been restored and filled again.
    pub(super) fn verifiable(&self) -> Option<&Offset> {
        self.last.as_ref().map(|last| &last.end).or(self.began.as_ref())
    }

    /// Leaves it past the end of any log, so that only a rewind starts the reading.
    pub(super) fn stop_for_good(&mut self) {
        self.next = Some(u64::MAX.into());
        self.is_stopped = true;
    }

    /// Moves to `next`, which follows the message `last`, in a log that begins at `start`.
    pub(super) fn move_to(&mut self, next: Offset, last: Option<Evidence>, start: &Offset) {
        self.floor = if last.is_none() { start.number } else { 0 };
        self.began = last.is_none().then(|| next.clone());
        self.next = Some(next);
        self.verified.clone_from(&last);
        self.last = last;
    }
}

pub(super) fn judge(next: &Offset, extent: &Range<Offset>, is_refuted: bool) -> Verdict {
    if is_refuted || extent.end.number < next.number {
        Verdict::Replaced
    } else if next.number < extent.start.number {
        Verdict::Trimmed
    } else {
        Verdict::Same
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Event;

    #[test]
    fn a_log_is_judged_by_its_extent_and_our_last_message() {
        let message = |payload| Arrival::from(Event::new("1", "t").with_payload(payload));
        let found = |payload| Lookup::Found(message(payload).into());
        let ours = Evidence::of(&message("ours"), 10.into());
        for (extent, lookup, verdict) in [
            (0..10, found("ours"), Verdict::Same),
            (0..50, Lookup::Removed, Verdict::Same),
            (10..10, Lookup::Removed, Verdict::Same),
            (11..50, Lookup::Removed, Verdict::Trimmed),
            (0..9, Lookup::Removed, Verdict::Replaced),
            (0..50, found("another"), Verdict::Replaced),
            (11..50, Lookup::NeverThere, Verdict::Replaced),
        ] {
            let offsets = extent.start.into()..extent.end.into();
            assert_eq!(
                judge(&10.into(), &offsets, ours.is_refuted_by(&lookup)),
                verdict,
                "{extent:?} {lookup:?}"
            );
        }
    }

    #[test]
    fn a_stored_position_keeps_its_meaning() {
        let stored = r#"{"reader":"a","next":{"number":7,"id":"5-0"},"has_read_all":true,"rewind":"start",
                         "last":{"end":{"number":7},"digest":"861e86c89a3e9b2c"}}"#;
        let position = Position::decode(stored).unwrap();
        assert_eq!(position.next, Some(Offset::from(7).with_id("5-0")));
        assert!(position.has_read_all && position.rewind == Some(Rewind::Start));
        let message = Arrival::from(Event::new("1", "t").with_key("k").with_payload("p"));
        assert_eq!(position.last, Some(Evidence::of(&message, 7.into())));
        assert_eq!(Position::decode("1700000000000-0"), None);
    }
}
