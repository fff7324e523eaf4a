//! Carries out the scheduler's decisions. It is one future, and spawns nothing.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::{BoxFuture, Fuse, FusedFuture};
use futures::stream::{FuturesUnordered, SelectAll};
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep_until, timeout};

use super::agenda::TURNS;
use super::handle::HealthReporter;
use super::membership::Membership;
use super::refusals::Access;
use super::scheduler::{Call, Reply, Scheduler, Sends};
use super::sending::Batch;
use super::telemetry::Outage;
use super::topics::Limits;
use super::window::LaneId;
use super::{Health, Relay};
use crate::store::{Leases, Shards};
use crate::sync::lock;
use crate::{Error, ErrorKind, PublishError, Result, Store};

/// A call to the store that takes longer is on a stalled connection, or else the next of its kind
/// gets twice as long.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// After the grace, this long for the last results and then this long to release the lease.
const LAST_WRITES: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(1));
/// The longest sleep, which bounds how late a lapsed lease or a crowded window is noticed.
const TICK: Duration = Duration::from_millis(250);

/// A relay that can sleep does so when it has had nothing to do for this long.
const LINGER: Duration = Duration::from_millis(250);
/// When others may wait for its place, it gives that up after this long.
const TURN_AWAKE: Duration = Duration::from_secs(2);

/// What ends a run, besides a shutdown and a hand-over.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Until {
    Stopped,
    Empty,
    /// It was asleep, and will sleep again.
    Idle,
}

/// Returns whether the outbox is drained.
pub(super) async fn drive(relay: &Relay, shutdown: impl Future<Output = ()>, until: Until) -> Result<bool> {
    Driver::new(relay, until).run(shutdown).await
}

struct Driver<'a> {
    relay: &'a Relay,
    scheduler: Scheduler<'a>,
    membership: Membership,
    leasing: Fuse<BoxFuture<'a, Result<Leases>>>,
    calling: FuturesUnordered<BoxFuture<'a, (Call, Instant, Result<Reply>)>>,
    sending: SelectAll<Batch<'a>>,
    call_timeouts: [Duration; TURNS.len()],
    lease_outage: Outage,
    call_outage: Outage,
    started: bool,
    abandoned: Shards,
    /// When the grace ends, once it has begun to stop.
    stopping: Option<Instant>,
    /// The grace begins only when nothing is in flight.
    is_handing_over: bool,
    until: Until,
    began: Instant,
    last_busy: Instant,
    health: HealthReporter<'a>,
}

