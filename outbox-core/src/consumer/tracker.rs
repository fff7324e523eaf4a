//! Which of a source's [`Streams`] this process reads, and how far it has got in each.
//!
//! Every write of a position names the one that it replaces, and fails if the database has another. So one rule covers
//! a restored database, an operator's rewind and a second process: the write fails, and the tracker looks again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::check::Check;
use super::facts::Kind;
use super::first_positions;
use super::links::{Goal, Progress};
use super::position::{Evidence, Position, Verdict};
use super::resume::Log;
use super::{Batch, Offset, Stream, Streams, Subscription};
use crate::admin::StreamStatus;
use crate::{Error, ErrorKind, Result};

/// A log that is being read is looked at closely this often. That can take a fetch, which delays the reading.
const VERIFY_INTERVAL: Duration = Duration::from_secs(5);
/// Of many logs, only as many are verified in one check as fit in this time. The others wait for the next check.
const VERIFY_BUDGET: Duration = Duration::from_millis(50);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_INTERVAL: Duration = Duration::from_secs(2);
/// A log that has run ahead of the others is not read for this long.
const REST: Duration = Duration::from_secs(1);

pub(super) struct Tracker {
    subscription: Subscription,
    reading: BTreeMap<String, Reading>,
    /// The positions that the last batch stores.
    unacknowledged: Vec<(String, Position)>,
    next_check: Instant,
    /// Streams that this process has given up are left to the others until this time.
    claims_from: Instant,
    /// What the last check found wrong with single streams.
    pub troubles: Vec<Error>,
    /// Whether the last check found every log stored up to its end.
    pub is_at_the_end: bool,
    progress: Arc<Progress>,
    /// Whether a batch since the last check has found the queues empty.
    has_seen_the_end: bool,
    /// The logs that have run ahead, each with the end of its rest.
    resting: BTreeMap<String, Instant>,
    /// Whether their rest goes on, because what they wait for cannot be read.
    pub keeps_resting: bool,
}

/// A stream that this process has claimed.
struct Reading {
    position: Position,
    /// The position as the database has it.
    stored: String,
    is_assigned: bool,
    verified_at: Instant,
    is_troubled: bool,
    failing_since: Option<Instant>,
}

impl Tracker {
    pub(super) fn new(subscription: Subscription, progress: Arc<Progress>) -> Self {
        Self {
            subscription,
            progress,
            has_seen_the_end: false,
            resting: BTreeMap::new(),
            keeps_resting: false,
            reading: BTreeMap::new(),
            unacknowledged: Vec::new(),
            next_check: Instant::now(),
            claims_from: Instant::now(),
            troubles: Vec::new(),
            is_at_the_end: false,
        }
    }

    pub(super) fn next_check(&self) -> Instant {
        self.next_check
    }

    pub(super) fn check_soon(&mut self) {
        self.next_check = Instant::now();
    }

    pub(super) fn has_assignments(&self) -> bool {
        self.reading.values().any(|reading| reading.is_assigned)
    }

    pub(super) fn has_a_queue(&self) -> bool {
        self.reading.values().any(|reading| reading.is_assigned && reading.position.next.is_none())
    }

    fn interval(&self) -> Duration {
        (self.subscription.lease() / 5).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
    }

