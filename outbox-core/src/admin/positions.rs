//! A stored position, as an operator sees it and changes it.

use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::Rewind;
use super::gap::shell_word;
use crate::consumer::position::Position;
use crate::{Error, Result};

const CLOCK_SKEW: Duration = Duration::from_secs(60);
const POSITION_BYTES: usize = 64;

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
