use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::{printable, time};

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

impl fmt::Display for Rewind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Start => f.write_str("the start"),
            Self::Time(at) => f.write_str(&time::write(*at)),
            Self::Position(position) => write!(f, "position {}", printable(position)),
        }
    }
}
