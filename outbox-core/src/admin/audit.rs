//! The record of what operators have done.

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use serde::Serialize;
use uuid::Uuid;

use super::{Filter, Repair};
use crate::{Error, Result, limits, time};

const REASON_BYTES: usize = 1000;
const IDS_IN_A_RECORD: usize = 100;

/// Who acts, and why.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::admin::Actor;
///
/// let by = Actor::new("on-call").reason("the schema is mended");
/// assert_eq!((&*by.name, &*by.via), ("on-call", "library"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Actor {
    /// Up to 255 bytes.
    pub name: String,
    /// The tool that the actor used: `library`, `command` or `dashboard`.
    pub via: String,
    /// Up to 1,000 bytes. It is kept for good, so it should not name anyone who may ask to be erased.
    pub reason: Option<String>,
    /// The actor has the database's credentials, and so could select a payload anyway. A payload is then revealed even
    /// where that cannot be recorded.
    pub has_database_access: bool,
}

impl Actor {
    /// Someone who acts through the library.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), via: "library".to_owned(), reason: None, has_database_access: false }
    }

    /// Names the tool.
    pub fn via(self, tool: impl Into<String>) -> Self {
        Self { via: tool.into(), ..self }
    }

    /// Says why. A blank reason is none.
    pub fn reason(self, reason: impl AsRef<str>) -> Self {
        let reason = Some(reason.as_ref().trim()).filter(|reason| !reason.is_empty());
        Self { reason: reason.map(str::to_owned), ..self }
    }

    /// Sets [`has_database_access`](Self::has_database_access).
    pub fn with_database_access(self) -> Self {
        Self { has_database_access: true, ..self }
    }

    /// Fails if it is past a limit.
    pub fn check(&self) -> Result<()> {
        limits::check_name("user's name", &self.name).map_err(Error::invalid)?;
        limits::check_name("tool's name", &self.via).map_err(Error::invalid)?;
        if self.reason.as_ref().is_some_and(|reason| reason.len() > REASON_BYTES) {
            return Err(Error::invalid(format!(
                "the reason is over the limit of {REASON_BYTES} bytes; shorten it"
            )));
        }
        Ok(())
    }
}

/// This program, by the name of its file.
impl Default for Actor {
    fn default() -> Self {
        let path = std::env::current_exe().unwrap_or_default();
        Self::new(path.file_name().map_or("unknown".into(), |name| name.to_string_lossy()))
            .with_database_access()
    }
}

/// What an operator did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Action {
    /// See [`Repair::Retry`].
    Retry,
    /// See [`Repair::Discard`].
    Discard,
    /// See [`Repair::Replay`].
    Replay,
    /// Paused a topic.
    Pause,
    /// Resumed one.
    Resume,
    /// Read an event's payload and headers.
    Reveal,
    /// Had a consumer read a log again.
    Rewind,
    /// Closed a consumer's gap.
    #[serde(rename = "close-gap")]
    CloseGap,
    /// Replaced an event's payload.
    Amend,
    /// Gave a consumer another name.
    Rename,
    /// Deleted all that a consumer had stored.
    Remove,
}

impl Action {
    /// Every action.
    pub const ALL: &[Self] = &[
        Self::Retry,
        Self::Discard,
        Self::Replay,
        Self::Pause,
        Self::Resume,
        Self::Reveal,
        Self::Rewind,
        Self::CloseGap,
        Self::Amend,
        Self::Rename,
        Self::Remove,
    ];

    /// The name in the trail.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Retry => "retry",
            Self::Discard => "discard",
            Self::Replay => "replay",
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Reveal => "reveal",
            Self::Rewind => "rewind",
            Self::CloseGap => "close-gap",
            Self::Amend => "amend",
            Self::Rename => "rename",
            Self::Remove => "remove",
        }
    }
}

impl From<Repair> for Action {
    fn from(repair: Repair) -> Self {
        match repair {
            Repair::Retry => Self::Retry,
            Repair::Discard => Self::Discard,
            Repair::Replay => Self::Replay,
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Action {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().copied().find(|action| action.as_str().eq_ignore_ascii_case(name));
        found.ok_or_else(|| Error::invalid(format!("{name:?} is not an action")))
    }
}

/// One action in the audit trail.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AuditRecord {
    /// A UUID of version 7, which rises with time.
    pub id: Uuid,
    /// When it began, by the database's clock.
    pub at: SystemTime,
    /// Who, and why.
    pub by: Actor,
    /// What was done.
    pub action: Action,
    /// The action's target, as [`Filter::summary`] puts it.
    pub target: String,
    /// How many rows, topics, streams or gaps it has changed, or events it has shown.
    pub count: u64,
}

impl AuditRecord {
    /// The record of an action that begins now.
    pub fn new(by: Actor, action: Action, target: String) -> Self {
        Self { id: Uuid::now_v7(), at: SystemTime::now(), by, action, target, count: 0 }
    }
}

impl Filter {
    /// The filter in words, for a record that outlives an erasure. So it leaves out the key and the error, and has no
    /// hash of them either, from which a name could be guessed.
    pub fn summary(&self) -> String {
        let events = self.event_ids.as_ref().map(|ids| {
            let named =
                ids.iter().take(IDS_IN_A_RECORD).map(|id| &id[..id.floor_char_boundary(limits::TEXT_BYTES)]);
            let named = Vec::from_iter(named).join(" ");
            match ids.len() {
                0 => "no event".to_owned(),
                1 => format!("event {named}"),
                2..=IDS_IN_A_RECORD => format!("events {named}"),
                all => format!("events {named} and {} more", all - IDS_IN_A_RECORD),
            }
        });
        let states = Vec::from_iter(self.states.iter().map(|state| state.as_str())).join(" or ");
        let parts = [
            events,
            (!states.is_empty()).then(|| format!("state {states}")),
            self.topic
                .as_ref()
                .map(|topic| format!("topic {}", &topic[..topic.floor_char_boundary(limits::TEXT_BYTES)])),
            self.event_type
                .as_ref()
                .map(|name| format!("type {}", &name[..name.floor_char_boundary(limits::TEXT_BYTES)])),
            self.correlation_id.as_ref().map(|_| "one correlation id".to_owned()),
            self.key.as_ref().map(|_| "one key".to_owned()),
            self.error.as_ref().map(|_| "one error".to_owned()),
            self.since.map(|since| format!("since {}", time::write(since))),
            self.until.map(|until| format!("until {}", time::write(until))),
        ];
        let summary = Vec::from_iter(parts.into_iter().flatten()).join(", ");
        if summary.is_empty() { "all".to_owned() } else { summary }
    }
}
