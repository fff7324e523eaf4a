//! Notes of the events that no handler got. A note meets a link, as a marker does, and does not stop a replay.

use std::sync::Arc;

use super::batcher::Batcher;
use super::calls::{call, outage};
use super::{Batch, Received};
use crate::{Event, PublishError};

/// Workers that skip events at the same time share a write.
#[derive(Clone)]
pub(super) struct Skips(Arc<Batcher<Vec<Event>, Result<(), PublishError>>>);

impl Skips {
    pub(super) fn new(received: Arc<dyn Received>) -> Self {
        Self(Batcher::shared(Batch::ROWS, move |groups: Vec<Vec<Event>>| {
            let received = Arc::clone(&received);
            async move {
                let event_ids = Vec::from_iter(groups.iter().flatten().map(Event::id));
                call(received.skip(&event_ids)).await.map_err(outage)
            }
        }))
    }

    pub(super) async fn note(&self, events: Vec<Event>) -> Result<(), PublishError> {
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