    /// Compares the broker's streams with the stored positions, and assigns those that this process is to read.
    pub(super) async fn check(&mut self, streams: &mut dyn Streams) -> Result<()> {
        let began = Instant::now();
        self.is_at_the_end = false;
        self.resting.retain(|_, until| self.keeps_resting || began < *until);
        // The positions are read first, so that none of them can be past an end that the survey finds.
        let mut check = Check::read(&self.subscription).await?;
        self.give_up_on_failures(streams, &mut check).await?;
        self.subscription.has_early_events = self.progress.is_awaited();
        let survey = streams.survey(&self.subscription).await?;
        self.subscription.note_own(&survey)?;
        check.verifies_until = Instant::now() + VERIFY_BUDGET;
        self.troubles = first_positions::store(&self.subscription, streams, &survey, &mut check).await;

        self.report(&survey, &check, began);

        let is_gone = |name: &String| {
            !survey.iter().any(|stream| stream.name == *name && !matches!(stream.kind, Kind::Missing(_)))
        };
        for name in Vec::from_iter(self.reading.keys().filter(|name| is_gone(name)).cloned()) {
            self.release(streams, &name, &mut check).await?;
        }
        let mut is_at_the_end = true;
        let mut others_groups = check.others_groups(&survey);
        for Stream { name, kind, group, created, .. } in survey {
            check.is_in_anothers_group = group.as_ref().is_some_and(|group| others_groups.contains(group));
            if check.is_in_anothers_group {
                self.release(streams, &name, &mut check).await?;
            }
            let outcome = match kind {
                Kind::Log(extent) => {
                    let received = Arc::clone(&self.subscription.received);
                    let log = Log {
                        streams,
                        received: &*received,
                        name: &name,
                        extent: &extent,
                        created: created.as_deref(),
                    };
                    self.check_log(log, &mut check).await
                }
                Kind::Queue => self.check_queue(streams, &name, &mut check).await.map(|()| true),
                Kind::Missing(error) | Kind::Unreadable(error) => Err(error),
            };
            if let Some(reading) = self.reading.get_mut(&name) {
                reading.is_troubled = outcome.is_err() && !reading.position.is_stopped;
            }
            if outcome.is_ok() && !self.reading.contains_key(&name) {
                // Another process was quicker to claim it.
                others_groups.extend(group);
            }
            match outcome {
                Ok(has_all) => is_at_the_end &= has_all,
                Err(error) => self.troubles.push(error),
            }
        }
        self.has_seen_the_end = false;
        self.is_at_the_end = is_at_the_end && self.troubles.is_empty();
        self.next_check =
            Instant::now() + self.interval().max(began.elapsed().min(self.subscription.lease()));
        Ok(())
    }

    /// Tells the early events where every stream ends, if that is known.
    fn report(&self, survey: &[Stream], check: &Check, began: Instant) {
        let mut goals = Vec::new();
        for Stream { name, kind, written_end, .. } in survey {
            let position = check.get(name).and_then(|stored| Position::decode(stored)).unwrap_or_default();
            let goal = match (kind, position.next) {
                (Kind::Missing(_), _) => continue,
                (Kind::Log(extent), Some(next)) if next.number <= extent.end.number => {
                    Goal::Log(extent.end.number.max(written_end.unwrap_or_default()))
                }
                // The next end that its reader stores may have been found before now.
                (Kind::Queue, _) => Goal::Queue(position.ends_seen.saturating_add(2)),
                _ => return,
            };
            goals.push((name.clone(), goal));
        }
        self.progress.note_reading(SystemTime::now(), survey.iter().any(|stream| stream.latest_of.is_some()));
        if survey.iter().all(|stream| stream.written_end.is_some()) {
            self.progress.note_survey(began, goals);
        }
    }

    /// Stops reading a log for a while, so that those which it has run ahead of can catch up.
    pub(super) async fn rest(&mut self, streams: &mut dyn Streams, name: &str) -> Result<()> {
        let until = Instant::now() + REST;
        self.resting.insert(name.to_owned(), until);
        self.next_check = self.next_check.min(until);
        self.interrupt(streams, name).await
    }

    /// This process may be the only one that cannot read a stream, so after a lease it lets another try.
    async fn give_up_on_failures(&mut self, streams: &mut dyn Streams, check: &mut Check) -> Result<()> {
        let lease = self.subscription.lease();
        let mut failed = Vec::new();
        for (name, reading) in &mut self.reading {
            if reading.is_troubled
                && reading.failing_since.get_or_insert_with(Instant::now).elapsed() >= lease
            {
                failed.push(name.clone());
            }
        }
        for name in failed.iter().filter(|_| !check.others.is_empty()).collect::<Vec<_>>() {
            self.release(streams, name, check).await?;
            self.claims_from = Instant::now() + 2 * self.interval();
        }
        Ok(())
    }

