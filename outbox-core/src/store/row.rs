use std::fmt;
use std::time::{Duration, SystemTime};

use uuid::Uuid;

use crate::chain::Step;
use crate::key::Key;
use crate::{Error, Event, Result};

/// Names a row. The relay only compares it and hands it back.
///
/// It must never come to name another row. A store whose counter can go back after a crash mixes
/// in the event id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowId(pub u128);

/// A row as it was when the relay read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowRef {
    /// Which row.
    pub id: RowId,
    /// Starts at 0, and rises with each recorded failure and each operator's repair.
    pub version: u32,
}

/// Whether a row that was read may be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Readiness {
    /// Yes, once the rows before it have been.
    Ready,
    /// A fresh row whose key is held.
    Held,
    /// A row whose delivery time or due time is in the future, or a dead one.
    NotDue,
}

/// A row that a store hands to the relay.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// Which row, at which version.
    pub reference: RowRef,
    /// Its shard.
    pub shard: u8,
    /// [`NewRow::effective_order_key`], which need not be the event's key.
    pub order_key: Option<Key>,
    /// What to publish, or why the row cannot be read. Such a row must not fail the whole read.
    pub event: Result<Event, String>,
    /// If `event` is an error: an event with just the id and the topic, as far as they can be read.
    pub remains: Option<Event>,
    /// Whether it may be sent.
    pub readiness: Readiness,
    /// How many attempts have been counted.
    pub attempts: u32,
    /// The time since it became due: its enqueue, its delivery time or its replay.
    pub age: Duration,
    /// For a consumer's row, what [`Received::record_runs`](crate::consumer::Received::record_runs) wrote.
    pub unfinished_runs: u32,
    pub(crate) step: Option<Step>,
}

impl Row {
    /// A row that is ready, with no attempts and no age.
    pub fn new(reference: RowRef, shard: u8, order_key: Option<Key>, event: Result<Event, String>) -> Self {
        Self {
            reference,
            shard,
            order_key,
            event,
            remains: None,
            readiness: Readiness::Ready,
            attempts: 0,
            age: Duration::ZERO,
            unfinished_runs: 0,
            step: None,
        }
    }
}

/// What became of a row. A store must handle every case, so none will be added.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// The broker acknowledged it. Mark it, or delete it.
    Published,
    /// Park it **if it is fresh**. The version stays, because the row may still be in flight.
    Park {
        /// Whether it becomes due now, or at its delivery time if that is later. Otherwise it has
        /// no due time, and waits to be unblocked.
        due: bool,
    },
    /// Park it, record the error and raise the version.
    Retry {
        /// How long until it is due.
        after: Duration,
        /// Whether this counts as an attempt.
        counted: bool,
        /// What went wrong, on one short line.
        error: String,
    },
    /// Make it dead, count an attempt, record the error and raise the version.
    Dead {
        /// Whether it holds its key.
        hold: bool,
        /// What went wrong, on one short line.
        error: String,
    },
}

/// When a delayed message may go. A store must handle both cases, so none will be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// At this time, between the years 1970 and 9000.
    At(SystemTime),
    /// This long after the insert, by the store's clock.
    After(Duration),
}

impl Delivery {
    /// Keeps it within what every database can store.
    pub(crate) fn checked(self) -> Result<Self> {
        const YEAR: Duration = Duration::from_secs(365 * 86_400);
        match self {
            Self::At(time) if time < SystemTime::UNIX_EPOCH + 7000 * YEAR => {
                // A test does not move the database's clock.
                let time = time.checked_sub(crate::time::skipped()).unwrap_or(time);
                Ok(Self::At(time.max(SystemTime::UNIX_EPOCH)))
            }
            Self::After(delay) if delay < 5000 * YEAR => Ok(self),
            _ => Err(Error::invalid("the delivery time is thousands of years away; check its unit")),
        }
    }
}

/// A checked message, ready to insert. See [`Message::into_row`](crate::Message::into_row).
#[derive(Clone)]
#[non_exhaustive]
pub struct NewRow {
    /// The event's id, as a UUID.
    pub event_id: Uuid,
    /// Whether the writer chose the id, so that it may be a repeat.
    pub id_was_chosen: bool,
    pub(crate) id_was_derived: bool,
    /// What will be published.
    pub event: Event,
    /// The order key, if the writer gave one.
    pub order_key: Option<String>,
    /// The delay, if there is one.
    pub delivery: Option<Delivery>,
}

impl NewRow {
    /// Call this when the outbox has one of the rows' ids already, and try again if it returns `true`. A handler's messages
    /// have derived ids, and get new ones here, because an operator must be applying their event again on purpose.
    pub fn renew_derived_ids<'a>(rows: impl IntoIterator<Item = &'a mut Self>) -> bool {
        let mut has_renewed = false;
        for row in rows.into_iter().filter(|row| row.id_was_derived) {
            row.event_id = Uuid::now_v7();
            row.event = row.event.clone().with_id(row.event_id.to_string());
            row.id_was_chosen = false;
            row.id_was_derived = false;
            has_renewed = true;
        }
        has_renewed
    }

    /// The key that orders the row: the order key, else the broker's. A delayed row has none.
    pub fn effective_order_key(&self) -> Option<&str> {
        self.order_key.as_deref().or(self.event.key()).filter(|_| self.delivery.is_none())
    }
}

impl fmt::Debug for NewRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewRow").field("event", &self.event).finish_non_exhaustive()
    }
}
