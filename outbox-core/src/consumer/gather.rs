//! A queue whose workers each take as much as has gathered, so that a busy caller gets large batches and
//! an idle one no delay.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use futures::future::BoxFuture;
use futures::{FutureExt, future};
use tokio::sync::oneshot;
use tracing::Instrument;

use crate::memory::lock;

pub(super) struct Job<T, R> {
    pub item: T,
    weight: usize,
    reply: oneshot::Sender<R>,
}

impl<T, R> Job<T, R> {
    pub(super) fn answer(self, result: R) {
        // Its caller may have left.
        let _ = self.reply.send(result);
    }
}

/// Resolves when nobody waits for any of the jobs.
pub(super) async fn forsaken<T, R>(jobs: &mut [Job<T, R>]) {
    for job in jobs {
        job.reply.closed().await;
    }
}

type Work<T, R> = dyn Fn(Vec<Job<T, R>>) -> BoxFuture<'static, ()> + Send + Sync;

/// Each job has a caller that waits for it, which bounds the queue.
pub(super) struct Gather<T, R> {
    most_workers: usize,
    most_weight: usize,
    work: Box<Work<T, R>>,
    state: Mutex<(VecDeque<Job<T, R>>, usize)>,
}

impl<T: Send + 'static, R: Send + 'static> Gather<T, R> {
    pub(super) fn new<F: Future<Output = ()> + Send + 'static>(
        most_workers: usize,
        most_weight: usize,
        work: impl Fn(Vec<Job<T, R>>) -> F + Send + Sync + 'static,
    ) -> Arc<Self> {
        let work = Box::new(move |jobs| work(jobs).boxed());
        Arc::new(Self { most_workers, most_weight, work, state: Mutex::default() })
    }

    /// One worker, whose result serves all the jobs that it took.
    pub(super) fn shared<F: Future<Output = R> + Send + 'static>(
        most_weight: usize,
        work: impl Fn(Vec<T>) -> F + Send + Sync + 'static,
    ) -> Arc<Self>
    where
        T: Clone,
        R: Clone,
    {
        Self::new(1, most_weight, move |mut jobs| {
            let working = work(jobs.iter().map(|job| job.item.clone()).collect());
            async move {
                tokio::select! {
                    biased;
                    result = working => jobs.into_iter().for_each(|job| job.answer(result.clone())),
                    () = forsaken(&mut jobs) => {}
                }
            }
        })
    }

    /// Queues items with their weights. A result is `None` if the work panicked.
    pub(super) fn submit_all(
        self: &Arc<Self>,
        items: impl IntoIterator<Item = (T, usize)>,
    ) -> Vec<impl Future<Output = Option<R>> + Send + 'static> {
        let (mut results, mut weights) = (Vec::new(), 0usize);
        let (jobs, workers) = &mut *lock(&self.state);
        for (item, weight) in items {
            let (reply, result) = oneshot::channel();
            jobs.push_back(Job { item, weight, reply });
            results.push(result.map(Result::ok));
            weights += weight.min(self.most_weight);
        }
        for _ in 0..weights.div_ceil(self.most_weight).min(self.most_workers - *workers) {
            *workers += 1;
            tokio::spawn(Arc::clone(self).serve().in_current_span());
        }
        results
    }

    pub(super) async fn submit(self: &Arc<Self>, item: T, weight: usize) -> Option<R> {
        future::OptionFuture::from(self.submit_all([(item, weight)]).pop()).await?
    }

    async fn serve(self: Arc<Self>) {
        while let Some(jobs) = self.take() {
            // A panic drops the jobs, which tells their callers.
            let _ = std::panic::AssertUnwindSafe((self.work)(jobs)).catch_unwind().await;
            tokio::task::coop::consume_budget().await;
        }
    }

    /// With nothing to take, the worker is counted out under the same lock.
    fn take(&self) -> Option<Vec<Job<T, R>>> {
        let (jobs, workers) = &mut *lock(&self.state);
        let (mut taken, mut weight) = (Vec::new(), 0usize);
        while let Some(job) =
            jobs.pop_front_if(|job| weight == 0 || weight.saturating_add(job.weight) <= self.most_weight)
        {
            if !job.reply.is_closed() {
                weight = weight.saturating_add(job.weight);
                taken.push(job);
            }
        }
        *workers -= usize::from(taken.is_empty());
        (!taken.is_empty()).then_some(taken)
    }
}
