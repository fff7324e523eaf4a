//! Which outboxes there are, and when each is read.

mod history;
mod outbox;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use txoutbox_core::Admin;
use txoutbox_core::futures::future::BoxFuture;

pub(crate) use self::history::Chart;
pub(crate) use self::outbox::{FAILURE_GROUPS, Reading, ReadingState, Watched};
use crate::listing::Listing;

/// Up to this many outboxes are read even when nobody looks, for their charts.
pub(crate) const FEW: usize = 8;
const ATTENTION: Duration = Duration::from_secs(120);
const INTERVAL_WATCHED: Duration = Duration::from_secs(2);
const INTERVAL_UNWATCHED: Duration = Duration::from_secs(5);
/// An outbox with no backlog waits this long for each member of the fleet: 30 s among a thousand.
const QUIET_INTERVAL_PER_MEMBER: Duration = Duration::from_millis(30);
/// Readings go one at a time, but one that takes longer is left to itself, so that it stops no others.
const TURN: Duration = Duration::from_secs(1);

pub(crate) type List = Box<dyn Fn() -> BoxFuture<'static, Vec<Listing>> + Send + Sync>;

/// A listing, or a consumer in its database.
#[derive(Clone)]
pub(crate) struct Member {
    pub name: String,
    pub listing: Arc<Listing>,
    pub watched: Arc<Watched>,
}

impl Member {
    pub(crate) fn is_listed(&self) -> bool {
        self.name == self.listing.name
    }
}

pub(crate) struct Watch {
    list: List,
    known: Mutex<HashMap<String, Arc<Watched>>>,
    visited: Mutex<Option<Instant>>,
    first_visit: Arc<Notify>,
}

impl Watch {
    pub(crate) fn new(list: List) -> Self {
        Self { list, known: Mutex::default(), visited: Mutex::default(), first_visit: Arc::default() }
    }

    pub(crate) fn note_a_visit(&self) {
        if !self.is_watched() {
            self.first_visit.notify_one();
        }
        *self.visited.lock() = Some(Instant::now());
    }

    fn is_watched(&self) -> bool {
        self.visited.lock().is_some_and(|at| at.elapsed() < ATTENTION)
    }

    pub(crate) async fn members(&self) -> Vec<Member> {
        let listings = (self.list)().await;
        let mut known = self.known.lock();
        let mut members = Vec::with_capacity(listings.len());
        let mut former = std::mem::take(&mut *known);
        let address = |admin: &Option<Arc<dyn Admin>>| admin.as_ref().map(|admin| Arc::as_ptr(admin).addr());
        for listing in listings.into_iter().map(Arc::new) {
            let same = former
                .remove(&listing.name)
                .filter(|watched| address(&watched.admin) == address(&listing.admin));
            let watched = same.unwrap_or_else(|| Watched::new(listing.admin.clone()));
            known.insert(listing.name.clone(), Arc::clone(&watched));
            let consumers = watched.state.borrow().consumers.clone();
            let consumers = consumers.into_iter().filter(|(name, _)| !listing.listed_apart.contains(name));
            let consumers = consumers.map(|(name, watched)| (format!("{}/{name}", listing.name), watched));
            let all = [(listing.name.clone(), watched)].into_iter().chain(consumers);
            members.extend(all.map(|(name, watched)| Member {
                name,
                listing: Arc::clone(&listing),
                watched,
            }));
        }
        members
    }

    /// Reads those that are most overdue, for about a turn.
    async fn read_some(&self, interval: Duration) {
        let members = self.members().await;
        let began = Instant::now();
        let quiet_interval = interval.max(QUIET_INTERVAL_PER_MEMBER * members.len() as u32);
        let urgency = |member: &Member| {
            let state = member.watched.state.borrow();
            state.urgency(if state.is_quiet() { quiet_interval } else { interval })
        };
        let mut due = Vec::from_iter(members.iter().filter_map(|member| Some((urgency(member)?, member))));
        due.sort_by(|(one, _), (other, _)| other.total_cmp(one));
        for (_, member) in due.into_iter().take_while(|_| began.elapsed() < TURN) {
            let _ = timeout(TURN, member.watched.read_if_older(interval)).await;
        }
    }
}

/// Reads for as long as the dashboard lives, and at most half of the time.
pub(crate) async fn keep_reading(fleet: Weak<Watch>) {
    while let Some(fleet) = fleet.upgrade() {
        let began = Instant::now();
        let is_watched = fleet.is_watched();
        let first_visit = Arc::clone(&fleet.first_visit);
        if is_watched {
            fleet.read_some(INTERVAL_WATCHED).await;
        } else if fleet.members().await.len() <= FEW {
            fleet.read_some(INTERVAL_UNWATCHED / 2).await;
        }
        drop(fleet);
        if is_watched {
            sleep(began.elapsed().max(TURN / 2)).await;
        } else {
            let _ = timeout(INTERVAL_UNWATCHED, first_visit.notified()).await;
        }
    }
}
