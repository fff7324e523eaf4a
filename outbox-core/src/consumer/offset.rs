use std::fmt;

use serde::{Deserialize, Serialize};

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
