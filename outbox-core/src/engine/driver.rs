//! Carries out the scheduler's decisions. It is one future, and spawns nothing.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::{BoxFuture, Fuse, FusedFuture};
use futures::stream::{FuturesUnordered, SelectAll};
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep_until};

use super::agenda::TURNS;
use super::handle::{Health, HealthReporter};
use super::membership::Membership;
use super::parts::Engine;
use super::refusals::Access;
use super::scheduler::{Call, Reply, Scheduler};
use super::sending::{InFlight, Outcome};
use super::sink::Sink;
use super::telemetry::Outage;
use super::window::LaneId;
use crate::store::{Leases, Shards};
use crate::{ErrorKind, Result, Store, within};

/// A call to the store that takes longer is on a stalled connection, or else the next of its kind
/// gets twice as long.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// After the grace, writing the last results may take this long.
const LAST_SETTLE_TIMEOUT: Duration = Duration::from_secs(2);
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);
/// The longest sleep, which bounds how late a lapsed lease or a crowded window is noticed.
const TICK: Duration = Duration::from_millis(250);

/// A relay that can sleep does so when it has had nothing to do for this long.
const LINGER: Duration = Duration::from_millis(250);
/// When other engines wait to wake, this one goes back to sleep after this long.
const TURN_AWAKE: Duration = Duration::from_secs(2);

/// What ends a run, besides a shutdown and a hand-over.
#[derive(Clone, Copy)]
pub(crate) enum Until<'a> {
    Stopped,
    Empty,
    /// The engine was asleep. It sleeps again when it has nothing to do, or has had its turn while `others_wait`.
    Idle {
        others_wait: &'a (dyn Fn() -> bool + Sync),
    },
}

impl Until<'_> {
    fn sleeps(self) -> bool {
        matches!(self, Self::Idle { .. })
    }
}

/// Moves the engine's rows to `sink`. Returns whether the store is drained.
pub(crate) fn drive<'a>(
    engine: &'a Engine,
    sink: &'a dyn Sink,
    shutdown: impl Future<Output = ()>,
    until: Until<'a>,
) -> impl Future<Output = Result<bool>> {
    // A debug build keeps a copy of a future on the stack for every call that it passes, and this one is large.
    Box::pin(Driver::new(engine, sink, until).run(shutdown))
}

struct Driver<'a> {
    engine: &'a Engine,
    sink: &'a dyn Sink,
    send_timeout: Option<Duration>,
    scheduler: Scheduler<'a>,
    membership: Membership,
    leasing: Fuse<BoxFuture<'a, Result<Leases>>>,
    calling: FuturesUnordered<BoxFuture<'a, (Call, Instant, Result<Reply>)>>,
    sending: SelectAll<InFlight<'a>>,
    call_timeouts: [Duration; TURNS.len()],
    lease_outage: Outage,
    call_outage: Outage,
    started: bool,
    abandoned: Shards,
    /// The end of the grace, once the engine has begun to stop.
    stopping: Option<Instant>,
    /// The grace begins only when nothing is in flight.
    is_handing_over: bool,
    until: Until<'a>,
    began: Instant,
    last_busy: Instant,
    health: HealthReporter<'a>,
}

impl<'a> Driver<'a> {
    fn new(engine: &'a Engine, sink: &'a dyn Sink, until: Until<'a>) -> Self {
        let options = &engine.options;
        let now = Instant::now();
        let profile = sink.profile();
        Self {
            engine,
            sink,
            send_timeout: profile.timeout,
            scheduler: Scheduler::new(
                engine,
                profile,
                |topic| sink.limits(topic),
                matches!(until, Until::Empty),
                now,
            ),
            membership: Membership::new(engine.id.clone(), options.lease, engine.store.shard_count(), now),
            leasing: Fuse::terminated(),
            calling: FuturesUnordered::new(),
            sending: SelectAll::new(),
            call_timeouts: [CALL_TIMEOUT; _],
            lease_outage: Outage::default(),
            call_outage: Outage::default(),
            started: false,
            abandoned: Shards::NONE,
            stopping: None,
            is_handing_over: false,
            until,
            began: now,
            last_busy: now,
            health: HealthReporter::new(
                &engine.handle,
                engine.group.is_none().then(|| engine.labels([])),
                if until.sleeps() { Health::ASLEEP } else { Health::default() },
            ),
        }
    }

    /// Runs the loop. The lease is released after an error too, so that the corrected command need not wait for it.
    async fn run(mut self, shutdown: impl Future<Output = ()>) -> Result<bool> {
        let result = self.work(shutdown).await;
        self.sending.clear();
        self.update_report(Instant::now());
        self.leave().await;
        result.map(|()| self.scheduler.drained)
    }