    /// Returns whether the log is stored up to its end.
    async fn check_log(&mut self, mut log: Log<'_>, check: &mut Check) -> Result<bool> {
        let Log { name, extent, .. } = log;
        let Some(stored) = check.get(name) else { return Ok(false) };
        let mut position = Position::decode(stored).ok_or_else(|| {
            Error::new(
                ErrorKind::Config,
                format!("the stored position of {name:?} is damaged; delete its row"),
            )
        })?;
        if self.may_claim(&position, check) {
            position = self.resume(&mut log, position, check).await?;
        } else {
            self.forget(log.streams, name).await?;
        }
        if position.is_stopped && position.rewind.is_none() {
            let problem = StreamStatus::stopped(self.subscription.consumer(), name);
            return Err(Error::invalid(problem));
        }
        Ok(position.rewind.is_none() && position.next.is_some_and(|next| next.number == extent.end.number))
    }

    /// Goes on reading a log if it is as this process left it, and else finds where to read it from.
    async fn resume(
        &mut self,
        log: &mut Log<'_>,
        mut position: Position,
        check: &mut Check,
    ) -> Result<Position> {
        let Log { name, extent, .. } = *log;
        let is_current = |reading: &Reading| reading.is_assigned && check.get(name) == Some(&reading.stored);
        if let Some(reading) = self.reading.get_mut(name).filter(|reading| is_current(reading)) {
            let look_closely = reading.position.verified != reading.position.last
                && reading.verified_at.elapsed() >= VERIFY_INTERVAL
                && Instant::now() < check.verifies_until;
            if log.judge(&reading.position, look_closely).await? == Verdict::Same {
                if look_closely {
                    reading.position.verified.clone_from(&reading.position.last);
                    reading.verified_at = Instant::now();
                }
                return Ok(position);
            }
        }
        self.interrupt(log.streams, name).await?;
        let verdict = log.judge(&position, true).await?;
        log.mend(&mut position, verdict).await?;
        if let Some(offset) = position.verifiable().filter(|_| !position.is_stopped)
            && offset.number >= extent.start.number
        {
            position.move_to(offset.clone(), position.last.clone(), &extent.start);
        }
        self.claim(log.streams, name, position.clone(), check).await?;
        Ok(position)
    }

    async fn check_queue(&mut self, streams: &mut dyn Streams, name: &str, check: &mut Check) -> Result<()> {
        let stored = check.get(name).and_then(|stored| Position::decode(stored)).unwrap_or_default();
        if !self.may_claim(&stored, check) {
            return self.forget(streams, name).await;
        }
        let is_read =
            self.reading.get(name).is_some_and(|reading| reading.is_assigned && !reading.is_troubled);
        let has_ended = is_read && self.has_seen_the_end && self.progress.is_awaited();
        let ends_seen = stored.ends_seen.saturating_add(has_ended.into());
        self.claim(streams, name, Position { ends_seen, ..Position::default() }, check).await
    }

    fn may_claim(&self, position: &Position, check: &Check) -> bool {
        match &position.reader {
            _ if check.is_in_anothers_group => false,
            Some(reader) if *reader == self.subscription.process => true,
            Some(reader) if check.others.contains(reader) => false,
            _ => Instant::now() >= self.claims_from,
        }
    }

    /// Stores the position in this process's name, and has the source read from there.
    async fn claim(
        &mut self,
        streams: &mut dyn Streams,
        name: &str,
        mut position: Position,
        check: &mut Check,
    ) -> Result<()> {
        position.reader = Some(self.subscription.process.clone());
        let stored = position.encode();
        if !check.write(name, stored.clone()).await? {
            return self.forget(streams, name).await;
        }
        let earlier = self.reading.remove(name);
        let reading = Reading {
            position,
            stored,
            is_assigned: earlier.as_ref().is_some_and(|earlier| earlier.is_assigned),
            verified_at: Instant::now(),
            is_troubled: false,
            failing_since: earlier.and_then(|earlier| earlier.failing_since),
        };
        let reading = self.reading.entry(name.to_owned()).or_insert(reading);
        if !reading.is_assigned && !reading.position.is_stopped && !self.resting.contains_key(name) {
            streams.assign(name, Some(&reading.position.next.clone().unwrap_or_default())).await?;
            reading.is_assigned = true;
        }
        Ok(())
    }

    /// Stops reading a stream until a check has verified it.
    async fn interrupt(&mut self, streams: &mut dyn Streams, name: &str) -> Result<()> {
        if let Some(reading) = self.reading.get_mut(name).filter(|reading| reading.is_assigned) {
            streams.assign(name, None).await?;
            reading.is_assigned = false;
        }
        Ok(())
    }

