use std::collections::BTreeMap;

use super::Arrival;

/// Messages in the broker's order.
///
/// A *stream* is whatever has an order of its own: a partition, or a queue. One batch at a time is
/// stored for each, so that the rows are in the broker's order even when two receivers overlap.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub(super) arrivals: Vec<Arrival>,
    pub(super) streams: BTreeMap<String, Option<String>>,
    bytes: usize,
    room: usize,
}

impl Batch {
    pub(super) const ROWS: usize = 1000;
    const BYTES: usize = 2 << 20;

    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty one that takes up to 2,000 messages, as far as the backlog has [`room`](super::Subscription::room) for
    /// them. Fewer and larger batches cost the database less.
    pub fn with_room(room: usize) -> Self {
        Self { room, ..Self::default() }
    }

    /// Adds the next message of `stream`.
    pub fn push(&mut self, stream: &str, arrival: impl Into<Arrival>) {
        if !self.streams.contains_key(stream) {
            self.streams.entry(super::arrival::storable(stream.as_bytes())).or_default();
        }
        let arrival = arrival.into();
        self.bytes += arrival.event().size();
        self.arrivals.push(arrival);
    }

    /// Stores up to 255 bytes with the rows, for a broker that does not remember where a consumer is.
    pub fn set_position(&mut self, stream: &str, position: impl Into<String>) {
        self.streams.insert(super::arrival::storable(stream.as_bytes()), Some(position.into()));
    }

    /// Whether it is large enough: 1,000 messages unless it was given more room, or 2 MiB.
    pub fn is_full(&self) -> bool {
        self.arrivals.len() >= self.room.clamp(Self::ROWS, 2 * Self::ROWS) || self.bytes >= Self::BYTES
    }

    /// The messages.
    pub fn arrivals(&self) -> &[Arrival] {
        &self.arrivals
    }

    /// The streams that it writes for, sorted, each with any new position.
    pub fn streams(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.streams.iter().map(|(stream, position)| (stream.as_str(), position.as_deref()))
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes the first half away. The positions stay with the rest.
    pub(super) fn first_half(&mut self) -> Self {
        let arrivals: Vec<_> = self.arrivals.drain(..self.arrivals.len() / 2).collect();
        let bytes = arrivals.iter().map(|arrival| arrival.event().size()).sum();
        self.bytes = self.bytes.saturating_sub(bytes);
        Self {
            arrivals,
            bytes,
            room: 0,
            streams: self.streams.keys().map(|stream| (stream.clone(), None)).collect(),
        }
    }
}
