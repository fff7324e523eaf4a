//! When an early event stops waiting for a predecessor, and whether that is a gap. Nothing here does I/O.
//!
//! A predecessor was acknowledged before its successor was sent. So once its source has stored all that the broker held when
//! the successor arrived, the predecessor is lost or filtered out.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::contract::Presence;
use super::order::{Ledger, Line};
use super::progress::Standing;
use super::topics::{Topics, matches};
use crate::admin::Gap;
use crate::link::{self, Entry};

/// How far a relay's clock may be behind ours.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// What a consumer does when an event's predecessor does not come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnGap {
    /// The event goes on, and a [`Gap`] names the predecessor.
    #[default]
    Record,
    /// There is a gap too, and the event waits until the predecessor is replayed or an operator retries the event.
    Hold,
    /// The event goes on, and there is no gap. This is for a subscription that filters events.
    Ignore,
}

/// What one sweep knows.
pub(super) struct Judge<'a> {
    pub consumer: &'a str,
    pub on_gap: OnGap,
    pub topics: Arc<Topics>,
    /// The sources of this process, each with what it names.
    pub sources: Vec<(&'a [String], Standing)>,
    /// An intake has had its grace period for what was sent before this.
    pub intake_caught_up: Option<Instant>,
    pub markers_expired_before: Option<SystemTime>,
}

/// What must be stored before the events that were let go are admitted.
#[derive(Default)]
pub(super) struct Findings {
    pub gaps: Vec<Gap>,
    pub missing: Vec<String>,
    /// Topics that no source names, and whose events may have stopped coming.
    pub forgotten: BTreeSet<String>,
    /// Whether any event waits for a source, and not for an operator.
    pub is_waiting: bool,
}

impl Judge<'_> {
    /// Gives up on what the first of the line waits for, if it is time. Returns whether that event has gone.
    pub(super) fn give_up(&self, line: &mut Line, ledger: &mut Ledger<'_>, findings: &mut Findings) -> bool {
        let Some(head) = line.waiters().next() else { return false };
        let Some(link) = head.links.first().cloned() else { return false };
        let (event_id, arrived_at) = (head.event_id.clone(), head.arrived_at);
        let mut awaited = Vec::from_iter(ledger.awaited(&link));
        awaited.reverse();

        let mut is_waiting = false;
        let mut is_held = false;
        for entry in &awaited {
            let presence = ledger.presence(entry.id);
            let is_learned = entry.topic != link.own().topic && self.topics.name_of(entry.topic).is_none();
            let is_a_gap = self.on_gap != OnGap::Ignore && !is_learned && !self.is_too_old(entry);
            let holds = is_a_gap && self.on_gap == OnGap::Hold;
            if presence == Some(Presence::Missing) && holds {
                is_held = true;
            } else if !self.has_passed(entry, arrived_at, presence) {
                is_waiting = true;
            } else if presence.is_none() && is_learned {
                findings.forgotten.insert(entry.topic.to_owned());
            } else if presence.is_none() {
                findings.gaps.extend(is_a_gap.then(|| Gap::before(&event_id, entry, holds, self.consumer)));
                findings.missing.push(entry.id.to_owned());
                ledger.note(entry.id, Presence::Missing);
                is_held |= holds;
            }
        }
        findings.is_waiting |= is_waiting;
        if is_waiting || is_held {
            return false;
        }
        // A predecessor that is early itself has a link that names later events, as a copy that is sent again can.
        // Then the lowest place goes first.
        awaited.sort_by_key(|entry| entry.place);
        for entry in awaited.iter().filter(|entry| entry.place < link.own().place) {
            line.admit(entry.id, ledger);
        }
        line.admit(&event_id, ledger);
        true
    }

    /// Whether the predecessor would have come by now.
    fn has_passed(&self, entry: &Entry<'_>, arrived_at: Instant, presence: Option<Presence>) -> bool {
        let is_named = self.topics.name_of(entry.topic).is_some();
        let times = self.sources_of(entry.topic).map(|standing| standing.caught_up);
        let is_for_others = self.sources_of(entry.topic).next().is_none() && self.topics.has_names();
        if is_for_others {
            // A process that has the source gives up on it.
            return presence == Some(Presence::Missing);
        }
        let Some(caught_up) = times.chain((!is_named).then_some(self.intake_caught_up)).min().flatten()
        else {
            return false;
        };
        // Clocks are trusted only with what would be no gap, so that such events need not each wait for the sources.
        let sent_by = SystemTime::now().checked_sub(caught_up.elapsed() + CLOCK_SKEW).map_or(0, link::micros);
        arrived_at <= caught_up || entry.sent_at < sent_by && self.is_too_old(entry)
    }

    /// A topic that no source names may come through any of them.
    fn sources_of(&self, topic: &str) -> impl Iterator<Item = &Standing> {
        let is_named = self.topics.name_of(topic).is_some();
        let reads = move |names: &[String]| !is_named || names.iter().any(|name| matches(name, topic));
        self.sources.iter().filter(move |(names, _)| reads(names)).map(|(_, standing)| standing)
    }

    /// Whether it is from before the consumer began on its topic, or its marker may have expired.
    fn is_too_old(&self, entry: &Entry<'_>) -> bool {
        let record = self.topics.record(self.topics.name_of(entry.topic).unwrap_or(entry.topic));
        let Some(record) = record else { return true };
        // A log that was trimmed or compacted can lack events that are later than one which it has.
        let is_unbroken = self.sources_of(entry.topic).all(|standing| standing.is_unbroken);
        let earliest = record.earliest.filter(|_| is_unbroken || record.began_at.is_none());
        let began = earliest.into_iter().chain(record.began_at).min();
        began.is_none_or(|began| entry.sent_at < began)
            || self.markers_expired_before.is_some_and(|time| entry.sent_at < link::micros(time))
    }
}
