//! What the scheduler knows.

use tokio::time::Instant;

use crate::admin::Report;
use crate::engine::agenda::{Agenda, Turn};
use crate::engine::budget::Budget;
use crate::engine::call_size::CallSize;
use crate::engine::load::Load;
use crate::engine::options::Options;
use crate::engine::parts::Engine;
use crate::engine::settle_check::SettleCheck;
use crate::engine::share::Share;
use crate::engine::sink::Profile;
use crate::engine::telemetry::Telemetry;
use crate::engine::topics::Topics;
use crate::engine::window::Window;
use crate::publisher::Limits;
use crate::store::Shards;

pub(in crate::engine) struct Scheduler<'a> {
    pub(super) options: &'a Options,
    pub(super) profile: Profile,
    pub(super) limits: Box<dyn Fn(&str) -> Limits + Send + 'a>,
    pub(super) telemetry: Telemetry<'a>,
    pub(super) window: Window,
    pub(super) topics: Topics,
    pub(super) agenda: Agenda,
    pub(super) active: Shards,
    pub(super) budget: Budget,
    pub(super) share: Option<Share>,
    pub(super) read_size: CallSize,
    pub(super) write_size: CallSize,
    pub(super) settle_check: SettleCheck,
    pub(super) last_ticket: u64,
    pub(super) retries_in_flight: usize,
    /// Whether a call that takes turns is under way.
    pub(super) calling: bool,
    /// Rows that the read under way skips have left memory, so its result may have gaps.
    pub(super) read_is_stale: bool,
    /// The last settling failed. Settling then takes turns with the other calls, so that nothing more is read.
    pub(super) settle_failed: bool,
    pub(super) next_settle: Instant,
    pub(super) no_settle_before: Instant,
    pub(super) fresh_rows_wait: bool,
    /// The last rows that it read were fresh, and were all that there were. Nothing then waits for them to be settled.
    pub(super) keeps_up: bool,
    /// The store says when it has rows. It reads ahead into a bounded buffer, which would stand full during a long
    /// rest.
    pub(super) store_announces_rows: bool,
    /// Whether it has read fresh rows since it last gained a shard.
    pub(super) has_read: bool,
    pub(super) next_relief: Instant,
    pub(super) until_empty: bool,
    pub drained: bool,
}

impl<'a> Scheduler<'a> {
    pub(in crate::engine) fn new(
        engine: &'a Engine,
        profile: Profile,
        limits: impl Fn(&str) -> Limits + Send + 'a,
        until_empty: bool,
        now: Instant,
    ) -> Self {
        let options = &engine.options;
        let whole = Load { rows: options.window_rows, bytes: options.window_bytes };
        Self {
            options,
            limits: Box::new(limits),
            telemetry: Telemetry::new(engine, &profile),
            window: Window::new(profile.header.clone()),
            profile,
            topics: Topics::default(),
            agenda: Agenda::new(options.poll_interval, now),
            active: Shards::NONE,
            budget: Budget::new(whole, now),
            share: engine.group.clone().map(|group| Share::new(group, whole, now)),
            read_size: CallSize::new(options.window_rows),
            write_size: CallSize::new(options.window_rows),
            settle_check: SettleCheck::default(),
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

    pub(in crate::engine) fn active(&self) -> Shards {
        self.active
    }

    pub(in crate::engine) fn set_active(&mut self, shards: Shards, now: Instant) {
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

    pub(in crate::engine) fn set_paused_by_operator(&mut self, topics: Vec<String>, now: Instant) {
        self.topics.paused_by_operator = topics;
        self.topics.forget_idle(now);
    }

    pub(in crate::engine) fn wake(&mut self, now: Instant) {
        self.agenda.hurry(Turn::Fresh, now);
    }

    pub(in crate::engine) fn stop_when_empty(&mut self, now: Instant) {
        self.until_empty = true;
        self.wake(now);
    }

    /// The store itself says that it has fresh rows.
    pub(in crate::engine) fn announced(&mut self, now: Instant) {
        self.store_announces_rows = true;
        self.wake(now);
    }

    pub(in crate::engine) fn busy_shards(&self) -> Shards {
        self.window.busy_shards()
    }

    pub(in crate::engine) fn unavailable_topics(&self) -> usize {
        self.topics.unavailable()
    }

    pub(in crate::engine) fn broken_circuits(&self) -> Vec<String> {
        self.topics.broken_circuits().cloned().collect()
    }

    pub(in crate::engine) fn failing_topics(&self) -> std::collections::HashSet<String> {
        self.topics.failing().cloned().collect()
    }

    pub(in crate::engine) fn store_is_failing(&self) -> bool {
        self.agenda.is_failing() || (self.window.unwritten.has_set_aside() && self.room().is_none())
    }

    /// Brings the report up to date with what only the scheduler knows.
    pub(in crate::engine) fn add_to(&mut self, report: &mut Report, now: Instant) {
        let published = self.telemetry.take_unreported();
        report.published += published.count;
        report.latency_sum_millis =
            report.latency_sum_millis.wrapping_add(published.latency_sum.as_millis() as u64);
        report.stall = self.topics.stall(now);
        report.store_fails = self.store_is_failing();
    }

    /// Whether nothing is in flight, and everything is written.
    pub(in crate::engine) fn is_idle(&self) -> bool {
        self.window.is_empty() && self.window.to_unblock.is_empty()
    }

    pub(in crate::engine) fn has_read(&self) -> bool {
        self.has_read
    }

    /// Whether it has looked, and knows of nothing to send or to probe.
    pub(in crate::engine) fn has_nothing_to_do(&self) -> bool {
        self.is_idle() && self.has_read && !self.fresh_rows_wait && self.topics.unavailable() == 0
    }

    pub(in crate::engine) fn has_changes(&self) -> bool {
        self.window.unwritten.len() > 0
    }

    pub(super) fn rows_per_key(&self) -> usize {
        self.budget.usual.rows.div_ceil(16).max(2)
    }
}
