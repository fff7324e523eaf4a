//! The last reading of one outbox or consumer. Pages show that, so that visitors cannot add to the counting.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use txoutbox_core::admin::{Failure, Report, Status};
use txoutbox_core::{Admin, Error, ErrorKind, Result, within};

use super::history::{History, Rates};
use crate::queries::Queries;

pub(crate) const FAILURE_GROUPS: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(120);
/// A reading is followed by a rest of this many times its length.
const REST_FACTOR: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(60);

pub(crate) struct Reading {
    pub at: Instant,
    pub status: Status,
    pub failures: Vec<Failure>,
    /// The reports of the live relays.
    pub reports: Vec<Report>,
    pub rates: Rates,
}

#[derive(Clone, Default)]
pub(crate) struct ReadingState {
    /// The last reading that succeeded.
    pub reading: Option<Arc<Reading>>,
    /// Why the last reading failed.
    pub error: Option<String>,
    pub running_since: Option<Instant>,
    /// How long the quicker of the last two took. One alone may have met a hang.
    pub took: Duration,
    last_took: Duration,
    /// When the last ended, unless an action has outdated it.
    ended: Option<Instant>,
    outdated: Option<Instant>,
    pub consumers: Vec<(String, Arc<Watched>)>,
}

impl ReadingState {
    /// Says how overdue the next reading is, in intervals, if it is due.
    pub(super) fn urgency(&self, least: Duration) -> Option<f64> {
        let interval = (self.took * REST_FACTOR).min(LONGEST_REST).max(least);
        let urgency = self.ended.map_or(f64::MAX, |ended| ended.elapsed().div_duration_f64(interval));
        (self.running_since.is_none() && urgency >= 1.0).then_some(urgency)
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.error.is_none() && self.reading.as_ref().is_some_and(|reading| reading.status.topics.is_empty())
    }
}

pub(crate) struct Watched {
    pub(super) admin: Option<Arc<dyn Admin>>,
    pub state: watch::Sender<ReadingState>,
    pub history: Mutex<History>,
    pub queries: Queries,
}

/// An older schema lacks some tables, and a role may lack the right to them.
fn if_there<T: Default>(result: Result<T>) -> Result<T> {
    result.or_else(|error| {
        if matches!(error.kind(), ErrorKind::Config | ErrorKind::Schema) {
            Ok(T::default())
        } else {
            Err(error)
        }
    })
}

impl Watched {
    pub(super) fn new(admin: Option<Arc<dyn Admin>>) -> Arc<Self> {
        Arc::new(Self {
            admin,
            state: watch::Sender::default(),
            history: Mutex::default(),
            queries: Queries::default(),
        })
    }

    pub(crate) fn admin(&self) -> Result<Arc<dyn Admin>> {
        self.admin.clone().ok_or_else(|| Error::new(ErrorKind::Config, "this outbox cannot be reached"))
    }

    /// Has the next request read again, because an action has changed the rows.
    pub(crate) fn outdate(&self) {
        self.state.send_modify(|state| {
            state.ended = None;
            state.outdated = Some(Instant::now());
        });
    }

    /// Begins a reading if the last is at least this old, and waits for any that is under way. That goes on if
    /// this is dropped.
    pub(crate) async fn read_if_older(self: &Arc<Self>, least: Duration) {
        let begin = |state: &mut ReadingState| {
            state.urgency(least).inspect(|_| state.running_since = Some(Instant::now())).is_some()
        };
        if self.state.send_if_modified(begin) {
            tokio::spawn(Arc::clone(self).read());
        }
        let _ = self.state.subscribe().wait_for(|state| state.running_since.is_none()).await;
    }

    async fn read(self: Arc<Self>) {
        let began = Instant::now();
        let asked = within(TIMEOUT, "the database", self.ask()).await;
        self.state.send_modify(|state| {
            state.running_since = None;
            state.ended = (state.outdated < Some(began)).then(Instant::now);
            match asked {
                Ok((reading, consumers)) => {
                    state.reading = Some(Arc::new(reading));
                    state.consumers = consumers;
                    let before = std::mem::replace(&mut state.last_took, began.elapsed());
                    state.took = before.min(state.last_took);
                    state.error = None;
                }
                Err(error) => state.error = Some(format!("{error:#}")),
            }
        });
    }

    async fn ask(&self) -> Result<(Reading, Vec<(String, Arc<Self>)>)> {
        let at = Instant::now();
        let admin = self.admin()?;
        let status = admin.status().await?;
        let mut reports = match admin.reports() {
            Some(reports) => if_there(reports.latest().await)?,
            None => Vec::new(),
        };
        let has_rows = status.backlog.pending + status.backlog.dead > 0;
        let failures = if has_rows { admin.failures(FAILURE_GROUPS).await? } else { Vec::new() };
        let found = if_there(admin.local_consumers().await)?;
        let known = self.state.borrow().consumers.clone();
        let consumers = found.into_iter().map(|(name, admin)| {
            known
                .iter()
                .find(|(have, _)| *have == name)
                .cloned()
                .unwrap_or_else(|| (name, Self::new(Some(admin))))
        });

        let mut history = self.history.lock();
        history.add(status.backlog, &reports);
        reports.retain(|report| status.relays.iter().any(|relay| relay.id == report.relay));
        // What a relay that makes no reports has sent would be missing.
        let rates = history.rates().filter(|_| reports.len() == status.relays.len()).unwrap_or_default();
        Ok((Reading { at, status, failures, reports, rates }, consumers.collect()))
    }
}
