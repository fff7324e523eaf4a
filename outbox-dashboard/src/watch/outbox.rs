//! The last reading of one outbox or consumer. Pages show that, so that visitors cannot add to the counting.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use txoutbox_core::admin::{Failure, Report, Status};
use txoutbox_core::{Admin, Error, ErrorKind, Result};

use super::history::{History, Rates};
use crate::lock;
use crate::lookups::Lookups;

pub(crate) const FAILURE_GROUPS: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(120);
/// A reading is followed by a rest of this many times its length, up to a minute.
const REST: (u32, Duration) = (10, Duration::from_secs(60));

pub(crate) struct Reading {
    pub at: Instant,
    pub status: Status,
    pub failures: Vec<Failure>,
    /// Of the live relays.
    pub reports: Vec<Report>,
    pub rates: Rates,
}

#[derive(Clone, Default)]
pub(crate) struct State {
    /// The last that succeeded.
    pub reading: Option<Arc<Reading>>,
    /// Why the last failed.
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

impl State {
    /// By how many times its interval the next reading is due, if it is.
    pub(super) fn urgency(&self, least: Duration) -> Option<f64> {
        let interval = (self.took * REST.0).min(REST.1).max(least);
        let urgency = self.ended.map_or(f64::MAX, |ended| ended.elapsed().div_duration_f64(interval));
        (self.running_since.is_none() && urgency >= 1.0).then_some(urgency)
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.error.is_none() && self.reading.as_ref().is_some_and(|reading| reading.status.topics.is_empty())
    }
}

pub(crate) struct Watched {
    pub(super) admin: Option<Arc<dyn Admin>>,
    pub state: watch::Sender<State>,
    pub history: Mutex<History>,
    pub lookups: Lookups,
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
        let (state, history, lookups) = Default::default();
        Arc::new(Self { admin, state, history, lookups })
    }

    pub(crate) fn admin(&self) -> Result<Arc<dyn Admin>> {
        self.admin.clone().ok_or_else(|| Error::new(ErrorKind::Config, "this outbox cannot be reached"))
    }

    /// After an action.
    pub(crate) fn outdate(&self) {
        self.lookups.clear();
        self.state.send_modify(|state| (state.ended, state.outdated) = (None, Some(Instant::now())));
    }

    /// Begins a reading if the last is at least this old, and waits for any that is under way. That goes on if
    /// this is dropped.
    pub(crate) async fn read_if_older(self: &Arc<Self>, least: Duration) {
        let begin = |state: &mut State| {
            state.urgency(least).inspect(|_| state.running_since = Some(Instant::now())).is_some()
        };
        if self.state.send_if_modified(begin) {
            tokio::spawn(Arc::clone(self).read());
        }
        let _ = self.state.subscribe().wait_for(|state| state.running_since.is_none()).await;
    }

    async fn read(self: Arc<Self>) {
        let began = Instant::now();
        let asked = match timeout(TIMEOUT, self.ask()).await {
            Ok(asked) => asked.map_err(|error| format!("{error:#}")),
            Err(_) => Err(format!("the database did not answer within {} s", TIMEOUT.as_secs())),
        };
        self.state.send_modify(|state| {
            (state.running_since, state.ended) = (None, (state.outdated < Some(began)).then(Instant::now));
            match asked {
                Ok((reading, consumers)) => {
                    (state.reading, state.consumers) = (Some(Arc::new(reading)), consumers);
                    let before = std::mem::replace(&mut state.last_took, began.elapsed());
                    (state.error, state.took) = (None, before.min(state.last_took));
                }
                Err(error) => state.error = Some(error),
            }
        });
    }

    async fn ask(&self) -> Result<(Reading, Vec<(String, Arc<Self>)>)> {
        let (at, admin) = (Instant::now(), self.admin()?);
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

        let mut history = lock(&self.history);
        history.add(status.backlog, &reports);
        reports.retain(|report| status.relays.iter().any(|relay| relay.id == report.relay));
        // What a relay that makes no reports has sent would be missing.
        let rates = history.rates().filter(|_| reports.len() == status.relays.len()).unwrap_or_default();
        Ok((Reading { at, status, failures, reports, rates }, consumers.collect()))
    }
}
