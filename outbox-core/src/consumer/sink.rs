//! The handlers as the engine's sink. It queues deliveries for the workers, and keeps troublesome ones apart.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::arrival::lacks_an_id;
use super::batcher::Batcher;
use super::effect::{Effect, Manner, RunOutcome};
use super::identity::clashes;
use super::skips::Skips;
use super::store::Original;
use super::suspects::Suspects;
use super::worker::{Queue, Worker};
use crate::engine::{Delivery, Profile, Sink};
use crate::layer::Layers;
use crate::publisher::{Limits, Outcomes, SharedLimit};
use crate::{Event, PublishError, Publisher};

/// How the effects are run.
pub(super) struct Workers {
    pub concurrency: usize,
    /// The most handlers with no transaction at once, or 0 if there are none.
    pub calls: usize,
    /// The most events in one transaction.
    pub batch: usize,
    /// A publisher whose limits apply, besides the concurrency.
    pub limited_by: Option<Arc<dyn Publisher>>,
    pub layers: Layers,
    pub timeout: Duration,
    pub skips: Skips,
    pub suspects: Suspects,
}

pub(super) struct HandlerSink {
    queue: Arc<Queue>,
    call_queue: Arc<Queue>,
    manner: Box<dyn Fn(&Event) -> Manner + Send + Sync>,
    concurrency: usize,
    batch: usize,
    limited_by: Option<Arc<dyn Publisher>>,
    limit: SharedLimit,
    suspects: Arc<Suspects>,
}

impl HandlerSink {
    pub(super) fn new(effect: impl Effect, workers: Workers) -> Self {
        let Workers { concurrency, calls, batch, limited_by, layers, timeout, skips, suspects } = workers;
        let suspects = Arc::new(suspects);
        let worker = Arc::new(Worker {
            effect,
            layers,
            layers_timeout: timeout,
            skips,
            suspects: Arc::clone(&suspects),
        });
        let [queue, call_queue] = [(concurrency, batch), (calls, 1)].map(|(workers, batch)| {
            let worker = Arc::clone(&worker);
            Batcher::new(workers, batch, move |runs, queue| Arc::clone(&worker).work(runs, queue))
        });
        let manner = Box::new(move |event: &Event| worker.effect.manner(event));
        // The queue holds as many deliveries as the workers do, so that a worker that finishes finds a full batch.
        let limit = SharedLimit::new(2 * (concurrency * batch + calls));
        Self {
            queue,
            call_queue,
            manner,
            concurrency: concurrency + calls,
            batch,
            limited_by,
            limit,
            suspects,
        }
    }

    async fn submit(&self, run: Vec<Delivery>, weight: usize) -> RunOutcome {
        let is_a_call = run.first().is_some_and(|first| (self.manner)(&first.event) == Manner::Call);
        let queue = if is_a_call { &self.call_queue } else { &self.queue };
        queue.submit(run, weight).await.unwrap_or_else(panicked)
    }

    /// Whether it may share a transaction with others.
    fn may_share(&self, delivery: &Delivery) -> bool {
        let event = &delivery.event;
        let needs_an_operator = lacks_an_id(event) || clashes(event) || Original::of(event).is_some();
        !delivery.is_doubtful() && !needs_an_operator && (self.manner)(event) == Manner::InABatch
    }

    /// Gives a delivery a transaction of its own, unless it must wait for an operator.
    async fn send_alone(&self, mut delivery: Delivery) -> RunOutcome {
        if lacks_an_id(&delivery.event) && !delivery.is_retry {
            return Err(PublishError::rejected(
                "the message has no id, so a repeat cannot be told from a new one; have its producer send an \
                 `event-id` header or name the header that has it, or retry it to handle it as it is",
            ));
        }
        if clashes(&delivery.event) && !delivery.is_retry {
            return Err(PublishError::rejected(
                "an earlier message of this topic had the same id and other contents, so this may be a repeat or a new \
                 event; retry it to apply it, or discard it",
            ));
        }
        match Original::of(&delivery.event) {
            Some(original) if delivery.is_retry => delivery.event = original.restore(&delivery.event),
            Some(original) => return Err(PublishError::rejected(original.reason)),
            None => {}
        }
        let running = self.submit(vec![delivery.clone()], self.batch);
        if delivery.unfinished_runs == 0 {
            running.await
        } else {
            self.suspects.judge(&delivery, running).await
        }
    }
}

impl Sink for HandlerSink {
    fn profile(&self) -> Profile {
        Profile {
            // Each transaction has its own deadline.
            timeout: None,
            retries_in_flight: Some((self.concurrency / 2).max(1)),
            shortest_run: Some(2),
            header: None,
            destination: "what the handler needs",
            send: "handler",
        }
    }

    fn limits(&self, topic: &str) -> Limits {
        let limits = self.limited_by.as_ref().map(|publisher| publisher.limits(topic)).unwrap_or_default();
        Limits { run: self.batch, shared: limits.shared.or(Some(self.limit)), ..limits }
    }

    fn send_batch(&self, deliveries: Vec<Delivery>) -> Outcomes<'_> {
        let outcomes = FuturesUnordered::new();
        let mut positions = Vec::new();
        let mut runs = Vec::new();
        for (position, delivery) in deliveries.into_iter().enumerate() {
            if self.may_share(&delivery) {
                positions.push(position);
                runs.push((vec![delivery], 1));
            } else {
                let outcome = self.send_alone(delivery).map(move |outcome| (position, outcome.map(drop)));
                outcomes.push(outcome.boxed().right_future());
            }
        }
        // The deliveries are queued together, so that the workers find full batches.
        for (position, outcome) in positions.into_iter().zip(self.queue.submit_all(runs)) {
            let outcome = outcome.map(move |outcome| (position, outcome.unwrap_or_else(panicked).map(drop)));
            outcomes.push(outcome.left_future());
        }
        outcomes.boxed()
    }

    fn send_run(&self, mut deliveries: Vec<Delivery>) -> BoxFuture<'_, RunOutcome> {
        let length = deliveries.iter().take_while(|delivery| self.may_share(delivery)).count();
        if length == 0 && !deliveries.is_empty() {
            return self.send_alone(deliveries.swap_remove(0)).boxed();
        }
        deliveries.truncate(length);
        self.submit(deliveries, length).boxed()
    }
}

impl Drop for HandlerSink {
    fn drop(&mut self) {
        self.suspects.close();
    }
}

fn panicked() -> RunOutcome {
    Err(PublishError::failed("the handler panicked"))
}
