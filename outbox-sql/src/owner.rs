//! Whose rows a statement is about.

use std::sync::{Arc, OnceLock};

/// Whose rows are meant. Each owner has statements of its own, under the same names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The messages that writers have enqueued. A published row may be kept, and then replayed.
    Outbox,
    /// The events that the consumer of this name has received. A handled row is deleted, and leaves a marker.
    Consumer(ConsumerName),
}

/// What a consumer is called. One that is renamed keeps its rows under its first name, so processes of both names share them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConsumerName {
    pub(crate) given: Arc<str>,
    /// The program has said that the consumer had this name before.
    pub(crate) former: Option<Arc<str>>,
    /// The name of its rows, once the database has been asked.
    pub(crate) stored: Arc<OnceLock<String>>,
}

impl From<&str> for ConsumerName {
    fn from(given: &str) -> Self {
        Self { given: given.into(), former: None, stored: Arc::default() }
    }
}

impl Owner {
    /// What the name of the table with its rows adds to the outbox's.
    pub fn table_suffix(&self) -> &'static str {
        match self {
            Self::Outbox => "",
            Self::Consumer(_) => "_received",
        }
    }

    /// The name that a consumer's rows have.
    pub(crate) fn consumer_name(&self) -> Option<&str> {
        match self {
            Self::Outbox => None,
            Self::Consumer(name) => Some(name.stored.get().map_or(&name.given, |stored| stored)),
        }
    }
}
