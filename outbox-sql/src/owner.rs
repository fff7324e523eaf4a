//! Whose rows a statement is about.

use std::sync::Arc;

/// Whose rows are meant. Each owner has statements of its own, under the same names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The messages that writers have enqueued. A published row may be kept, and then replayed.
    Outbox,
    /// The events that the consumer of this name has received. A handled row is deleted, and leaves a marker.
    Consumer(Arc<str>),
}

impl Owner {
    /// What the name of the table with its rows adds to the outbox's.
    pub fn table_suffix(&self) -> &'static str {
        match self {
            Self::Outbox => "",
            Self::Consumer(_) => "_received",
        }
    }

    pub(crate) fn consumer_name(&self) -> Option<&str> {
        match self {
            Self::Outbox => None,
            Self::Consumer(name) => Some(name),
        }
    }
}
