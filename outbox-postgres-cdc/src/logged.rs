//! A message as the log has it.

use std::time::{Duration, SystemTime};

use txoutbox_core::store::Key;
use txoutbox_core::{Event, Uuid, limits};

use crate::signatures::Signed;

/// The time from 1970 to 2000, where PostgreSQL's times start.
pub(crate) const EPOCH_SHIFT: Duration = Duration::from_secs(946_684_800);

/// The transaction that is being read.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    pub commit: u64,
    pub xid: u32,
    pub time: i64,
    /// How many inserts and log-only messages of the transaction came before.
    pub ordinal: u64,
    /// Everything before the transaction ends here.
    pub resume_from: u64,
}

impl Origin {
    /// Rises through the log, and is the same each time that the log is read.
    pub(crate) fn position(&self) -> u128 {
        u128::from(self.commit) << 48 | u128::from(self.ordinal)
    }

    /// An event id that no other insert has.
    pub(crate) fn unique_id(&self) -> Uuid {
        Uuid::from_u128(self.position() ^ (self.time as u128) << 76)
    }

    pub(crate) fn committed(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + EPOCH_SHIFT + Duration::from_micros(self.time.max(0) as u64)
    }
}

pub(crate) struct Logged {
    pub origin: Origin,
    /// Its id, if it was inserted into our own table.
    pub id: Option<i64>,
    pub event: Event,
    pub order_key: Option<String>,
    /// If it is delayed, until when, in microseconds since 1970.
    pub deliver_at: Option<i64>,
    /// Why it cannot be sent, and headers to store that keep it so.
    pub defect: Option<(String, String)>,
    /// A log-only message has this until its signature is found good.
    pub unchecked: Option<Signed>,
}

impl Logged {
    /// The key, as the table's `held_key` would have it.
    pub(crate) fn key(&self) -> Option<Key> {
        let key = self.order_key.as_deref().or(self.event.key()).filter(|_| self.deliver_at.is_none())?;
        Some(Key::new(
            &key[..key.char_indices().nth(limits::TEXT_BYTES + 1).map_or(key.len(), |(end, _)| end)],
        ))
    }

    /// The memory that it takes, roughly.
    pub(crate) fn size(&self) -> usize {
        let Self { event, order_key, defect, .. } = self;
        let texts = [
            Some(event.topic()),
            event.key(),
            event.event_type(),
            order_key.as_deref(),
            defect.as_ref().map(|defect| &*defect.1),
        ];
        event.size() + texts.into_iter().flatten().map(str::len).sum::<usize>()
    }
}
