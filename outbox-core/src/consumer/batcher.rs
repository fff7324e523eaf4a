//! A queue whose workers each take as much as has gathered, so that a busy caller gets large batches and
//! an idle one no delay.

use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{FutureExt, future};
use tokio::sync::oneshot;
use tracing::Instrument;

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
pub(super) async fn all_cancelled<T, R>(jobs: &mut [Job<T, R>]) {
    for job in jobs {
        job.reply.closed().await;
    }
}

type Work<T, R> = dyn Fn(Vec<Job<T, R>>, Arc<Batcher<T, R>>) -> BoxFuture<'static, ()> + Send + Sync;

/// Each job has a caller that waits for it, which bounds the queue.
pub(super) struct Batcher<T, R> {
    most_workers: usize,
    most_weight: usize,
    work: Box<Work<T, R>>,
    state: Mutex<Queue<T, R>>,
}

struct Queue<T, R> {
    jobs: VecDeque<Job<T, R>>,
    weight: usize,
    workers: usize,
    /// Those of the workers that have yet to take their first jobs.
    starting: usize,
}

impl<T: Send + 'static, R: Send + 'static> Batcher<T, R> {
    pub(super) fn new<F: Future<Output = ()> + Send + 'static>(
        most_workers: usize,
        most_weight: usize,
        work: impl Fn(Vec<Job<T, R>>, Arc<Self>) -> F + Send + Sync + 'static,
    ) -> Arc<Self> {
        let work = Box::new(move |jobs, queue| work(jobs, queue).boxed());
        let state = Mutex::new(Queue { jobs: VecDeque::new(), weight: 0, workers: 0, starting: 0 });
        Arc::new(Self { most_workers, most_weight, work, state })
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
        Self::new(1, most_weight, move |mut jobs, _| {
            let working = work(jobs.iter().map(|job| job.item.clone()).collect());
            async move {
                tokio::select! {
                    biased;
                    result = working => jobs.into_iter().for_each(|job| job.answer(result.clone())),
                    () = all_cancelled(&mut jobs) => {}
                }
            }
        })
    }

    /// Queues items with their weights. A result is `None` if the work panicked.
    pub(super) fn submit_all(
        self: &Arc<Self>,
        items: impl IntoIterator<Item = (T, usize)>,
    ) -> Vec<impl Future<Output = Option<R>> + Send + 'static> {
        let (mut results, state) = (Vec::new(), &mut *self.state.lock());
        for (item, weight) in items {
            let ((reply, result), weight) = (oneshot::channel(), weight.clamp(1, self.most_weight));
            state.jobs.push_back(Job { item, weight, reply });
            state.weight += weight;
            results.push(result.map(Result::ok));
        }
        self.staff(state);
        results
    }

    pub(super) async fn submit(self: &Arc<Self>, item: T, weight: usize) -> Option<R> {
        future::OptionFuture::from(self.submit_all([(item, weight)]).pop()).await?
    }

    /// Starts a worker for each batch that waits, so that no job waits behind one that hangs.
    fn staff(self: &Arc<Self>, state: &mut Queue<T, R>) {
        while state.workers < self.most_workers && state.starting < state.weight.div_ceil(self.most_weight) {
            (state.workers, state.starting) = (state.workers + 1, state.starting + 1);
            tokio::spawn(Arc::clone(self).serve().in_current_span());
        }
    }

    async fn serve(self: Arc<Self>) {
        let mut starting = 1;
        loop {
            let jobs = {
                let state = &mut *self.state.lock();
                state.starting -= std::mem::take(&mut starting);
                let Some(jobs) = self.take(state) else { return state.workers -= 1 };
                jobs
            };
            // A panic drops the jobs, which tells their callers.
            let _ = std::panic::AssertUnwindSafe((self.work)(jobs, Arc::clone(&self))).catch_unwind().await;
            tokio::task::coop::consume_budget().await;
        }
    }

    /// For a worker that would go straight on.
    pub(super) fn more(self: &Arc<Self>) -> Option<Vec<Job<T, R>>> {
        self.take(&mut self.state.lock())
    }

    fn take(self: &Arc<Self>, state: &mut Queue<T, R>) -> Option<Vec<Job<T, R>>> {
        let (mut taken, mut weight) = (Vec::new(), 0);
        while let Some(job) = state.jobs.pop_front_if(|job| weight + job.weight <= self.most_weight) {
            state.weight -= job.weight;
            if !job.reply.is_closed() {
                weight += job.weight;
                taken.push(job);
            }
        }
        self.staff(state);
        (!taken.is_empty()).then_some(taken)
    }
}
