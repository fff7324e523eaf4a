//! Notes of the events that no handler got. A note meets a link, as a marker does, and does not stop a replay.

use std::sync::Arc;

use super::batcher::Batcher;
use super::calls::{call, outage};
use super::{Batch, Received};
use crate::{Event, PublishError};

/// An event, and whether its row is kept.
type Skip = (Event, bool);

/// Workers that skip events at the same time share a write.
#[derive(Clone)]
pub(super) struct Skips(Arc<Batcher<Vec<Skip>, Result<(), PublishError>>>);

impl Skips {
    pub(super) fn new(received: Arc<dyn Received>) -> Self {
        Self(Batcher::shared(Batch::ROWS, move |groups: Vec<Vec<Skip>>| {
            let received = Arc::clone(&received);
            async move {
                let skips = || groups.iter().flatten();
                call(received.skip(&Vec::from_iter(skips().map(|(event, _)| event.id()))))
                    .await
                    .map_err(outage)?;
                let kept =
                    Vec::from_iter(skips().filter(|(_, is_kept)| *is_kept).map(|(event, _)| event.id()));
                if kept.is_empty() {
                    Ok(())
                } else {
                    call(received.keep_skipped(&kept)).await.map_err(outage)
                }
            }
        }))
    }

    pub(super) async fn note(&self, events: Vec<Skip>) -> Result<(), PublishError> {
        if events.is_empty() {
            return Ok(());
        }
        let weight = events.len();
        self.0
            .submit(events, weight)
            .await
            .unwrap_or_else(|| Err(PublishError::unavailable("the store panicked")))
    }
}
