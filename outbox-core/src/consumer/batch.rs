use std::collections::BTreeMap;

use super::arrival::storable;
use super::{Arrival, Offset};

/// Messages in the broker's order.
///
/// A *stream* is whatever has an order of its own: a partition, or a queue. One batch at a time is
/// stored for each, so that the rows are in the broker's order even when two receivers overlap.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub(super) arrivals: Vec<Arrival>,
    streams: BTreeMap<String, Write>,
    /// How far the source has read each log. The tracker makes positions of this.
    pub(super) progress: BTreeMap<String, Progress>,
    /// Whether the source's queues had no more.
    pub(super) is_at_the_end: bool,
    bytes: usize,
    room: usize,
}

/// What a batch does to a stream's position.
#[derive(Clone, Debug, Default)]
struct Write {
    position: Option<String>,
    expected: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Progress {
    /// The number of the first message, unless the source has accounted for what came before it.
    first: Option<u64>,
    /// Where numbers are first missing between two of the batch's messages.
    hole: Option<Offset>,
    pub end: Option<Offset>,
    /// The last message's place in the batch, and where it ends in the log.
    pub last: Option<(usize, Offset)>,
    pub is_interrupted: bool,
}

impl Progress {
    /// Where, from `next` on, the source has first left out numbers that it did not pass.
    pub(super) fn first_hole(&self, next: &Offset) -> Option<Offset> {
        self.first.filter(|&first| first > next.number).map(|_| next).or(self.hole.as_ref()).cloned()
    }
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
            self.write(stream);
        }
        let arrival = arrival.into();
        self.bytes += arrival.event().size();
        self.arrivals.push(arrival);
    }

    /// Adds the next message of a [log](super::Stream::log), which ends at `end`: its own number plus one. If numbers
    /// are missing before it, the consumer asks whether the log has dropped them.
    pub fn push_at(&mut self, stream: &str, end: impl Into<Offset>, arrival: impl Into<Arrival>) {
        let end = end.into();
        let place = self.arrivals.len();
        self.push(stream, arrival);
        let number = end.number.saturating_sub(1);
        self.change_progress(stream, |progress| {
            match &progress.end {
                None => progress.first = Some(number),
                Some(earlier) if earlier.number < number => {
                    progress.hole.get_or_insert_with(|| earlier.clone());
                }
                Some(_) => {}
            }
            progress.last = Some((place, end.clone()));
            progress.end = Some(end);
        });
    }

    /// Says that a log has no further message for this source before `offset`, and has dropped none there unread. What
    /// lies between is, say, another subject's, or a transaction's marker.
    pub fn pass(&mut self, stream: &str, offset: impl Into<Offset>) {
        self.change_progress(stream, |progress| progress.end = Some(offset.into()));
    }

    /// Says that a log may have changed since its last message here, as it can while a connection is lost. The consumer
    /// verifies it, and assigns it again. Add no more of its messages to this batch.
    pub fn interrupt(&mut self, stream: &str) {
        self.change_progress(stream, |progress| progress.is_interrupted = true);
    }

    /// Says that the source's queues had no further message ready, which an empty batch says too. Under steady load, only
    /// this tells the consumer that an event's predecessor is not in a backlog.
    pub fn reach_the_end(&mut self) {
        self.is_at_the_end = true;
    }

    fn change_progress(&mut self, stream: &str, change: impl FnOnce(&mut Progress)) {
        match self.progress.get_mut(stream) {
            Some(progress) => change(progress),
            None => change(self.progress.entry(stream.to_owned()).or_default()),
        }
    }

    /// Stores up to 255 bytes with the rows, for a source that keeps a position of its own and has no
    /// [`Streams`](super::Streams).
    pub fn set_position(&mut self, stream: &str, position: impl Into<String>) {
        self.write(stream).position = Some(position.into());
    }

    /// Like [`set_position`](Self::set_position), with up to 1,024 bytes. The batch is stored only if the position is
    /// `expected` until then, which is empty for none.
    pub fn replace_position(
        &mut self,
        stream: &str,
        expected: impl Into<String>,
        position: impl Into<String>,
    ) {
        *self.write(stream) = Write { position: Some(position.into()), expected: Some(expected.into()) };
    }

    fn write(&mut self, stream: &str) -> &mut Write {
        self.streams.entry(storable(stream.as_bytes())).or_default()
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
        self.streams.iter().map(|(stream, write)| (stream.as_str(), write.position.as_deref()))
    }

    /// The position that one of its [`streams`](Self::streams) must have, if any must. Empty text stands for none.
    pub fn expected(&self, stream: &str) -> Option<&str> {
        self.streams.get(stream)?.expected.as_deref()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The id of the last message of each log, or else of the last of all.
    pub(super) fn last_events(&self) -> Vec<(Option<String>, String)> {
        let id = |arrival: &Arrival| arrival.event().id().to_owned();
        let of_log = |(log, progress): (&String, &Progress)| {
            let (place, _) = progress.last.as_ref()?;
            Some((Some(log.clone()), id(self.arrivals.get(*place)?)))
        };
        match self.progress.is_empty() {
            true => Vec::from_iter(self.arrivals.last().map(|arrival| (None, id(arrival)))),
            false => self.progress.iter().filter_map(of_log).collect(),
        }
    }

    /// The same positions, with other messages.
    pub(super) fn with_arrivals(&self, arrivals: Vec<Arrival>) -> Self {
        Self { arrivals, streams: self.streams.clone(), bytes: self.bytes, ..Self::default() }
    }

    /// Takes the first half away. The new positions stay with the rest.
    pub(super) fn first_half(&mut self) -> Self {
        let arrivals: Vec<_> = self.arrivals.drain(..self.arrivals.len() / 2).collect();
        let bytes = arrivals.iter().map(|arrival| arrival.event().size()).sum();
        self.bytes = self.bytes.saturating_sub(bytes);
        let mut streams = self.streams.clone();
        streams.values_mut().for_each(|write| write.position = None);
        Self { arrivals, bytes, streams, ..Self::default() }
    }
}
