//! Selecting rows.

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use serde::Serialize;
use uuid::Uuid;

use crate::{Error, Result};

/// What to do to rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Repair {
    /// Makes dead, failing and skipped rows due now, with their attempts reset. An early event goes on without its
    /// predecessor, but only if the filter names its id.
    Retry,
    /// Deletes rows, which releases their keys. Unless the filter names event ids or states, it
    /// takes only dead rows.
    Discard,
    /// Sends published rows again, under their event ids.
    Replay,
}

/// Where a row stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// Due and unpublished. As a filter it includes failing, held and early rows.
    Pending,
    /// Pending, and its last publish did not succeed.
    Failing,
    /// Pending, behind a failing or dead row of its key.
    Held,
    /// Pending in a consumer, which has yet to receive an earlier event of its key.
    Early,
    /// Its delivery time has not come.
    Scheduled,
    /// It waits for an operator.
    Dead,
    /// No handler of its consumer took its type. It holds no key, and a retry offers it to the handlers again.
    Skipped,
    /// The broker has acknowledged it.
    Published,
}

impl State {
    /// Every state.
    pub const ALL: &[Self] = &[
        Self::Pending,
        Self::Failing,
        Self::Held,
        Self::Early,
        Self::Scheduled,
        Self::Dead,
        Self::Skipped,
        Self::Published,
    ];

    /// The name in the command and in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Failing => "failing",
            Self::Held => "held",
            Self::Early => "early",
            Self::Scheduled => "scheduled",
            Self::Dead => "dead",
            Self::Skipped => "skipped",
            Self::Published => "published",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for State {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|state| state.as_str().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|state| state.as_str()).collect();
            Error::invalid(format!("{name:?} is not a state; choose from {}", names.join(", ")))
        })
    }
}

/// Selects the rows that meet all of its conditions. The default selects every row.
///
/// The example of [`Admin`](super::Admin) uses one.
#[derive(Clone, Default)]
#[non_exhaustive]
#[must_use]
pub struct Filter {
    /// Any of these events. An empty list selects no row.
    pub event_ids: Option<Vec<String>>,
    /// Any of these states, if there are any.
    pub states: Vec<State>,
    /// This topic.
    pub topic: Option<String>,
    /// This event type.
    pub event_type: Option<String>,
    /// This [correlation id](crate::Event::correlation_id).
    pub correlation_id: Option<String>,
    /// This key or order key.
    pub key: Option<String>,
    /// Enqueued at or after this time.
    pub since: Option<SystemTime>,
    /// Enqueued before this time.
    pub until: Option<SystemTime>,
    /// This last error, as [`Admin::failures`](super::Admin::failures) gives it.
    pub error: Option<String>,
}

impl Filter {
    /// Selects one event.
    pub fn event(event_id: Uuid) -> Self {
        Self::events([event_id])
    }

    /// Selects these events.
    pub fn events(event_ids: impl IntoIterator<Item = Uuid>) -> Self {
        Self::events_named(event_ids)
    }

    /// Selects these events of a consumer, whose ids may be any text.
    pub fn events_named(event_ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { event_ids: Some(event_ids.into_iter().map(Into::into).collect()), ..Self::default() }
    }

    /// Narrows it to rows with this last error.
    pub fn error(self, error: impl Into<String>) -> Self {
        Self { error: Some(error.into()), ..self }
    }

    /// Narrows it to these states.
    pub fn states(mut self, states: &[State]) -> Self {
        self.states = states.to_vec();
        self
    }

    /// Narrows it to a topic.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.topic = Some(topic.into());
        self
    }

    /// Narrows it to an event type.
    pub fn event_type(self, event_type: impl Into<String>) -> Self {
        Self { event_type: Some(event_type.into()), ..self }
    }

    /// Narrows it to the event with this id, and to those that have it as their correlation id.
    pub fn correlation_id(self, id: impl Into<String>) -> Self {
        Self { correlation_id: Some(id.into()), ..self }
    }

    /// Narrows it to a key or order key.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Narrows it to rows enqueued at or after this time.
    pub fn since(self, time: SystemTime) -> Self {
        Self { since: Some(time), ..self }
    }

    /// Narrows it to rows enqueued before this time.
    pub fn until(self, time: SystemTime) -> Self {
        Self { until: Some(time), ..self }
    }
}

// Keys often name a person.
impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filter")
            .field("event_ids", &self.event_ids)
            .field("states", &self.states)
            .field("topic", &self.topic)
            .finish_non_exhaustive()
    }
}

impl Repair {
    /// The states of the rows that this repair may touch under `filter`. A row must also match the
    /// filter itself.
    pub fn states(self, filter: &Filter) -> &'static [State] {
        match self {
            Self::Retry if filter.event_ids.is_some() => {
                &[State::Dead, State::Failing, State::Skipped, State::Early]
            }
            Self::Retry => &[State::Dead, State::Failing, State::Skipped],
            Self::Replay => &[State::Published],
            Self::Discard if filter.event_ids.is_none() && filter.states.is_empty() => &[State::Dead],
            Self::Discard => State::ALL,
        }
    }
}
