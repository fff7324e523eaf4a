//! The same partitions as logs whose positions the consumer keeps, and what ordinary life does to those.

use std::collections::BTreeMap;
use std::time::SystemTime;

use futures::FutureExt;
use txoutbox_core::admin::{Rewind, StreamStatus};
use txoutbox_core::consumer::{Arrival, Batch, Lookup, Offset, Received, Stream, Streams, Subscription};
use txoutbox_core::memory::MemoryInbox;
use txoutbox_core::{Event, Result, Source, async_trait};

use super::world::{Defect, Entry, LARGEST_BATCH, PARTITIONS, Process, State, World, injected, latency};

#[derive(Default)]
pub(super) struct Past {
    /// The messages before this one have been dropped.
    start: usize,
    /// For each restore, how many messages it kept.
    restores: Vec<usize>,
    pub is_unreadable: bool,
    /// Whether the log has dropped messages past a position that the database had.
    may_have_a_gap: bool,
    /// The messages that it dropped unread before any restore, which a gap must own up to.
    owed: Vec<usize>,
}

impl State {
    /// The payload stands for a timestamp: a message that is sent again after a restore has another. A few are large.
    fn arrival(&self, partition: usize, place: usize) -> Arrival {
        let written = self.pasts[partition].restores.iter().rposition(|&kept| kept <= place);
        let number = self.logs[partition][place];
        let padding = if number % 40 == 39 { 20_000 } else { 0 };
        let event = self.event(number).with_payload(format!("{written:?}{}", " ".repeat(padding)));
        let arrival = Arrival::from(event).with_unique_id();
        if self.entries[number].is_unreadable { arrival.unreadable("injected") } else { arrival }
    }

    fn note_dropped(&mut self, number: usize) {
        let entry = &mut self.entries[number];
        entry.was_dropped = true;
        entry.may_be_lost |= !entry.stored;
    }
}

/// The consumer's database at one moment.
pub(super) struct Backup {
    positions: BTreeMap<String, String>,
    rows: Vec<Event>,
    entries: Vec<Entry>,
}

impl World {
    fn positions(&self) -> BTreeMap<String, String> {
        self.received().positions().now_or_never().unwrap().unwrap()
    }

    pub(super) fn trim(&self, partition: usize) {
        let stream = partition.to_string();
        let status = self.positions().get(&stream).and_then(|stored| StreamStatus::read(&stream, stored));
        let next: Option<usize> = status.and_then(|status| status.position?.parse().ok());
        let mut state = self.state();
        let old_start = state.pasts[partition].start;
        let start = fastrand::usize(old_start..=state.logs[partition].len());
        for place in old_start..start {
            let number = state.logs[partition][place];
            state.note_dropped(number);
            // A consumer that has not begun has missed nothing.
            if next.is_some()
                && state.entries[number].may_be_lost
                && state.pasts[partition].restores.is_empty()
            {
                state.pasts[partition].owed.push(number);
            }
        }
        state.pasts[partition].start = start;
        state.pasts[partition].may_have_a_gap |= next.is_none_or(|next| next < start);
    }

    /// With nothing kept, it is made anew.
    pub(super) fn restore_log(&self, partition: usize) {
        let mut state = self.state();
        let kept = if fastrand::bool() { 0 } else { fastrand::usize(..=state.logs[partition].len()) };
        for number in state.logs[partition].split_off(kept) {
            state.note_dropped(number);
        }
        let past = &mut state.pasts[partition];
        past.start = past.start.min(kept);
        past.restores.push(kept);
        past.may_have_a_gap |= past.start > 0;
        past.owed.clear();
    }

    pub(super) fn rewind(&self) {
        let mut batch = Batch::new();
        for (stream, stored) in self.positions() {
            let to = if fastrand::bool() {
                Rewind::Start
            } else {
                Rewind::Position(fastrand::u8(..20).to_string())
            };
            // One that would pass over messages is refused.
            to.request(&stream, &stored).into_iter().for_each(|request| batch.set_position(&stream, request));
        }
        self.received().insert(&batch).now_or_never().unwrap().unwrap();
    }

    pub(super) fn back_up(&self) -> Backup {
        let mut rows = [self.received().dead(), self.received().waiting()].concat();
        rows.sort_by_key(super::world::number);
        Backup { positions: self.positions(), rows, entries: self.state().entries.clone() }
    }

    /// It ends every process first.
    pub(super) fn restore_database(&self, backup: &Backup) {
        let received = MemoryInbox::<()>::new().received("c");
        let mut state = self.state();
        state.tasks.drain(..).for_each(|task| task.abort());
        state.inserting.clear();
        state.locks.clear();
        for (number, entry) in state.entries.iter_mut().enumerate() {
            let then = backup.entries.get(number);
            entry.stored = then.is_some_and(|then| then.stored);
            entry.effects = then.map_or(0, |then| then.effects);
            entry.discarded = then.is_some_and(|then| then.discarded);
            entry.may_be_lost |= entry.was_dropped && !entry.stored;
            if entry.effects > 0 || entry.discarded {
                received.mark(&[&number.to_string()]).now_or_never().unwrap().unwrap();
            }
        }
        let mut batch = Batch::new();
        for event in &backup.rows {
            let arrival = Arrival::from(event.clone());
            let is_unreadable = state.entries[super::world::number(event)].is_unreadable;
            batch.push("", if is_unreadable { arrival.unreadable("injected") } else { arrival });
        }
        backup.positions.iter().for_each(|(stream, position)| batch.set_position(stream, position));
        received.insert(&batch).now_or_never().unwrap().unwrap();
        *self.received.lock().unwrap() = received;
        for past in &mut state.pasts {
            past.may_have_a_gap |= past.start > 0;
            past.owed.clear();
        }
    }

