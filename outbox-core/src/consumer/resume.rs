//! Where to read a log from: its first position, and what becomes of a position when the log has changed.

use std::ops::Range;

use super::calls::call;
use super::position::{Evidence, Position, Verdict, judge};
use super::{Inheritance, Lookup, Offset, Received, Streams};
use crate::Result;
use crate::admin::{Gap, Rewind};

/// A transaction leaves a marker after its last message, so that is looked for this far back.
const STEPS_BACK: usize = 4;

/// One log, as a survey has just found it.
pub(super) struct Log<'a> {
    pub streams: &'a mut dyn Streams,
    pub received: &'a dyn Received,
    pub name: &'a str,
    pub extent: &'a Range<Offset>,
    pub created: Option<&'a str>,
}

impl Log<'_> {
    /// The position of a log that has none yet.
    pub(super) async fn first_position(
        &mut self,
        inheritance: Inheritance,
        at_latest: bool,
    ) -> Result<Position> {
        let mut position = Position { created: self.created.map(str::to_owned), ..Position::default() };
        let history = call(self.received.history()).await?;
        match inheritance {
            Inheritance::Stored(offset) => self.move_to(&mut position, offset).await?,
            // Markers show that this database did the reading. At `latest`, the offset only makes it skip less.
            Inheritance::Committed(offset) if history.has_had_events || at_latest => {
                self.move_to(&mut position, offset).await?;
            }
            Inheritance::OfAnotherLog => position.stop_for_good(),
            Inheritance::StoredElsewhere
                if history.has_had_events && (at_latest || history.markers_expired_before.is_some()) =>
            {
                position.stop_for_good();
            }
            _ if at_latest => self.move_to(&mut position, self.extent.end.clone()).await?,
            _ => self.begin_again(&mut position),
        }
        // Brokers number their first message 0 or 1.
        position.has_holes = position.next.as_ref().is_some_and(|next| next.number > 1);
        Ok(position)
    }

    /// Compares the log with `position`. With `look_closely` it also looks for the messages that the position knows.
    pub(super) async fn judge(&mut self, position: &Position, look_closely: bool) -> Result<Verdict> {
        let Some(next) = &position.next else { return Ok(Verdict::Replaced) };
        let mut is_refuted = position.last.is_none() && self.extent.start.number < position.floor;
        for evidence in position.evidence().filter(|_| look_closely && next.number <= self.extent.end.number)
        {
            let lookup = self.streams.message_before(self.name, &evidence.end).await?;
            let is_a_hole =
                matches!(lookup, Lookup::Removed) && self.extent.start.number < evidence.end.number;
            let is_made_anew = position.created.is_some() && position.created.as_deref() != self.created;
            is_refuted |= evidence.is_refuted_by(&lookup) || is_a_hole && is_made_anew;
        }
        Ok(judge(next, self.extent, is_refuted))
    }

    /// Makes `position` one that this log can be read from, or else stops it.
    pub(super) async fn mend(&mut self, position: &mut Position, verdict: Verdict) -> Result<()> {
        position.is_stopped = false;
        if let (Verdict::Trimmed, Some(next)) = (verdict, &position.next) {
            self.record_gap(next).await?;
            // A broker that deletes single messages may still have some from before the position, which its id passes over.
            let start = &self.extent.start;
            position.move_to(Offset { number: start.number, id: next.id.clone() }, None, start);
        }
        let rewind = position.rewind.take();
        if verdict == Verdict::Replaced && self.can_begin_again(position).await? {
            tracing::warn!(
                stream = ?self.name,
                "the stream was restored or replaced, so it is read from its start; markers drop the repeats"
            );
            self.begin_again(position);
        } else if let Some(rewind) = rewind {
            self.rewind(position, &rewind, verdict).await?;
        } else {
            position.is_stopped = verdict == Verdict::Replaced;
        }
        if !position.is_stopped {
            position.created = self.created.map(str::to_owned);
        }
        Ok(())
    }

    /// Whether a marker would stop every old event.
    pub(super) async fn can_begin_again(&mut self, position: &Position) -> Result<bool> {
        Ok(position.has_read_all && call(self.received.history()).await?.markers_expired_before.is_none())
    }

    pub(super) async fn record_gap(&mut self, from: &Offset) -> Result<()> {
        let gap = Gap::between(self.name, from, &self.extent.start);
        call(self.received.record_gap(&gap)).await?;
        tracing::error!(stream = ?self.name, gap = gap.id, "{}", gap.detail);
        Ok(())
    }

    async fn rewind(&mut self, position: &mut Position, rewind: &Rewind, verdict: Verdict) -> Result<()> {
        let Range { start, end } = self.extent;
        let wanted = match rewind {
            Rewind::Start => start.clone(),
            Rewind::Time(time) => self.streams.offset_at(self.name, *time).await?,
            Rewind::Position(text) => self.streams.offset_of(self.name, text).await?,
        };
        // In the same log, a rewind never passes over a message that has not been read.
        let furthest = position.next.as_ref().filter(|_| verdict != Verdict::Replaced).unwrap_or(end).clone();
        if wanted.number <= start.number {
            self.begin_again(position);
        } else {
            position.has_read_all &= verdict != Verdict::Replaced;
            self.move_to(position, if wanted.number < furthest.number { wanted } else { furthest }).await?;
        }
        tracing::info!(stream = ?self.name, to = position.next.as_ref().map(Offset::to_string), "rewound");
        Ok(())
    }

    fn begin_again(&self, position: &mut Position) {
        position.move_to(self.extent.start.clone(), None, &self.extent.start);
        position.has_read_all = true;
    }

    async fn move_to(&mut self, position: &mut Position, next: Offset) -> Result<()> {
        let last = self.evidence_before(&next).await?;
        position.move_to(next, last, &self.extent.start);
        Ok(())
    }

    async fn evidence_before(&mut self, next: &Offset) -> Result<Option<Evidence>> {
        let Range { start, end } = self.extent;
        if next.number <= start.number || end.number < next.number {
            return Ok(None);
        }
        let earlier = (start.number + 1..next.number).rev().take(STEPS_BACK).map(Offset::from);
        // An earlier offset's id cannot be worked out.
        for end in [next.clone()].into_iter().chain(earlier.filter(|_| next.id.is_none())) {
            if let Lookup::Found(arrival) = self.streams.message_before(self.name, &end).await? {
                return Ok(Some(Evidence::of(&arrival, end)));
            }
        }
        Ok(next.id.is_none().then(|| Evidence::of_nothing(next.clone())))
    }
}
