//! A consumer's layers. They run in the worker, so the concurrency bounds them, and before its transaction.

use std::time::Duration;

use async_trait::async_trait;
use futures::future::try_join_all;
use tokio::time::timeout;

use super::runner::{Effect, Late};
use crate::layer::Layers;
use crate::{Event, PublishError};

pub(super) struct BehindLayers<E> {
    pub effect: E,
    pub layers: Layers,
    pub timeout: Duration,
}

#[async_trait]
impl<E: Effect> Effect for BehindLayers<E> {
    type Kept = E::Kept;

    async fn apply(
        &self,
        events: &[Event],
        kept: &mut Option<E::Kept>,
        late: &Late<'_>,
    ) -> Result<(), PublishError> {
        if self.layers.0.is_empty() {
            return self.effect.apply(events, kept, late).await;
        }
        // A layer may be slow, and may use the pool itself.
        self.effect.release(kept.take()).await;
        let applied =
            timeout(self.timeout, try_join_all(events.iter().map(|event| self.layers.apply(event)))).await;
        let applied = applied.map_err(|_| {
            PublishError::interrupted(format!("a layer did not finish within {:?}", self.timeout))
        })??;
        self.effect.apply(&Vec::from_iter(applied.into_iter().flatten()), kept, late).await
    }

    async fn release(&self, kept: Option<E::Kept>) {
        self.effect.release(kept).await;
    }
}
