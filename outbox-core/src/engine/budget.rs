//! How much the window may hold, and how much of that is in flight.

use std::time::Duration;

use tokio::time::Instant;

use super::load::Load;
use super::window::Window;
use crate::limits::PAYLOAD_BYTES;

/// How long rows may stand in the way of others before something is done about them.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);

pub(super) fn stuck_since(now: Instant) -> Instant {
    now.checked_sub(PATIENCE).unwrap_or(now)
}

/// A send cannot be taken back. So when those that hang fill the window, it grows by a reserve for the
/// other messages.
pub(super) struct Budget {
    /// What the settings allow.
    pub usual: Load,
    pub in_flight: Load,
    hanging: Load,
    next_count: Instant,
}

impl Budget {
    pub(super) fn new(usual: Load, now: Instant) -> Self {
        Self { usual, in_flight: Load::default(), hanging: Load::default(), next_count: now }
    }

    pub(super) fn count_hanging(&mut self, window: &Window, now: Instant) {
        if self.usual.covers(self.in_flight.plus(self.reserve())) {
            self.hanging = Load::default();
        } else if now >= self.next_count {
            (self.hanging, self.next_count) = (window.sent_before(stuck_since(now)), now + PATIENCE / 10);
        }
    }

    fn reserve(&self) -> Load {
        self.usual.fraction(4)
    }

    /// What is in flight can be over the usual by one message.
    fn ceiling(&self) -> Load {
        self.usual.plus(self.reserve()).plus(Load { rows: 0, bytes: PAYLOAD_BYTES })
    }

    pub(super) fn capacity(&self) -> Load {
        let lacking = self.hanging.min(self.in_flight).plus(self.reserve()).minus(self.usual);
        self.usual.plus(lacking).min(self.ceiling())
    }

    pub(super) fn free_to_send(&self) -> Load {
        self.capacity().minus(self.in_flight)
    }

    /// Whether this message would use up the reserve, should it hang too.
    pub(super) fn is_too_large(&self, bytes: usize) -> bool {
        self.capacity().bytes > self.usual.bytes && bytes > self.ceiling().minus(self.in_flight).bytes / 4
    }

    /// The room for a read, if there is enough to be worth one.
    pub(super) fn worth_reading(&self, room: Load) -> Option<Load> {
        // Messages that hang keep their room until they time out, so less will do beside them.
        let least = self.free_to_send().fraction(4);
        (room.rows > 0 && room.bytes > 0 && room.covers(least)).then(|| room.min(self.usual.fraction(2)))
    }
}