    async fn work(&mut self, shutdown: impl Future<Output = ()>) -> Result<()> {
        let mut shutdown = pin!(shutdown);
        let mut notified = self.engine.store.notified();
        let mut beside = self.sink.work_beside();
        let mut timer = pin!(sleep_until(Instant::now()));
        loop {
            // An in-memory store and publisher are always ready, and would never yield.
            tokio::task::coop::consume_budget().await;
            let now = Instant::now();
            if self.scheduler.drained {
                self.stop(now);
            } else if self.stopping.is_none() && self.should_sleep(now) {
                self.hand_over(now);
            }
            if self.is_finished(now) {
                return Ok(());
            }
            timer.as_mut().reset(self.start_work(now));
            tokio::select! {
                biased;
                () = &mut shutdown, if self.stopping.is_none() || self.is_handing_over => self.stop(Instant::now()),
                () = self.engine.handle.hand_over.notified(), if self.stopping.is_none() => self.hand_over(Instant::now()),
                result = &mut self.leasing => self.leased(result)?,
                Some((call, began, result)) = self.calling.next() => self.called(call, began, result)?,
                Some(outcomes) = self.sending.next() => {
                    let now = Instant::now();
                    self.note_refusals(&outcomes, now);
                    for (lane, outcome) in outcomes {
                        self.scheduler.published(lane, outcome, now);
                    }
                }
                () = self.engine.handle.wake.notified() => self.scheduler.wake(Instant::now()),
                () = self.engine.handle.finish.notified() => self.scheduler.stop_when_empty(Instant::now()),
                () = &mut notified => {
                    notified = self.engine.store.notified();
                    self.scheduler.announced(Instant::now());
                }
                () = &mut timer => {}
                never = &mut beside => match never {},
            }
        }
    }

    /// Starts whatever can start, and returns when to look again.
    fn start_work(&mut self, now: Instant) -> Instant {
        let store = &*self.engine.store;
        let sink = self.sink;
        let options = &self.engine.options;
        if self.membership.next_call().is_some_and(|at| at <= now) {
            let claim =
                self.membership.begin(self.scheduler.busy_shards(), self.engine.duty.lock().text(now), now);
            let limit = (options.lease / 2).max(CALL_TIMEOUT / 2);
            self.leasing = async move { within(limit, "the database", store.lease(claim.as_ref())).await }
                .boxed()
                .fuse();
        }
        let active = if self.stopping.is_some() { Shards::NONE } else { self.membership.active(now) };
        if !((active - self.scheduler.active()) & self.abandoned).is_empty() {
            self.engine.handle.inherited.store(options.window_rows, Relaxed);
        }
        self.scheduler.set_active(active, now);

        let planned_sends = self.scheduler.next_sends(now);
        while self.started
            && let Some(call) = self.scheduler.next_call(now)
        {
            let limit = self.call_timeouts[call.turn() as usize];
            let calling = async move {
                let result = within(limit, "the database", make(store, sink, &call)).await;
                (call, now, result)
            };
            self.calling.push(calling.boxed());
        }
        for planned in planned_sends {
            self.sending.push(InFlight::start(self.engine, self.sink, planned, self.send_timeout));
        }
        self.health.report(Health {
            running: true,
            store_available: (self.membership.is_live(now) || self.until.sleeps() && !self.started)
                && !self.lease_outage.is_on()
                && !self.scheduler.store_is_failing(),
            unavailable_topics: self.scheduler.unavailable_topics(),
            shards: active.len(),
            leads: active.contains(0),
            has_lease: self.membership.is_live(now),
            ..Health::default()
        });
        let deadlines = [self.membership.next_call(), self.scheduler.next_deadline(now)];
        deadlines.into_iter().flatten().fold(now + TICK, Instant::min)
    }

    fn leased(&mut self, result: Result<Leases>) -> Result<()> {
        let now = Instant::now();
        self.engine.handle.note(Access::Lease, &result);
        match result {
            Ok(leases) => {
                if !std::mem::replace(&mut self.started, true) && !self.until.sleeps() {
                    tracing::info!("{} started", self.engine.noun());
                }
                self.lease_outage.end();
                self.abandoned = leases.abandoned;
                self.engine.duty.lock().note_leases(&leases.live, now);
                // A lapse drops the rows in memory, even if this call has renewed the lease.
                if !self.membership.is_live(now) {
                    self.scheduler.set_active(Shards::NONE, now);
                }
                self.membership.succeeded(&leases.live, self.scheduler.busy_shards(), now);
                self.scheduler.set_paused_by_operator(leases.paused_topics, now);
                self.update_report(now);
                *self.engine.handle.failing_topics.lock() = self.scheduler.failing_topics();
                *self.engine.handle.broken_circuits.lock() = self.scheduler.broken_circuits();
            }
            Err(error) if error.kind() == ErrorKind::Schema => return Err(error),
            Err(error) if error.kind() == ErrorKind::Config && !self.started => return Err(error),
            Err(error) => {
                self.lease_outage.note(&error, now);
                self.membership.failed(now);
            }
        }
        Ok(())
    }

