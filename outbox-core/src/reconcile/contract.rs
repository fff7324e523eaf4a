use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use auto_impl::auto_impl;
use futures::stream::BoxStream;
use uuid::Uuid;

use crate::admin::Actor;
use crate::{Error, Result};

/// The writer's side of a [`Reconciliation`](super::Reconciliation): an outbox, or a list that stands in for one.
///
/// Every SQL store is one, and so is [`MemoryStore`](crate::memory::MemoryStore).
#[async_trait]
#[auto_impl(Arc, Box)]
pub trait Written: Send + Sync {
    /// The events in enqueue order, a few thousand at a time. It may leave out those that were published before `since`.
    /// **It holds no connection between two pages,** because a repair may need that.
    fn pages(&self, since: Option<SystemTime>) -> BoxStream<'_, Result<Vec<WrittenEvent>>>;

    /// The time by the clock that stamps the events, if that can be asked.
    async fn now(&self) -> Result<Option<SystemTime>> {
        Ok(None)
    }

    /// Does [`Repair::Replay`](crate::admin::Repair::Replay) to these events, and returns how many it sends again.
    async fn replay(&self, by: &Actor, event_ids: &[String]) -> Result<u64> {
        let _ = (by, event_ids);
        Err(Error::invalid("a list of ids cannot send events; replay the missing from the writer's outbox"))
    }
}

/// An event of the writer's, without its key and contents.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WrittenEvent {
    /// Its id, as the writer has stored it.
    pub event_id: String,
    /// Its topic, unless only its id is known.
    pub topic: Option<String>,
    /// When it could first be sent: at its enqueue, or at its delivery time. A replay does not change this.
    pub due_at: Option<SystemTime>,
    /// When it was last published. An event that has a topic and lacks this is pending, scheduled or dead.
    pub published_at: Option<SystemTime>,
}

impl WrittenEvent {
    /// The event of a row.
    pub fn new(
        event_id: String,
        topic: String,
        due_at: SystemTime,
        published_at: Option<SystemTime>,
    ) -> Self {
        Self { event_id, topic: Some(topic), due_at: Some(due_at), published_at }
    }

    /// An event of which it is only known that the consumer should have it.
    pub fn from_id(event_id: String) -> Self {
        Self { event_id, topic: None, due_at: None, published_at: None }
    }

    /// A relay sends a UUID in one spelling, however its writer stored it.
    pub(super) fn id_as_sent(&self) -> String {
        self.event_id.parse::<Uuid>().map_or_else(|_| self.event_id.clone(), |id| id.to_string())
    }

    /// A time before which no consumer can have had it. With only an id to go by, that is the time in a UUID of version 7.
    pub(super) fn not_sent_before(&self) -> SystemTime {
        let from_id = || {
            let id = self.event_id.parse::<Uuid>().ok().filter(|id| id.get_version_num() == 7)?;
            let time =
                SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(id.get_timestamp()?.to_unix().0))?;
            // A writer may choose any bits for an id.
            Some(time).filter(|&time| time <= SystemTime::now())
        };
        let due_at = self.due_at.or_else(from_id).unwrap_or(SystemTime::UNIX_EPOCH);
        self.published_at.map_or(due_at, |published_at| published_at.min(due_at))
    }
}
