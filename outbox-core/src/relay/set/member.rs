//! The life of one relay in a set: it sleeps, wakes, fails and starts again.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::backoff::Backoff;
use crate::engine::{Access, Engine, Group, Throttle, Until, drive, with_housekeeping};
use crate::store::{Lookout, Prospect, Scope, Shards};
use crate::{Error, ErrorKind, Health, Relay, Result};

/// Each relay that is awake polls and renews a lease. Many more would starve each other of connections.
const MOST_AWAKE: usize = 64;
const RESTART_BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(5) };
/// A failure after a run of this length is a new one.
const SOUND_RUN: Duration = Duration::from_secs(60);
/// An outbox that has just been dropped fails until its owner removes it, and that is not worth a line in the log.
const SILENT_FAILURES: u32 = 4;
const SILENT_LOOKS: u32 = 12;
/// A key that a crash left with no due time waits this long in an outbox that sleeps.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// What the members of a set have in common.
pub(super) struct Shared {
    pub group: Arc<Group>,
    /// A permit for each relay that is awake, and could sleep.
    places: Semaphore,
    /// An outage would otherwise be logged for every outbox.
    complaints: Mutex<Throttle>,
}

impl Shared {
    pub(super) fn new(name: String) -> Self {
        Self {
            group: Arc::new(Group::new(name)),
            places: Semaphore::new(MOST_AWAKE),
            complaints: Mutex::default(),
        }
    }
}

pub(super) struct Member {
    pub relay: Relay,
    dismissed: CancellationToken,
    /// The member's task has the only receiver, so this is closed while no task runs.
    running: watch::Sender<()>,
}

/// Keeps the health true, even when the task is aborted.
struct NotRunningAfterwards<'a>(&'a Engine);

impl Drop for NotRunningAfterwards<'_> {
    fn drop(&mut self) {
        self.0.handle.health.set(Health::default());
    }
}

struct Task {
    member: Arc<Member>,
    shared: Arc<Shared>,
    stop: CancellationToken,
    _running: watch::Receiver<()>,
    until_empty: bool,
}

impl Member {
    pub(super) fn new(relay: Relay) -> Self {
        Self { relay, dismissed: CancellationToken::new(), running: watch::Sender::new(()) }
    }

    pub(super) fn is_running(&self) -> bool {
        !self.running.is_closed()
    }

    pub(super) fn dismiss(&self) {
        self.dismissed.cancel();
        self.relay.engine.handle.hand_over();
    }

    pub(super) async fn stopped(&self) {
        self.running.closed().await;
    }

    /// The member counts as running from this call on.
    pub(super) fn run(
        self: Arc<Self>,
        shared: Arc<Shared>,
        stop: CancellationToken,
        until_empty: bool,
    ) -> impl Future<Output = Result<bool>> + Send + use<> {
        let span = self.relay.engine.span();
        let task = Task { _running: self.running.subscribe(), member: self, shared, stop, until_empty };
        async move { task.keep_running().await }.instrument(span)
    }
}

impl Task {
    fn is_over(&self) -> bool {
        self.stop.is_cancelled() || self.member.dismissed.is_cancelled()
    }

    /// `None` if it is told to end first.
    async fn unless_over<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.stop.cancelled() => None,
            () = self.member.dismissed.cancelled() => None,
            done = work => Some(done),
        }
    }

    async fn keep_running(&self) -> Result<bool> {
        let engine = &self.member.relay.engine;
        let mut logged = String::new();
        let mut failures = 0;
        loop {
            let began = Instant::now();
            let running = async {
                let _guard = NotRunningAfterwards(engine);
                with_housekeeping(engine, self.run_once()).await
            };
            let error = match AssertUnwindSafe(running).catch_unwind().await {
                Ok(Ok(emptied)) => return Ok(emptied),
                Ok(Err(error)) => error,
                Err(_) => Error::new(ErrorKind::Other, "the relay panicked"),
            };
            let text = format!("{error:#}");
            if began.elapsed() > SOUND_RUN {
                logged = String::new();
                failures = 0;
            }
            if text != logged && (failures >= SILENT_FAILURES || self.until_empty) {
                tracing::error!(error = text, "cannot relay this outbox; the others go on");
                logged = text;
            }
            if self.until_empty {
                return Err(Error::new(error.kind(), format!("cannot relay {}", engine.options.name))
                    .with_source(error));
            } else if self.unless_over(sleep(RESTART_BACKOFF.after(failures))).await.is_none() {
                return Ok(false);
            }
            failures = failures.saturating_add(1);
        }
    }

    async fn run_once(&self) -> Result<bool> {
        let engine = &self.member.relay.engine;
        let sink = self.member.relay.sink();
        let others_wait = || self.shared.places.available_permits() == 0;
        let drive = |until| drive(engine, &sink, self.stop.cancelled(), until);
        let Some(lookout) = engine.store.lookout() else {
            return drive(if self.until_empty { Until::Empty } else { Until::Stopped }).await;
        };
        while !self.is_over() {
            match self.unless_over(self.sleep(lookout)).await.transpose()? {
                Some(Prospect::Empty) => return Ok(true),
                Some(_) => {}
                None => break,
            }
            let Some(_place) = self.unless_over(self.shared.places.acquire()).await else { break };
            if self.until_empty {
                return drive(Until::Empty).await;
            }
            drive(Until::Idle { others_wait: &others_wait }).await?;
        }
        Ok(false)
    }

    /// Returns when there is work, or with `until_empty` as soon as it knows.
    async fn sleep(&self, lookout: &dyn Lookout) -> Result<Prospect> {
        let Engine { store, handle, .. } = &self.member.relay.engine;
        let mut swept = Instant::now();
        let mut failed_looks = 0;
        loop {
            let seen = tokio::select! {
                biased;
                () = handle.wake.notified() => return Ok(Prospect::Work),
                seen = lookout.look() => seen,
            };
            handle.note(Access::Lease, &seen);
            failed_looks = if seen.is_ok() { 0 } else { SILENT_LOOKS.min(failed_looks + 1) };
            let is_empty = matches!(seen, Ok(Prospect::Empty));
            let health = Health { store_available: seen.is_ok(), is_empty, ..Health::ASLEEP };
            handle.health.set(health);
            match seen {
                Ok(prospect) if prospect == Prospect::Work || self.until_empty => return Ok(prospect),
                Ok(Prospect::Later) if swept.elapsed() >= SWEEP_INTERVAL => {
                    // The next look reports what is wrong.
                    let _ = timeout(SWEEP_INTERVAL, store.unblock(&Scope::Shards(Shards::ALL))).await;
                    swept = Instant::now();
                }
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::Schema => return Err(error),
                Err(error) if error.kind() == ErrorKind::Config && self.until_empty => return Err(error),
                Err(_) if failed_looks < SILENT_LOOKS => {}
                Err(error) => {
                    if let Some(suppressed) = self.shared.complaints.lock().pass(Instant::now()) {
                        tracing::warn!(
                            error = format!("{error:#}"),
                            suppressed,
                            "cannot look for work; retrying"
                        );
                    }
                }
            }
        }
    }
}