impl<'a> Driver<'a> {
    fn new(relay: &'a Relay, until: Until) -> Self {
        let (settings, now) = (&relay.settings, Instant::now());
        Self {
            relay,
            scheduler: Scheduler::new(
                settings,
                |topic| Limits {
                    in_flight: relay.publisher.max_in_flight(topic),
                    run: relay.publisher.max_run(topic),
                    shared: relay.publisher.shared_limit(topic),
                },
                until == Until::Empty,
                now,
            ),
            membership: Membership::new(relay.id.clone(), settings.lease, relay.store.shard_count(), now),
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
                &relay.handle,
                settings,
                if until == Until::Idle { Health::ASLEEP } else { Health::default() },
            ),
        }
    }

    /// It releases its lease after an error too, so that the corrected command need not wait for it.
    async fn run(mut self, shutdown: impl Future<Output = ()>) -> Result<bool> {
        let result = self.work(shutdown).await;
        self.sending.clear();
        self.update_report(Instant::now());
        self.leave().await;
        result.map(|()| self.scheduler.drained)
    }

    async fn work(&mut self, shutdown: impl Future<Output = ()>) -> Result<()> {
        let mut shutdown = pin!(shutdown);
        let mut notified = self.relay.store.notified();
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
                () = self.relay.handle.hand_over.notified(), if self.stopping.is_none() => self.hand_over(Instant::now()),
                result = &mut self.leasing => self.leased(result)?,
                Some((call, began, result)) = self.calling.next() => self.called(call, began, result)?,
                Some(outcomes) = self.sending.next() => {
                    let now = Instant::now();
                    self.note_refusals(&outcomes, now);
                    for (lane, outcome) in outcomes {
                        self.scheduler.published(lane, outcome, now);
                    }
                }
                () = self.relay.handle.wake.notified() => self.scheduler.wake(Instant::now()),
                () = &mut notified => {
                    notified = self.relay.store.notified();
                    self.scheduler.announced(Instant::now());
                }
                () = &mut timer => {}
            }
        }
    }

    /// Starts whatever can start, and returns when to look again.
    fn start_work(&mut self, now: Instant) -> Instant {
        let (store, settings) = (&*self.relay.store, &self.relay.settings);
        if self.membership.next_call().is_some_and(|at| at <= now) {
            let claim = self.membership.begin(self.scheduler.busy_shards(), now);
            let limit = (settings.lease / 2).max(CALL_TIMEOUT / 2);
            self.leasing = async move { within(limit, store.lease(claim.as_ref())).await }.boxed().fuse();
        }
        let active = if self.stopping.is_some() { Shards::NONE } else { self.membership.active(now) };
        if !((active - self.scheduler.active()) & self.abandoned).is_empty() {
            self.relay.handle.inherited.store(settings.window_rows, Relaxed);
        }
        self.scheduler.set_active(active, now);

        let Sends { batch, runs } = self.scheduler.next_sends(now);
        while self.started
            && let Some(call) = self.scheduler.next_call(now)
        {
            let limit = self.call_timeouts[call.turn() as usize];
            let calling = async move {
                let result = within(limit, make(store, &call)).await;
                (call, now, result)
            };
            self.calling.push(calling.boxed());
        }
        if !batch.is_empty() {
            self.sending.push(Batch::send(self.relay, batch));
        }
        for (lane, run) in runs {
            self.sending.push(Batch::send_run(self.relay, lane, run));
        }
        self.health.report(Health {
            running: true,
            store_available: (self.membership.is_live(now) || self.until == Until::Idle && !self.started)
                && !self.lease_outage.is_on()
                && !self.scheduler.store_is_failing(),
            unavailable_topics: self.scheduler.unavailable_topics(),
            shards: active.len(),
            leads: active.contains(0),
            ..Health::default()
        });
        let deadlines = [self.membership.next_call(), self.scheduler.next_deadline(now)];
        deadlines.into_iter().flatten().fold(now + TICK, Instant::min)
    }

    fn leased(&mut self, result: Result<Leases>) -> Result<()> {
        let now = Instant::now();
        self.relay.handle.note(Access::Lease, &result);
        match result {
            Ok(leases) => {
                if !std::mem::replace(&mut self.started, true) && self.until != Until::Idle {
                    tracing::info!("relay started");
                }
                self.lease_outage.end();
                self.abandoned = leases.abandoned;
                // A lapse drops the rows in memory, even if this call has renewed the lease.
                if !self.membership.is_live(now) {
                    self.scheduler.set_active(Shards::NONE, now);
                }
                self.membership.succeeded(&leases.live, self.scheduler.busy_shards(), now);
                self.scheduler.set_paused_by_operator(leases.paused_topics, now);
                self.update_report(now);
                *lock(&self.relay.handle.failing_topics) = self.scheduler.failing_topics();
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
        let health = self.relay.handle.health();
        self.relay.handle.report.send_if_modified(|report| {
            let before = report.clone();
            report.relay.clone_from(&self.relay.id);
            (report.refused, report.unavailable_sources) =
                (health.refused_for.is_some(), health.unavailable_sources);
            self.scheduler.add_to(report, now);
            *report != before
        });
    }

    fn called(&mut self, call: Call, began: Instant, result: Result<Reply>) -> Result<()> {
        let (now, limit) = (Instant::now(), &mut self.call_timeouts[call.turn() as usize]);
        let took = now - began;
        self.relay.handle.note(Access::Rows, &result);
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

    fn note_refusals(&self, outcomes: &[(LaneId, Result<usize, PublishError>)], now: Instant) {
        if outcomes.iter().any(|(_, outcome)| outcome.is_ok()) {
            lock(&self.relay.handle.refusals).admitted(Access::Broker);
        } else if outcomes
            .iter()
            .any(|(_, outcome)| outcome.as_ref().is_err_and(|error| error.refuses_credentials))
        {
            lock(&self.relay.handle.refusals).refused(Access::Broker, now);
        }
    }

    fn should_sleep(&mut self, now: Instant) -> bool {
        let Some(group) = self.relay.settings.group.as_ref().filter(|_| self.until == Until::Idle) else {
            return false;
        };
        if !self.scheduler.has_nothing_to_do() {
            self.last_busy = now;
        }
        now >= self.last_busy + LINGER
            || now >= self.began + TURN_AWAKE && self.scheduler.has_read() && group.is_crowded()
    }

    fn hand_over(&mut self, now: Instant) {
        self.stop(now);
        self.is_handing_over = true;
    }

    fn stop(&mut self, now: Instant) {
        self.is_handing_over = false;
        self.stopping.get_or_insert(now + self.relay.settings.shutdown_grace);
        self.scheduler.set_active(Shards::NONE, now);
    }

    fn is_finished(&mut self, now: Instant) -> bool {
        let Some(grace_end) = self.stopping else { return false };
        if self.is_handing_over && !self.sending.is_empty() {
            self.stopping = Some(now + self.relay.settings.shutdown_grace);
            return false;
        } else if now >= grace_end && !self.sending.is_empty() {
            tracing::warn!("stopping with messages in flight; they will be sent again");
            self.sending.clear();
        }
        let written = self.calling.is_empty()
            && (self.scheduler.is_idle() || (now >= grace_end && !self.scheduler.has_changes()));
        // A renewal that landed after the farewell would hold the shards for a whole lease.
        !self.started || (written && self.leasing.is_terminated()) || now >= grace_end + LAST_WRITES.0
    }

    async fn leave(&mut self) {
        (self.leasing, self.calling) = (Fuse::terminated(), FuturesUnordered::new());
        if self.started
            && let Err(error) =
                within(LAST_WRITES.1, self.relay.store.lease(Some(&self.membership.farewell()))).await
        {
            tracing::warn!(error = format!("{error:#}"), "could not release the lease; it will expire");
        }
        if self.until != Until::Idle && (self.started || self.relay.settings.group.is_none()) {
            tracing::info!("relay stopped");
        }
    }
}

async fn make(store: &dyn Store, call: &Call) -> Result<Reply> {
    let mut reply = Reply::default();
    match call {
        Call::Settle(changes) | Call::SettleAside(changes) => store.settle(&changes.list).await?,
        Call::Unblock(scope) => store.unblock(scope).await?,
        Call::Due(read) => reply.rows = store.due(read).await?,
        Call::Fresh(read) => reply.rows = store.fresh(read).await?,
        Call::Recheck(rows) => reply.deleted = store.deleted(rows).await?,
        Call::CheckDrained => reply.drained = store.is_drained().await?,
    }
    Ok(reply)
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, call).await.unwrap_or_else(|elapsed| {
        let message = format!("the database did not answer within {limit:?}");
        Err(Error::new(ErrorKind::Unavailable, message).with_source(elapsed))
    })
}
