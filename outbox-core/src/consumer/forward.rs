//! A publisher as the handler. No transaction is open while it works.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metrics::Counter;
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use super::batcher::Batcher;
use super::calls::{call, outage};
use super::effect::{Effect, Waiters};
use super::{Batch, Received};
use crate::engine::Delivery;
use crate::{Event, PublishError, Publisher};

const MARK_INTERVAL: Duration = Duration::from_millis(250);

type Answer<T> = Result<T, PublishError>;

pub(super) struct Forward {
    publisher: Arc<dyn Publisher>,
    timeout: Duration,
    duplicates: Counter,
    applied: Arc<Batcher<Event, Answer<Arc<[String]>>>>,
    mark: Arc<Batcher<Event, Answer<()>>>,
}

impl Forward {
    pub(super) fn new(
        publisher: Arc<dyn Publisher>,
        received: &Arc<dyn Received>,
        timeout: Duration,
        duplicates: Counter,
    ) -> Self {
        let [reader, writer] = [received, received].map(Arc::clone);
        let applied = Batcher::shared(Batch::ROWS, move |events: Vec<Event>| {
            let received = Arc::clone(&reader);
            async move { call(received.applied(&ids(&events))).await.map(Arc::from).map_err(outage) }
        });
        let mark = Batcher::shared(Batch::ROWS, move |events: Vec<Event>| {
            let received = Arc::clone(&writer);
            async move { call(received.mark(&ids(&events))).await.map_err(outage) }
        });
        Self { publisher, timeout, duplicates, applied, mark }
    }

    async fn deliver(&self, event: &Event) -> Answer<()> {
        let applied = self.applied.submit(event.clone(), 1).await;
        if applied
            .unwrap_or_else(|| Err(PublishError::unavailable("the store panicked")))?
            .iter()
            .any(|id| id == event.id())
        {
            self.duplicates.increment(1);
            return Ok(());
        }
        event.check_expiry()?;
        let sending = timeout(self.timeout, self.publisher.publish(event)).instrument(event.span());
        sending
            .await
            .map_err(|_| PublishError::interrupted(format!("no answer came within {:?}", self.timeout)))??;
        // Giving up would repeat the request, so the marker waits for the database.
        while let Some(Err(error)) = self.mark.submit(event.clone(), 1).await {
            tracing::debug!(%error, "cannot write a marker; retrying");
            sleep(MARK_INTERVAL).await;
        }
        Ok(())
    }
}

fn ids(events: &[Event]) -> Vec<&str> {
    events.iter().map(Event::id).collect()
}

#[async_trait]
impl Effect for Forward {
    type Kept = ();

    async fn apply(&self, deliveries: &[Delivery], _: &mut Option<()>, waiters: &Waiters<'_>) -> Answer<()> {
        for Delivery { event, .. } in deliveries {
            tokio::select! {
                biased;
                delivered = self.deliver(event) => delivered?,
                () = waiters.all_cancelled() => return Err(PublishError::interrupted("the consumer has stopped")),
            }
        }
        Ok(())
    }
}
