//! A worker takes a batch through the layers to its effect, and splits one that fails.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, timeout};

use super::batcher::Batcher;
use super::effect::{Effect, Run, RunOutcome, Waiters};
use super::skips::Skips;
use super::suspects::Suspects;
use crate::PublishError;
use crate::engine::Delivery;
use crate::layer::Layers;
use crate::publisher::FailureClass;

/// A busy worker keeps its connection for this long, and then lets the pool's other users have a turn.
const CONNECTIONS_TURN: Duration = Duration::from_millis(200);

pub(super) type Queue = Batcher<Vec<Delivery>, RunOutcome>;

pub(super) struct Worker<E> {
    pub effect: E,
    /// The layers run in the worker, so that the concurrency bounds them, and before the transaction begins.
    pub layers: Layers,
    pub layers_timeout: Duration,
    pub skips: Skips,
    pub suspects: Arc<Suspects>,
}

impl<E: Effect> Worker<E> {
    /// Halves what fails, until one event fails alone. If one key's run fails, only its first half is tried again, and
    /// the engine sends the rest later.
    pub(super) async fn work(self: Arc<Self>, runs: Vec<Run>, queue: Arc<Queue>) {
        let mut parts = vec![runs];
        let mut kept = None;
        let turn_ends = Instant::now() + CONNECTIONS_TURN;
        loop {
            if parts.is_empty() && kept.is_some() && Instant::now() < turn_ends {
                parts.extend(queue.more());
            }
            let Some(mut runs) = parts.pop() else { break };
            let deliveries: Vec<_> = runs.iter().flat_map(|run| &run.item).cloned().collect();
            let is_watched = self.suspects.should_record(&deliveries);
            let result = self.apply(&deliveries, is_watched, &mut kept, &Waiters::new(&mut runs)).await;
            let blames_an_event = result
                .as_ref()
                .is_err_and(|error| error.class() != FailureClass::Unavailable || error.is_deferral());
            let splits = blames_an_event && deliveries.len() > 1;
            match &mut runs[..] {
                [run] if splits => {
                    run.item.truncate(deliveries.len() / 2);
                    parts.push(runs);
                }
                [_, _, ..] if splits => parts.extend([runs.split_off(runs.len() / 2), runs]),
                _ => {
                    for run in runs {
                        let length = run.item.len();
                        run.answer(result.clone().map(|()| length));
                    }
                }
            }
            if is_watched && !splits && result.is_err() {
                self.suspects.clear(&deliveries).await;
            }
        }
        self.effect.release(kept).await;
    }

    async fn apply(
        &self,
        deliveries: &[Delivery],
        is_watched: bool,
        kept: &mut Option<E::Kept>,
        waiters: &Waiters<'_>,
    ) -> Result<(), PublishError> {
        // Recording a run and applying a layer may both use the pool, and a worker must never need two connections at
        // once.
        if is_watched || !self.layers.is_empty() {
            self.effect.release(kept.take()).await;
        }
        if is_watched {
            self.suspects.record(deliveries).await?;
        }
        if self.layers.is_empty() {
            self.effect.apply(deliveries, kept, waiters).await
        } else {
            self.effect.apply(&self.through_layers(deliveries).await?, kept, waiters).await
        }
    }

    async fn through_layers(&self, deliveries: &[Delivery]) -> Result<Vec<Delivery>, PublishError> {
        let applying = try_join_all(deliveries.iter().map(|delivery| self.layers.apply(&delivery.event)));
        let too_slow =
            |_| PublishError::interrupted(format!("a layer did not finish within {:?}", self.layers_timeout));
        let events = timeout(self.layers_timeout, applying).await.map_err(too_slow)??;
        let dropped = deliveries.iter().zip(&events).filter(|(_, event)| event.is_none());
        self.skips.note(dropped.map(|(delivery, _)| (delivery.event.clone(), false)).collect()).await?;
        let passed = deliveries.iter().zip(events);
        Ok(passed
            .filter_map(|(delivery, event)| Some(Delivery { event: event?, ..delivery.clone() }))
            .collect())
    }
}
