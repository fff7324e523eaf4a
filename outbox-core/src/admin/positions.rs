//! Where a consumer is in its brokers' logs, and what it has missed there.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize, Serializer};

use crate::consumer::position::Position;
use crate::consumer::{Arrival, Offset};
use crate::{Error, Result, printable, time};

const CLOCK_SKEW: Duration = Duration::from_secs(60);
const POSITION_BYTES: usize = 64;

/// Where a consumer is to read a log from again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Rewind {
    /// The oldest message that the log has.
    Start,
    /// The first message of this time or later, by the broker's timestamps.
    Time(SystemTime),
    /// The message with this offset, sequence number or entry id.
    Position(String),
}

impl Rewind {
    /// The text to store in place of a log's position, so that its reader carries this out. It is for a store's adapter.
    pub fn request(&self, stream: &str, stored: &str) -> Result<String> {
        let position = Position::decode(stored).unwrap_or_default();
        let Some(next) = &position.next else {
            return Err(Error::invalid(format!("{stream:?} keeps no messages, so it cannot be rewound")));
        };
        if let Self::Position(wanted) = self {
            let numbers = |text: &str| text.split('-').map(str::parse).collect::<Result<Vec<u64>, _>>().ok();
            let most_numbers = if next.id.is_some() || position.is_stopped { 2 } else { 1 };
            let is_well_formed =
                |numbers: &Vec<u64>| numbers.len() <= most_numbers && wanted.len() <= POSITION_BYTES;
            let Some(wanted_numbers) = numbers(wanted).filter(is_well_formed) else {
                return Err(Error::invalid(format!(
                    "{wanted:?} is no position in {stream:?}, which is at {next}"
                )));
            };
            if !position.is_stopped && Some(wanted_numbers) > numbers(&next.to_string()) {
                return Err(Error::invalid(format!(
                    "{stream:?} is read up to {next}, and a rewind to {wanted} would pass over messages"
                )));
            }
        }
        let rewind = match self {
            Self::Time(time) if *time > SystemTime::now() + CLOCK_SKEW => {
                return Err(Error::invalid(format!("{self} is in the future, and a rewind goes back")));
            }
            Self::Time(time) => Self::Time(SystemTime::UNIX_EPOCH.max(*time)),
            other => other.clone(),
        };
        Ok(Position { rewind: Some(rewind), ..position }.encode())
    }
}

impl fmt::Display for Rewind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Start => f.write_str("the start"),
            Self::Time(at) => f.write_str(&time::write(*at)),
            Self::Position(position) => write!(f, "position {}", printable(position)),
        }
    }
}

/// Where a consumer is in one log.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct StreamStatus {
    /// The log's name, such as `kafka/orders/0`.
    pub stream: String,
    /// The offset or sequence number of the next message, or in Redis the id of the last entry that was read.
    /// A stopped stream has none.
    pub position: Option<String>,
    /// Whether it waits for an operator's [`Rewind`].
    pub stopped: bool,
    /// A rewind that no process has carried out yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rewinding_to: Option<String>,
}

impl StreamStatus {
    /// Reads a stored position, for a store's adapter. `None` unless it is that of a log.
    pub fn read(stream: &str, stored: &str) -> Option<Self> {
        let position = Position::decode(stored)?;
        Some(Self {
            stream: stream.to_owned(),
            position: Some(position.next?.to_string()).filter(|_| !position.is_stopped),
            stopped: position.is_stopped && position.rewind.is_none(),
            rewinding_to: position.rewind.map(|rewind| rewind.to_string()),
        })
    }

    /// What is wrong and how to mend it, if the stream is stopped.
    pub fn problem(&self, consumer: &str) -> Option<String> {
        self.stopped.then(|| Self::stopped(consumer, &self.stream))
    }

    pub(crate) fn stopped(consumer: &str, stream: &str) -> String {
        format!(
            "the stream {stream:?} is stopped: it was restored or replaced, or it is not known how far it was read, and \
             its old events may have no marker here; to read all of it even so, run `outbox rewind --consumer {} --stream \
             {} --to start`, and to read only its newer part, give a time or a position in place of `start`",
            shell_word(consumer),
            shell_word(stream)
        )
    }
}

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
fn shell_word(name: &str) -> String {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-:@".contains(&byte));
    if is_plain { name.to_owned() } else { format!("'{}'", printable(name).replace('\'', r"'\''")) }
}
