//! Actions under way and lately ended. A page's notice comes from here, so a link cannot make one up.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::lock;
use crate::pages::Contents;

const MOST_KEPT: usize = 256;
const MOST_RUNNING: usize = 16;
/// Also how long a revealed payload stays on its page.
const MEMORY: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Outcome {
    pub verdict: Verdict,
    pub text: String,
    pub revealed: Option<Contents>,
    pub at: Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verdict {
    Done,
    Unchanged,
    Failed,
}

impl Outcome {
    pub(crate) fn new(verdict: Verdict, text: impl Into<String>) -> Self {
        Self { verdict, text: text.into(), revealed: None, at: Instant::now() }
    }
}

#[derive(Default)]
pub(crate) struct Deed {
    /// The same for a form that is sent twice.
    pub id: String,
    pub outbox: String,
    pub user: Option<String>,
    /// Such as `retry`.
    pub verb: &'static str,
    pub expected: u64,
    pub done: AtomicU64,
    pub outcome: watch::Sender<Option<Outcome>>,
}

impl Deed {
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

/// The oldest first.
#[derive(Default)]
pub(crate) struct Deeds(Mutex<VecDeque<Arc<Deed>>>);

impl Deeds {
    /// Runs `work` to its end, whatever becomes of the request, unless this deed has begun already.
    pub(crate) fn begin<F: Future<Output = Outcome> + Send + 'static>(
        &self,
        deed: Deed,
        work: impl FnOnce(Arc<Deed>) -> F,
    ) -> Arc<Deed> {
        let mut all = self.current();
        if let Some(begun) = all.iter().find(|begun| begun.id == deed.id) {
            return Arc::clone(begun);
        }
        let deed = Arc::new(deed);
        if all.iter().filter(|deed| deed.is_running()).count() >= MOST_RUNNING {
            let text = format!(
                "Nothing was done: {MOST_RUNNING} actions are under way. Try again when one has ended."
            );
            deed.outcome.send_replace(Some(Outcome::new(Verdict::Failed, text)));
        } else {
            let (work, deed) = (tokio::spawn(work(Arc::clone(&deed))), Arc::clone(&deed));
            let broken = |_| {
                Outcome::new(Verdict::Failed, "The action broke off. The audit trail says how far it came.")
            };
            tokio::spawn(async move { deed.outcome.send_replace(Some(work.await.unwrap_or_else(broken))) });
        }
        add(&mut all, deed)
    }

    /// Keeps one that has ended.
    pub(crate) fn keep(&self, deed: Deed) -> Arc<Deed> {
        add(&mut self.current(), Arc::new(deed))
    }

    pub(crate) fn get(&self, id: &str) -> Option<Arc<Deed>> {
        self.current().iter().find(|deed| deed.id == id).cloned()
    }

    pub(crate) fn running(&self, outbox: &str) -> Vec<Arc<Deed>> {
        self.current().iter().filter(|deed| deed.outbox == outbox && deed.is_running()).cloned().collect()
    }

    fn current(&self) -> std::sync::MutexGuard<'_, VecDeque<Arc<Deed>>> {
        let mut all = lock(&self.0);
        all.retain(|deed| deed.outcome.borrow().as_ref().is_none_or(|outcome| outcome.at.elapsed() < MEMORY));
        all
    }
}

fn add(all: &mut VecDeque<Arc<Deed>>, deed: Arc<Deed>) -> Arc<Deed> {
    if let Some(oldest) = all.iter().position(|deed| !deed.is_running()).filter(|_| all.len() >= MOST_KEPT) {
        all.remove(oldest);
    }
    all.push_back(Arc::clone(&deed));
    deed
}
