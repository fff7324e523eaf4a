//! Decides what to read, send and write. It does no I/O: it is told what happened, and the time.

mod calls;
mod sends;

use tokio::time::Instant;

pub(super) use self::calls::{Call, Reply};
pub(super) use self::sends::Sends;
use super::agenda::{Agenda, Turn};
use super::budget::Budget;
use super::echo::Echo;
use super::pace::Pace;
use super::policy::Settings;
use super::set::Share;
use super::telemetry::Telemetry;
use super::topics::{Limits, Topics};
use super::window::{Load, Window};
use crate::admin::Report;
use crate::store::Shards;

pub(super) struct Scheduler<'a> {
    settings: &'a Settings,
    limits: Box<dyn Fn(&str) -> Limits + Send + 'a>,
    telemetry: Telemetry<'a>,
    window: Window,
    topics: Topics,
    agenda: Agenda,
    active: Shards,
    budget: Budget,
    share: Option<Share>,
    read_pace: Pace,
    write_pace: Pace,
    echo: Echo,
    last_ticket: u64,
    retries_in_flight: usize,
    /// Whether a call that takes turns is under way.
    calling: bool,
    /// Rows that the read under way skips have left memory, so its result may have gaps.
    read_is_stale: bool,
    /// While it is set, settling takes turns, so that nothing more is read.
    settle_failed: bool,
    next_settle: Instant,
    no_settle_before: Instant,
    fresh_rows_wait: bool,
    /// The last rows that it read were fresh, and were all that there were. Nothing then waits for them to be settled.
    keeps_up: bool,
    /// Such a store reads ahead into a bounded buffer, which would stand full during a long rest.
    store_announces_rows: bool,
    /// Whether it has read fresh rows since it last gained a shard.
    has_read: bool,
    next_relief: Instant,
    until_empty: bool,
    pub drained: bool,
}

impl<'a> Scheduler<'a> {
    pub(super) fn new(
        settings: &'a Settings,
        limits: impl Fn(&str) -> Limits + Send + 'a,
        until_empty: bool,
        now: Instant,
    ) -> Self {
        let whole = Load { rows: settings.window_rows, bytes: settings.window_bytes };
        Self {
            settings,
            limits: Box::new(limits),
            telemetry: Telemetry::new(settings),
            window: Window::new(settings),
            topics: Topics::default(),
            agenda: Agenda::new(settings.poll_interval, now),
            active: Shards::NONE,
            budget: Budget::new(whole, now),
            share: settings.group.clone().map(|group| Share::new(group, whole, now)),
            read_pace: Pace::new(settings.window_rows),
            write_pace: Pace::new(settings.window_rows),
            echo: Echo::default(),
            last_ticket: 0,
            retries_in_flight: 0,
            calling: false,
            read_is_stale: false,
            settle_failed: false,
            next_settle: now,
            no_settle_before: now,
            fresh_rows_wait: false,
            keeps_up: false,
            store_announces_rows: false,
            has_read: false,
            next_relief: now,
            until_empty,
            drained: false,
        }
    }

    pub(super) fn active(&self) -> Shards {
        self.active
    }

    pub(super) fn set_active(&mut self, shards: Shards, now: Instant) {
        if !(self.active - shards).is_empty() {
            self.window.forget_outside(shards);
            self.read_is_stale = true;
        }
        if !(shards - self.active).is_empty() {
            self.has_read = false;
            for turn in [Turn::Sweep, Turn::Due, Turn::Fresh] {
                self.agenda.hurry(turn, now);
            }
        }
        self.active = shards;
    }

    pub(super) fn set_paused_by_operator(&mut self, topics: Vec<String>, now: Instant) {
        self.topics.paused_by_operator = topics;
        self.topics.forget_idle(now);
    }

    pub(super) fn wake(&mut self, now: Instant) {
        self.agenda.hurry(Turn::Fresh, now);
    }

    /// The store itself says that it has fresh rows.
    pub(super) fn announced(&mut self, now: Instant) {
        self.store_announces_rows = true;
        self.wake(now);
    }

    pub(super) fn busy_shards(&self) -> Shards {
        self.window.busy_shards()
    }

    pub(super) fn unavailable_topics(&self) -> usize {
        self.topics.unavailable()
    }

    pub(super) fn failing_topics(&self) -> std::collections::HashSet<String> {
        self.topics.failing().cloned().collect()
    }

    pub(super) fn store_is_failing(&self) -> bool {
        self.agenda.is_failing() || (self.window.unwritten.has_set_aside() && self.room().is_none())
    }

    /// Brings the report up to date with what only the scheduler knows.
    pub(super) fn add_to(&mut self, report: &mut Report, now: Instant) {
        let (published, latency) = self.telemetry.take_unreported();
        report.published += published;
        report.latency_sum_millis = report.latency_sum_millis.wrapping_add(latency.as_millis() as u64);
        (report.stall, report.store_fails) = (self.topics.stall(now), self.store_is_failing());
    }

    /// Whether nothing is in flight, and everything is written.
    pub(super) fn is_idle(&self) -> bool {
        self.window.is_empty() && self.window.to_unblock.is_empty()
    }

    pub(super) fn has_read(&self) -> bool {
        self.has_read
    }

    /// Whether it has looked, and knows of nothing to send or to probe.
    pub(super) fn has_nothing_to_do(&self) -> bool {
        self.is_idle() && self.has_read && !self.fresh_rows_wait && self.topics.unavailable() == 0
    }

    pub(super) fn has_changes(&self) -> bool {
        self.window.unwritten.len() > 0
    }

    fn rows_per_key(&self) -> usize {
        self.budget.usual.rows.div_ceil(16).max(2)
    }
}