    fn update_report(&mut self, now: Instant) {
        let health = self.engine.handle.health();
        self.engine.handle.report.send_if_modified(|report| {
            let before = report.clone();
            report.relay.clone_from(&self.engine.id);
            report.refused = health.refused_for.is_some();
            report.unavailable_sources = health.unavailable_sources;
            self.scheduler.add_to(report, now);
            *report != before
        });
    }

    fn called(&mut self, call: Call, began: Instant, result: Result<Reply>) -> Result<()> {
        let now = Instant::now();
        let limit = &mut self.call_timeouts[call.turn() as usize];
        let took = now - began;
        self.engine.handle.note(Access::Rows, &result);
        match result {
            Ok(reply) => {
                *limit = (took * 2).clamp(CALL_TIMEOUT, *limit);
                self.call_outage.end();
                self.scheduler.succeeded(call, reply, took, now)
            }
            Err(error) if error.kind() == ErrorKind::Schema => Err(error),
            Err(error) => {
                if took >= *limit {
                    *limit = (*limit * 2).min(CALL_TIMEOUT * 12);
                }
                if !self.lease_outage.is_on() && !call.may_blame_a_row(&error) {
                    self.call_outage.note(&error, now);
                }
                self.scheduler.failed(call, &error, now);
                Ok(())
            }
        }
    }

    fn note_refusals(&self, outcomes: &[(LaneId, Outcome)], now: Instant) {
        if outcomes.iter().any(|(_, outcome)| outcome.is_ok()) {
            self.engine.handle.refusals.lock().admitted(Access::Broker);
        } else if outcomes
            .iter()
            .any(|(_, outcome)| outcome.as_ref().is_err_and(|error| error.has_refused_credentials()))
        {
            self.engine.handle.refusals.lock().refused(Access::Broker, now);
        }
    }

    fn should_sleep(&mut self, now: Instant) -> bool {
        let Until::Idle { others_wait } = self.until else { return false };
        if !self.scheduler.has_nothing_to_do() {
            self.last_busy = now;
        }
        now >= self.last_busy + LINGER
            || now >= self.began + TURN_AWAKE && self.scheduler.has_read() && others_wait()
    }

    fn hand_over(&mut self, now: Instant) {
        self.stop(now);
        self.is_handing_over = true;
    }

    fn stop(&mut self, now: Instant) {
        self.is_handing_over = false;
        self.stopping.get_or_insert(now + self.engine.options.shutdown_grace);
        self.scheduler.set_active(Shards::NONE, now);
    }

    fn is_finished(&mut self, now: Instant) -> bool {
        let Some(grace_end) = self.stopping else { return false };
        if self.is_handing_over && !self.sending.is_empty() {
            self.stopping = Some(now + self.engine.options.shutdown_grace);
            return false;
        } else if now >= grace_end && !self.sending.is_empty() {
            tracing::warn!("stopping with messages in flight; they will be tried again");
            self.sending.clear();
        }
        let written = self.calling.is_empty()
            && (self.scheduler.is_idle() || (now >= grace_end && !self.scheduler.has_changes()));
        // A renewal that landed after the farewell would hold the shards for a whole lease.
        !self.started || (written && self.leasing.is_terminated()) || now >= grace_end + LAST_SETTLE_TIMEOUT
    }

    async fn leave(&mut self) {
        self.leasing = Fuse::terminated();
        self.calling = FuturesUnordered::new();
        if self.started
            && let Err(error) = within(
                FAREWELL_TIMEOUT,
                "the database",
                self.engine.store.lease(Some(&self.membership.farewell())),
            )
            .await
        {
            tracing::warn!(error = format!("{error:#}"), "could not release the lease; it will expire");
        }
        if !self.until.sleeps() && (self.started || self.engine.group.is_none()) {
            tracing::info!("{} stopped", self.engine.noun());
        }
    }
}

async fn make(store: &dyn Store, sink: &dyn Sink, call: &Call) -> Result<Reply> {
    let mut reply = Reply::default();
    match call {
        Call::Settle(changes) | Call::SettleAside(changes) => {
            sink.before_settle(&changes.list).await?;
            store.settle(&changes.list).await?;
        }
        Call::Unblock(scope) => store.unblock(scope).await?,
        Call::Due(read) => reply.rows = store.due(read).await?,
        Call::Fresh(read) => reply.rows = store.fresh(read).await?,
        Call::Recheck(rows) => reply.deleted = store.deleted(rows).await?,
        Call::CheckDrained => reply.drained = store.is_drained().await?,
    }
    sink.after_read(&mut reply.rows).await?;
    Ok(reply)
}
