//! Actions run as background jobs, which are kept for a while after they end. A page's notice comes from here, so a link cannot make one up.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::contents::Contents;

const MOST_KEPT: usize = 256;
const MOST_RUNNING: usize = 16;
/// A finished job is remembered this long, and so a revealed payload stays on its page.
const MEMORY: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Outcome {
    pub kind: OutcomeKind,
    pub text: String,
    pub revealed: Option<Contents>,
    pub at: Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OutcomeKind {
    Done,
    Unchanged,
    Failed,
}

impl Outcome {
    pub(crate) fn new(kind: OutcomeKind, text: impl Into<String>) -> Self {
        Self { kind, text: text.into(), revealed: None, at: Instant::now() }
    }
}

#[derive(Default)]
pub(crate) struct Job {
    /// The id is the same for a form that is sent twice.
    pub id: String,
    pub outbox: String,
    pub user: Option<String>,
    /// The action, such as `retry`.
    pub verb: &'static str,
    pub expected: u64,
    pub done: AtomicU64,
    pub outcome: watch::Sender<Option<Outcome>>,
}

impl Job {
    pub(crate) fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    pub(crate) async fn ended(&self) -> Option<Outcome> {
        self.outcome.subscribe().wait_for(Option::is_some).await.ok()?.clone()
    }

    fn is_running(&self) -> bool {
        self.outcome.borrow().is_none()
    }
}

/// The jobs, the oldest first.
#[derive(Default)]
pub(crate) struct Jobs(Mutex<VecDeque<Arc<Job>>>);

impl Jobs {
    /// Runs `work` to its end, whatever becomes of the request, unless this job has begun already.
    pub(crate) fn begin<F: Future<Output = Outcome> + Send + 'static>(
        &self,
        job: Job,
        work: impl FnOnce(Arc<Job>) -> F,
    ) -> Arc<Job> {
        let mut all = self.current();
        if let Some(begun) = all.iter().find(|begun| begun.id == job.id) {
            return Arc::clone(begun);
        }
        let job = Arc::new(job);
        if all.iter().filter(|job| job.is_running()).count() >= MOST_RUNNING {
            let text = format!(
                "Nothing was done: {MOST_RUNNING} actions are under way. Try again when one has ended."
            );
            job.outcome.send_replace(Some(Outcome::new(OutcomeKind::Failed, text)));
        } else {
            let work = tokio::spawn(work(Arc::clone(&job)));
            let job = Arc::clone(&job);
            let broken = |_| {
                Outcome::new(
                    OutcomeKind::Failed,
                    "The action broke off. The audit trail says how far it came.",
                )
            };
            tokio::spawn(async move { job.outcome.send_replace(Some(work.await.unwrap_or_else(broken))) });
        }
        add(&mut all, job)
    }

    /// Keeps a job that has ended.
    pub(crate) fn keep(&self, job: Job) -> Arc<Job> {
        add(&mut self.current(), Arc::new(job))
    }

    pub(crate) fn get(&self, id: &str) -> Option<Arc<Job>> {
        self.current().iter().find(|job| job.id == id).cloned()
    }

    pub(crate) fn running(&self, outbox: &str) -> Vec<Arc<Job>> {
        self.current().iter().filter(|job| job.outbox == outbox && job.is_running()).cloned().collect()
    }

    fn current(&self) -> parking_lot::MutexGuard<'_, VecDeque<Arc<Job>>> {
        let mut all = self.0.lock();
        all.retain(|job| job.outcome.borrow().as_ref().is_none_or(|outcome| outcome.at.elapsed() < MEMORY));
        all
    }
}

fn add(all: &mut VecDeque<Arc<Job>>, job: Arc<Job>) -> Arc<Job> {
    if let Some(oldest) = all.iter().position(|job| !job.is_running()).filter(|_| all.len() >= MOST_KEPT) {
        all.remove(oldest);
    }
    all.push_back(Arc::clone(&job));
    job
}