    async fn forget(&mut self, streams: &mut dyn Streams, name: &str) -> Result<()> {
        self.interrupt(streams, name).await?;
        self.reading.remove(name);
        Ok(())
    }

    /// Leaves a stream to whichever process can read it.
    async fn release(&mut self, streams: &mut dyn Streams, name: &str, check: &mut Check) -> Result<()> {
        let stored = check.get(name).and_then(|stored| Position::decode(stored));
        if let Some(position) = stored.filter(|it| it.reader.as_ref() == Some(&self.subscription.process)) {
            check.write(name, Position { reader: None, ..position }.encode()).await?;
        }
        self.forget(streams, name).await
    }

    /// Gives a batch the positions that follow its messages.
    pub(super) async fn note_received(&mut self, streams: &mut dyn Streams, batch: &mut Batch) -> Result<()> {
        let progress = std::mem::take(&mut batch.progress);
        let mut holes = Vec::new();
        self.has_seen_the_end |= batch.is_at_the_end;
        self.unacknowledged.clear();
        for (name, progress) in &progress {
            let Some(reading) = self.reading.get(name).filter(|reading| reading.is_assigned) else {
                return Err(Error::new(ErrorKind::Other, format!("the source has read {name:?} unassigned")));
            };
            let (Some(next), Some(end)) = (&reading.position.next, &progress.end) else { continue };
            let hole = progress.first_hole(next);
            let mut position = reading.position.clone();
            position.has_holes |= hole.is_some();
            holes.extend(hole.map(|hole| (name, hole)));
            position.next = Some(end.clone());
            if let Some((place, end)) = &progress.last {
                position.last = Some(Evidence::of(&batch.arrivals[*place], end.clone()));
                position.verified = position.verified.or_else(|| position.last.clone());
            }
            if position != reading.position {
                batch.replace_position(name, reading.stored.clone(), position.encode());
                self.unacknowledged.push((name.clone(), position));
            }
        }
        self.look_into_holes(streams, holes).await?;
        for (name, _) in progress.iter().filter(|(_, progress)| progress.is_interrupted) {
            self.interrupt(streams, name).await?;
            self.next_check = self.next_check.min(Instant::now() + SHORTEST_INTERVAL);
        }
        for reading in self.reading.values_mut().filter(|reading| !reading.is_troubled) {
            reading.failing_since = None;
        }
        Ok(())
    }

    /// A hole is a gap if the log no longer reaches back to it. Otherwise it is a filter's, or compaction's.
    async fn look_into_holes(&self, streams: &mut dyn Streams, holes: Vec<(&String, Offset)>) -> Result<()> {
        if holes.is_empty() {
            return Ok(());
        }
        let survey = streams.survey(&self.subscription).await?;
        for (name, hole) in holes {
            let kind = survey.iter().find(|stream| stream.name == *name).map(|stream| &stream.kind);
            let Some(Kind::Log(extent)) = kind else {
                return Err(Error::new(ErrorKind::Unavailable, format!("cannot tell where {name:?} begins")));
            };
            if hole.number < extent.start.number {
                Log { streams, received: &*self.subscription.received, name, extent, created: None }
                    .record_gap(&hole)
                    .await?;
            }
        }
        Ok(())
    }

    pub(super) fn note_stored(&mut self) {
        for (name, position) in self.unacknowledged.drain(..) {
            if let Some(reading) = self.reading.get_mut(&name) {
                reading.stored = position.encode();
                reading.position = position;
            }
        }
    }

    /// After the source's error, no log is read before it is verified. A queue stays assigned, and its source rejoins.
    pub(super) async fn note_error(&mut self, streams: &mut dyn Streams) -> Result<()> {
        self.check_soon();
        self.has_seen_the_end = false;
        let mut logs = Vec::new();
        for (name, reading) in &mut self.reading {
            reading.is_troubled = true;
            logs.extend(reading.position.next.as_ref().map(|_| name.clone()));
        }
        for name in logs {
            self.interrupt(streams, &name).await?;
        }
        Ok(())
    }

    pub(super) fn note_closed(&mut self) {
        self.check_soon();
        self.has_seen_the_end = false;
        self.unacknowledged.clear();
        self.reading.values_mut().for_each(|reading| reading.is_assigned = false);
    }
}
