//! When each kind of call to the store is next worth making.

use std::time::Duration;

use tokio::time::Instant;

use crate::backoff::Backoff;

const FIRST_POLL: Duration = Duration::from_millis(1);
/// Retries and delayed messages are found this late at most, unless the poll interval is longer.
const DUE_INTERVAL: Duration = Duration::from_millis(100);
/// A row that has waited in memory for this long may have been discarded, so the store is asked, and this often.
pub(super) const RECHECK_INTERVAL: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// Fewer rows are a trickle, which wants no delay, and more are a batch already.
const DENSE_BATCH: std::ops::Range<usize> = 5..256;
/// The next read waits this long for each row past a trickle. So a stream of under a thousand a second soon stops waiting.
const LINGER_PER_ROW: Duration = Duration::from_micros(800);
const MAX_LINGER: Duration = Duration::from_millis(15);
const ERROR_BACKOFF: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(1) };

/// The calls take turns in this order, one at a time, so that each read sees every earlier write
/// that holds a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Settle,
    Unblock,
    Sweep,
    Due,
    Fresh,
    Recheck,
    CheckDrained,
}

pub(super) const TURNS: [Turn; 7] =
    [Turn::Settle, Turn::Unblock, Turn::Sweep, Turn::Due, Turn::Fresh, Turn::Recheck, Turn::CheckDrained];

pub(super) struct Agenda {
    poll_interval: Duration,
    /// The earliest time for each turn.
    times: [Instant; TURNS.len()],
    next_turn: usize,
    empty_polls: u32,
    /// The earliest time of the next `fresh` read, even after `wake()`.
    fresh_rests_until: Instant,
    errors: u32,
    not_before: Instant,
}

impl Agenda {
    pub(super) fn new(poll_interval: Duration, now: Instant) -> Self {
        Self {
            poll_interval,
            times: [now; _],
            next_turn: 0,
            empty_polls: 0,
            fresh_rests_until: now,
            errors: 0,
            not_before: now,
        }
    }

    /// The turns whose time has come, starting after the last one taken.
    pub(super) fn open_turns(&self, now: Instant) -> impl Iterator<Item = Turn> + use<> {
        let (times, open) = (self.times, now >= self.not_before);
        let turns = TURNS.into_iter().cycle().skip(self.next_turn).take(TURNS.len());
        turns.filter(move |&turn| open && times[turn as usize] <= now)
    }

    /// The next time at which a turn opens.
    pub(super) fn next_opening(&self, now: Instant) -> Option<Instant> {
        self.times.iter().map(|&time| time.max(self.not_before)).filter(|&time| time > now).min()
    }

    /// Schedules the turn's next time as if it will find nothing. That way a
    /// [`hurry`](Self::hurry) during the call is not lost.
    pub(super) fn take(&mut self, turn: Turn, now: Instant) {
        self.next_turn = turn as usize + 1;
        let wait = match turn {
            Turn::Settle | Turn::Unblock => Duration::ZERO,
            Turn::Sweep => SWEEP_INTERVAL,
            Turn::Recheck => RECHECK_INTERVAL,
            Turn::Due | Turn::CheckDrained => DUE_INTERVAL.max(self.poll_interval),
            Turn::Fresh => {
                self.empty_polls = self.empty_polls.saturating_add(1);
                Backoff { first: FIRST_POLL, longest: self.poll_interval }.after(self.empty_polls - 1)
            }
        };
        self.times[turn as usize] = now + wait;
    }

    pub(super) fn postpone(&mut self, turn: Turn, until: Instant) {
        self.times[turn as usize] = until;
    }

    pub(super) fn hurry(&mut self, turn: Turn, at: Instant) {
        let time = &mut self.times[turn as usize];
        *time = at.min(*time);
        if turn == Turn::Fresh {
            (self.empty_polls, *time) = (0, self.fresh_rests_until.max(*time));
        }
    }

    /// After a read that `took` this long, and found all of these `rows` that were fresh. Each small batch has a
    /// price in the database, the broker and the consumer, so a steady stream is left to gather: longer when it is
    /// dense, or the machine is busy.
    pub(super) fn gather(&mut self, took: Duration, rows: usize, now: Instant) {
        let dense = if DENSE_BATCH.contains(&rows) { rows - DENSE_BATCH.start } else { 0 };
        self.rest_from_fresh(took + (LINGER_PER_ROW * dense as u32).min(MAX_LINGER), now);
    }

    pub(super) fn rest_from_fresh(&mut self, rest: Duration, now: Instant) {
        self.fresh_rests_until = now + rest.min(self.poll_interval);
        let time = &mut self.times[Turn::Fresh as usize];
        *time = self.fresh_rests_until.max(*time);
    }

    /// Looking for work can take long in a large table, so it gets a small share of the store's time.
    /// A turn that found some is hurried afterwards.
    pub(super) fn succeeded(&mut self, turn: Turn, took: Duration, now: Instant) {
        self.errors = 0;
        let rest = match turn {
            Turn::Sweep => (took * 100).min(LONGEST_SWEEP_INTERVAL),
            Turn::Recheck | Turn::CheckDrained => took * 4,
            Turn::Due => (took * 10).min(SWEEP_INTERVAL),
            _ => return,
        };
        let time = &mut self.times[turn as usize];
        if *time > now || took >= DUE_INTERVAL {
            *time = (now + rest).max(*time);
        }
    }

    /// Settling comes first after an error: nothing more is read while results cannot be written.
    pub(super) fn failed(&mut self, turn: Turn, now: Instant) {
        self.not_before = now + ERROR_BACKOFF.after(self.errors);
        self.errors = self.errors.saturating_add(1);
        if turn == Turn::Settle {
            self.next_turn = 0;
        }
    }

    pub(super) fn is_failing(&self) -> bool {
        self.errors > 0
    }
}
