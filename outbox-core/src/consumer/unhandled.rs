//! What becomes of an event that no handler of this process takes.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use metrics::Counter;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Received;
use super::batcher::Batcher;
use super::calls::{call, outage};
use super::received::SkippedLimits;
use super::skips::Skips;
use crate::engine::{Duty, Role};
use crate::testing::FOR_ANOTHER_PROCESS;
use crate::{Event, PublishError, RelayHandle};

/// About the time that shards take to move to another process.
const HAND_OVER: Duration = Duration::from_millis(500);
/// Producers choose the types, so the log names only so many.
const MOST_TYPES_LOGGED: usize = 100;
const TRIM_INTERVAL: Duration = Duration::from_secs(2);

/// What the program has said.
#[derive(Clone, Debug, Default)]
pub(super) struct Policy {
    pub ignored: BTreeSet<String>,
    pub otherwise: Otherwise,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Otherwise {
    #[default]
    Keep,
    Ignore,
    Reject,
}

impl Policy {
    fn of(&self, event: &Event) -> Otherwise {
        let is_ignored = event.event_type().is_some_and(|name| self.ignored.contains(name));
        if is_ignored { Otherwise::Ignore } else { self.otherwise }
    }
}

type Roles = Result<Arc<[Role]>, PublishError>;

pub(super) struct Unhandled {
    policy: Policy,
    skips: Skips,
    duty: Arc<Mutex<Duty>>,
    /// Reads the roles of the live processes. Workers that ask at the same time share a read.
    roles: Arc<Batcher<(), Roles>>,
    logged: Mutex<BTreeSet<String>>,
    count: Counter,
}

impl Unhandled {
    pub(super) fn new(
        policy: Policy,
        received: &dyn Received,
        skips: Skips,
        duty: Arc<Mutex<Duty>>,
        count: Counter,
    ) -> Self {
        let store = received.store();
        let roles = Batcher::shared(usize::MAX / 2, move |_| {
            let store = Arc::clone(&store);
            async move { Ok(call(store.lease(None)).await.map_err(outage)?.live.iter().map(Role::of).collect()) }
        });
        Self { policy, skips, duty, roles, logged: Mutex::default(), count }
    }

    /// Skips the events, or fails if one is for another process or must be dead.
    pub(super) async fn pass_over(&self, events: &[&Event]) -> Result<(), PublishError> {
        // They are read anew each time, since a process may have started a moment ago.
        let roles = self.roles.submit((), 1).await;
        let roles = roles.unwrap_or_else(|| Err(PublishError::unavailable("the store panicked")))?;
        for event in events {
            let capable = roles.iter().filter(|role| role.handles(event.event_type()));
            if let Some(capable) = capable.min_by_key(|role| role.stands_by) {
                self.duty.lock().yield_to(capable, Instant::now());
                if self.is_news(format!("waits {:?}", event.event_type())) {
                    tracing::info!(
                        event_type = event.event_type(),
                        "only other processes handle this type; leaving the work to them"
                    );
                }
                return Err(PublishError::deferred(FOR_ANOTHER_PROCESS, HAND_OVER));
            } else if self.policy.of(event) == Otherwise::Reject {
                let which =
                    event.event_type().map_or("no type".to_owned(), |name| format!("the type {name:?}"));
                return Err(PublishError::rejected(format!("no handler takes events of {which}")));
            }
        }
        let is_kept = |event: &Event| self.policy.of(event) == Otherwise::Keep;
        for event in events.iter().filter(|event| is_kept(event)) {
            if self.is_news(format!("kept {:?}", event.event_type())) {
                tracing::warn!(
                    event_type = event.event_type(),
                    "no handler takes this type, so its events are kept as skipped; add a handler and run `outbox retry`, or `ignore` it"
                );
            }
        }
        self.skips.note(events.iter().map(|&event| (event.clone(), is_kept(event))).collect()).await
    }

    /// This is apart from `pass_over`, which a batch that fails calls again.
    pub(super) fn count(&self, events: usize) {
        self.count.increment(events as u64);
    }

    fn is_news(&self, line: String) -> bool {
        let mut logged = self.logged.lock();
        logged.len() < MOST_TYPES_LOGGED && logged.insert(line)
    }
}

/// Keeps the skipped events within their limits. One process does it.
pub(super) async fn trim(
    received: Arc<dyn Received>,
    limits: SkippedLimits,
    handle: RelayHandle,
) -> Infallible {
    let mut rest = TRIM_INTERVAL;
    loop {
        sleep(rest).await;
        handle.health.wait_for(|health| health.leads).await;
        let began = Instant::now();
        match call(received.trim_skipped(&limits)).await {
            Ok(0) => {}
            Ok(events) => tracing::warn!(
                events,
                "the oldest skipped events are deleted, past their retention or their bound"
            ),
            Err(error) => tracing::debug!(%error, "cannot delete old skipped events"),
        }
        rest = (began.elapsed() * 20).clamp(TRIM_INTERVAL, 30 * TRIM_INTERVAL);
    }
}
