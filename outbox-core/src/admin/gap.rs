use std::time::SystemTime;

use serde::{Serialize, Serializer};

use crate::consumer::{Arrival, Offset};
use crate::link::{self, Entry};
use crate::{printable, time};

const DETAIL_BYTES: usize = 1024;

/// Messages that a broker dropped before the consumer had read them, or an event that a link names and that never came.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Gap {
    /// The same for the same loss.
    pub id: String,
    /// The log that they were in, or the event's topic.
    pub stream: String,
    /// The event, if it is known. The gap closes when that comes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event_id: Option<String>,
    /// What is missing, in words.
    pub detail: String,
    /// When the consumer noticed.
    #[serde(serialize_with = "as_text")]
    pub found_at: SystemTime,
}

impl Gap {
    /// A gap as a store has kept it.
    pub fn new(id: String, stream: String, detail: String, found_at: SystemTime) -> Self {
        Self { id, stream, event_id: None, detail, found_at }
    }

    /// The gap of a log that was read up to `from`, and now begins at `start`.
    pub(crate) fn between(stream: &str, from: &Offset, start: &Offset) -> Self {
        let numbers = [from, start].map(|offset| offset.number.to_be_bytes());
        let id = Arrival::derived_id("gap", &[stream.as_bytes(), numbers.as_flattened()]);
        let count = start.number.saturating_sub(from.number);
        let detail =
            format!("the broker dropped unread messages, about {count}, while the position was {from}");
        Self::new(id.replace("gap:", ""), shortened(stream), detail, SystemTime::now())
    }

    /// The gap of a predecessor of `successor` that has not come.
    pub(crate) fn before(successor: &str, missing: &Entry<'_>, holds: bool, consumer: &str) -> Self {
        let mut detail = format!("the event {} never came", missing.id);
        if holds {
            let retry = format!("outbox retry --consumer {} {}", shell_word(consumer), shell_word(successor));
            detail +=
                &format!(", so its key was held; unless the event comes, only `{retry}` lets the key go on");
        } else {
            detail += &format!(", and the next of its key, {successor}, has gone on");
        }
        detail.truncate(detail.floor_char_boundary(DETAIL_BYTES));
        let topic = shortened(&printable(&link::decode_topic(missing.topic)));
        let gap = Self::new(missing.id.to_owned(), topic, detail, SystemTime::now());
        Self { event_id: Some(missing.id.to_owned()), ..gap }
    }

    /// What is wrong, and what to do.
    pub fn problem(&self, consumer: &str) -> String {
        let close = format!("outbox close-gap --consumer {} {}", shell_word(consumer), shell_word(&self.id));
        let remedy = match &self.event_id {
            Some(id) => format!(
                "to bring it back, run `outbox replay {}` on the writer's database, or to be rid of this notice, `{close}`",
                shell_word(id)
            ),
            None => format!(
                "have them sent again if they matter, as `outbox reconcile --repair` does, then run `{close}`"
            ),
        };
        format!("a gap in {:?} since {}: {}; {remedy}", self.stream, time::write(self.found_at), self.detail)
    }
}

fn shortened(name: &str) -> String {
    name[..name.floor_char_boundary(crate::limits::TEXT_BYTES)].to_owned()
}

fn as_text<S: Serializer>(at: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&time::write(*at))
}

/// An operator will paste the command, so a name must stay one word there.
#[doc(hidden)]
pub fn shell_word(name: &str) -> String {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-:@".contains(&byte));
    if is_plain { name.to_owned() } else { format!("'{}'", printable(name).replace('\'', r"'\''")) }
}
