use std::sync::atomic::{AtomicU64, Ordering};

/// How much of one topic a [`Publisher`](super::Publisher) takes at once. By default that is any number of messages,
/// and one of each key.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::publisher::Limits;
///
/// let limits = Limits::default().with_in_flight(2000).with_run(100);
/// assert_eq!((limits.in_flight, limits.run), (2000, 100));
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Limits {
    /// The most messages that are worth having in flight.
    pub in_flight: usize,
    /// The most events for one call of [`publish_run`](super::Publisher::publish_run). With 1 the relay never calls it,
    /// and a key gets one message per round trip.
    pub run: usize,
    pub(crate) shared: Option<SharedLimit>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { in_flight: usize::MAX, run: 1, shared: None }
    }
}

impl Limits {
    /// Sets [`in_flight`](Self::in_flight).
    pub fn with_in_flight(self, messages: usize) -> Self {
        Self { in_flight: messages, ..self }
    }

    /// Sets [`run`](Self::run).
    pub fn with_run(self, events: usize) -> Self {
        Self { run: events, ..self }
    }

    /// Whether a topic that has `own` messages in flight may send another. `all` counts those under its shared limit.
    pub(crate) fn admits(&self, own: usize, all: usize) -> bool {
        let has_own_room = own == 0 || own < self.in_flight;
        has_own_room && self.shared.is_none_or(|shared| all < shared.open_to(own))
    }
}

/// How many messages several topics may have in flight together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SharedLimit {
    id: u64,
    pub messages: usize,
}

impl SharedLimit {
    pub(crate) fn new(messages: usize) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), messages }
    }

    pub(super) fn times(self, factor: usize) -> Self {
        Self { messages: self.messages.saturating_mul(factor), ..self }
    }

    fn open_to(self, own: usize) -> usize {
        let reserved_for_idle_topics = self.messages / 8;
        if own == 0 { self.messages } else { self.messages - reserved_for_idle_topics }
    }
}
