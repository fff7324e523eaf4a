use std::time::SystemTime;

use serde::{Serialize, Serializer};

use crate::consumer::{Arrival, Offset};
use crate::{printable, time};

/// Messages that a broker dropped before the consumer had read them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Gap {
    /// The same for the same loss.
    pub id: String,
    /// Where they were.
    pub stream: String,
    /// What is missing, in words.
    pub detail: String,
    /// When the consumer noticed.
    #[serde(serialize_with = "as_text")]
    pub found_at: SystemTime,
}

impl Gap {
    /// A gap as a store has kept it.
    pub fn new(id: String, stream: String, detail: String, found_at: SystemTime) -> Self {
        Self { id, stream, detail, found_at }
    }

    /// The gap of a log that was read up to `from`, and now begins at `start`.
    pub(crate) fn between(stream: &str, from: &Offset, start: &Offset) -> Self {
        let numbers = [from, start].map(|offset| offset.number.to_be_bytes());
        let id = Arrival::derived_id("gap", &[stream.as_bytes(), numbers.as_flattened()]);
        let count = start.number.saturating_sub(from.number);
        let detail =
            format!("the broker dropped up to {count} unread messages while the position was {from}");
        let stream = stream[..stream.floor_char_boundary(crate::limits::TEXT_BYTES)].to_owned();
        Self::new(id.replace("gap:", ""), stream, detail, SystemTime::now())
    }

    /// What is wrong, and what to do.
    pub fn problem(&self, consumer: &str) -> String {
        format!(
            "a gap in {:?} since {}: {}; have them sent again if they matter, then run `outbox close-gap --consumer {} {}`",
            self.stream,
            time::write(self.found_at),
            self.detail,
            shell_word(consumer),
            self.id
        )
    }
}

fn as_text<S: Serializer>(at: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&time::write(*at))
}

/// An operator will paste the command, so a name must stay one word there.
pub(super) fn shell_word(name: &str) -> String {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-:@".contains(&byte));
    if is_plain { name.to_owned() } else { format!("'{}'", printable(name).replace('\'', r"'\''")) }
}
