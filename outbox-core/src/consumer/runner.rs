//! The handlers as the relay's publisher. It makes batches, and splits those that fail.

use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::Instant;

use super::arrival::lacks_an_id;
use super::gather::{Gather, Job, forsaken};
use super::refused::Original;
use super::suspects::Suspects;
use crate::publisher::{FailureClass, Outcomes, Permits, SharedLimit};
use crate::sync::lock;
use crate::{Event, PublishError, Publisher};

/// A busy worker keeps its connection for this long, and then lets the pool's other users have a turn.
const CONNECTIONS_TURN: Duration = Duration::from_millis(200);

/// One key's next events, and how many of them took effect or why the first did not.
type Run = Job<Vec<Event>, Result<usize, PublishError>>;

type Queue = Gather<Vec<Event>, Result<usize, PublishError>>;

/// What handling an event does.
#[async_trait]
pub(super) trait Effect: Send + Sync + 'static {
    /// What a worker keeps from one call to the next.
    type Kept: Send;

    /// Applies all of the events or none, and passes over those that were applied before.
    async fn apply(
        &self,
        events: &[Event],
        kept: &mut Option<Self::Kept>,
        late: &Late<'_>,
    ) -> Result<(), PublishError>;

    async fn release(&self, _kept: Option<Self::Kept>) {}
}

/// The callers of an [`Effect`], for one that takes long.
pub(super) struct Late<'a>(Mutex<&'a mut Vec<Run>>);

impl Late<'_> {
    /// Resolves when the relay has stopped waiting.
    pub(super) async fn forsaken(&self) {
        std::future::poll_fn(|context| -> Poll<()> {
            std::pin::pin!(forsaken(&mut lock(&self.0))).poll(context)
        })
        .await
    }

    /// Gives them their outcome now, before the effect has cleaned up.
    pub(super) fn answer(&self, error: PublishError) {
        lock(&self.0).drain(..).for_each(|run| run.answer(Err(error.clone())));
    }
}

pub(super) struct Runner {
    queue: Arc<Queue>,
    batch: usize,
    /// Whose limits the relay keeps to, if not `limit`.
    limited_by: Option<Arc<dyn Publisher>>,
    limit: SharedLimit,
    suspects: Arc<Suspects>,
}

pub(super) struct Options {
    pub concurrency: usize,
    pub batch: usize,
    pub limited_by: Option<Arc<dyn Publisher>>,
}

struct Worker<E> {
    effect: E,
    suspects: Arc<Suspects>,
}

impl Runner {
    pub(super) fn new(effect: impl Effect, suspects: Suspects, options: Options) -> Self {
        let (Options { concurrency, batch, limited_by }, suspects) = (options, Arc::new(suspects));
        let worker = Arc::new(Worker { effect, suspects: Arc::clone(&suspects) });
        let queue = Gather::new(concurrency, batch, move |runs, queue| Arc::clone(&worker).work(runs, queue));
        // As many wait as run, so that a worker that finishes finds a full batch.
        let limit = Permits::new(2 * concurrency).shared_limit(batch);
        Self { queue, batch, limited_by, limit, suspects }
    }

    async fn submit(&self, run: Vec<Event>, weight: usize) -> Result<usize, PublishError> {
        self.queue.submit(run, weight).await.unwrap_or_else(panicked)
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.suspects.close();
    }
}

fn panicked() -> Result<usize, PublishError> {
    Err(PublishError::failed("the handler panicked"))
}

/// It has never failed, and may share a transaction.
fn is_ordinary(event: &Event) -> bool {
    !event.is_retry() && event.unfinished_runs() == 0 && !lacks_an_id(event) && Original::of(event).is_none()
}

#[async_trait]
impl Publisher for Runner {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        if lacks_an_id(event) && !event.is_retry() {
            return Err(PublishError::rejected(
                "the message has no id, so a repeat cannot be told from a new one; have its producer send an \
                 `event-id` header or name the header that has it, or retry it to handle it as it is",
            ));
        }
        let event = &match Original::of(event) {
            Some(original) if event.is_retry() => original.restore(event),
            Some(original) => return Err(PublishError::rejected(original.reason)),
            None => event.clone(),
        };
        match event.unfinished_runs() {
            0 => self.submit(vec![event.clone()], if is_ordinary(event) { 1 } else { self.batch }).await,
            _ => self.suspects.judge(event, self.submit(vec![event.clone()], self.batch)).await,
        }
        .map(drop)
    }

    fn publish_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        let (ordinary, others): (Vec<_>, Vec<_>) =
            events.into_iter().enumerate().partition(|(_, event)| is_ordinary(event));
        let (positions, runs): (Vec<_>, Vec<_>) =
            ordinary.into_iter().map(|(position, event)| (position, (vec![event], 1))).unzip();
        let ordinary = positions.into_iter().zip(self.queue.submit_all(runs)).map(|(position, outcome)| {
            outcome.map(move |outcome| (position, outcome.unwrap_or_else(panicked).map(drop))).left_future()
        });
        let others = others.into_iter().map(|(position, event)| {
            async move { (position, self.publish(&event).await) }.boxed().right_future()
        });
        ordinary.chain(others).collect::<FuturesUnordered<_>>().boxed()
    }

    fn max_in_flight(&self, topic: &str) -> usize {
        self.limited_by.as_ref().map_or(usize::MAX, |publisher| publisher.max_in_flight(topic))
    }

    fn shared_limit(&self, topic: &str) -> Option<SharedLimit> {
        self.limited_by.as_ref().and_then(|publisher| publisher.shared_limit(topic)).or(Some(self.limit))
    }

    fn max_run(&self, _topic: &str) -> usize {
        self.batch
    }

    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        match (events.iter().take_while(|event| is_ordinary(event)).count(), events.first()) {
            (_, None) => Ok(0),
            (0, Some(first)) => self.publish(first).await.map(|()| 1),
            (length, _) => self.submit(events[..length].to_vec(), length).await,
        }
    }
}

impl<E: Effect> Worker<E> {
    /// Halves what fails, until one event fails alone. Of a run it keeps the first half.
    async fn work(self: Arc<Self>, runs: Vec<Run>, queue: Arc<Queue>) {
        let (mut parts, mut kept, until) = (vec![runs], None, Instant::now() + CONNECTIONS_TURN);
        while let Some(mut runs) =
            parts.pop().or_else(|| (kept.is_some() && Instant::now() < until).then(|| queue.more()).flatten())
        {
            let events: Vec<_> = runs.iter().flat_map(|run| &run.item).cloned().collect();
            let (late, is_watched) = (Late(Mutex::new(&mut runs)), self.suspects.watch(&events));
            let result = async {
                if is_watched {
                    // A worker never needs two connections at once.
                    self.effect.release(kept.take()).await;
                    self.suspects.record(&events).await?;
                }
                self.effect.apply(&events, &mut kept, &late).await
            }
            .await;
            let splits = events.len() > 1
                && result.as_ref().is_err_and(|error| error.class() != FailureClass::Unavailable);
            match &mut runs[..] {
                [run] if splits => {
                    run.item.truncate(events.len() / 2);
                    parts.push(runs);
                }
                [_, _, ..] if splits => parts.extend([runs.split_off(runs.len() / 2), runs]),
                _ => runs.into_iter().for_each(|run| {
                    let length = run.item.len();
                    run.answer(result.clone().map(|()| length));
                }),
            }
            if is_watched && !splits && result.is_err() {
                self.suspects.clear(&events).await;
            }
        }
        self.effect.release(kept).await;
    }
}