    /// A log that was dropped unread and has no gap.
    pub(super) fn unowned_loss(&self) -> Option<usize> {
        let gaps = self.received().gaps();
        let state = self.state();
        let mut silent = (0..PARTITIONS).filter(|n| gaps.iter().all(|gap| gap.stream != n.to_string()));
        silent.find_map(|n| state.pasts[n].owed.iter().copied().find(|&number| !state.entries[number].stored))
    }

    pub(super) fn check_the_gaps_are_true(&self) {
        let mut state = self.state();
        for gap in self.received().gaps() {
            state.note("a gap");
            let past = &state.pasts[gap.stream.parse::<usize>().unwrap()];
            if !past.may_have_a_gap && past.restores.is_empty() {
                state.breaches.push(format!("no false gap: {gap:?}"));
            }
        }
    }
}

pub(super) struct LogReader {
    process: Process,
    /// For each assigned partition, its next message.
    next: BTreeMap<usize, usize>,
    /// How often each had been restored at the last survey before it was assigned.
    restores: [usize; PARTITIONS],
}

impl LogReader {
    pub(super) fn new(process: Process) -> Self {
        Self { process, next: BTreeMap::new(), restores: [0; PARTITIONS] }
    }

    async fn ask(&self) -> Result<()> {
        self.process.pause(latency()).await;
        let mut state = self.process.world.state();
        if state.broker_down || state.fault("broker error") { Err(injected()) } else { Ok(()) }
    }

    fn has(&self, defect: Defect) -> bool {
        self.process.world.defect == Some(defect)
    }
}

#[async_trait]
impl Source for LogReader {
    async fn receive(&mut self, _: &Subscription) -> Result<Batch> {
        self.ask().await?;
        let hides_gaps = self.has(Defect::SourcePassesOverWhatWasDropped);
        let mut batch = Batch::new();
        {
            let state = self.process.world.state();
            for (&partition, next) in &mut self.next {
                let stream = partition.to_string();
                let past = &state.pasts[partition];
                if past.is_unreadable || past.restores.len() != self.restores[partition] {
                    batch.interrupt(&stream);
                    continue;
                } else if hides_gaps && *next < past.start {
                    batch.pass(&stream, past.start as u64);
                }
                let places = past.start.max(*next)..state.logs[partition].len();
                for place in places.take(fastrand::usize(1..=LARGEST_BATCH / PARTITIONS + 1)) {
                    *next = place + 1;
                    batch.push_at(&stream, *next as u64, state.arrival(partition, place));
                }
            }
        }
        self.process.pause(4 * latency()).await;
        Ok(batch)
    }

    async fn acknowledge(&mut self) -> Result<()> {
        self.ask().await
    }

    async fn close(&mut self) {
        self.next.clear();
    }

    fn streams(&mut self) -> Option<&mut dyn Streams> {
        Some(self)
    }
}

#[async_trait]
impl Streams for LogReader {
    async fn survey(&mut self, _: &Subscription) -> Result<Vec<Stream>> {
        self.ask().await?;
        let state = self.process.world.state();
        let mut survey = Vec::new();
        for (partition, past) in state.pasts.iter().enumerate() {
            if !self.next.contains_key(&partition) {
                self.restores[partition] = past.restores.len();
            }
            let extent = (past.start as u64).into()..(state.logs[partition].len() as u64).into();
            survey.push(match past.is_unreadable {
                true => Stream::unreadable(partition.to_string(), injected()),
                false => Stream::log(partition.to_string(), extent),
            });
        }
        Ok(survey)
    }

    async fn assign(&mut self, stream: &str, from: Option<&Offset>) -> Result<()> {
        let partition = stream.parse().unwrap();
        self.next.remove(&partition);
        self.next.extend(from.map(|from| (partition, from.number as usize)));
        Ok(())
    }

    async fn message_before(&mut self, stream: &str, offset: &Offset) -> Result<Lookup> {
        self.ask().await?;
        let partition: usize = stream.parse().unwrap();
        let state = self.process.world.state();
        let place = offset.number as usize - 1;
        let is_there = (state.pasts[partition].start..state.logs[partition].len()).contains(&place);
        Ok(match is_there && !self.has(Defect::SourceFindsNoMessage) {
            true => Lookup::Found(state.arrival(partition, place).into()),
            false => Lookup::Removed,
        })
    }

    async fn offset_at(&mut self, _: &str, _: SystemTime) -> Result<Offset> {
        unreachable!("no rewind here is to a time")
    }
}
