//! Finds the event that ends processes, and blames no other.
//!
//! After a process has died, each run is written down first. A run that is still written down when another
//! process reads the row may have ended its own.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::Received;
use super::calls::{call, outage};
use crate::engine::Delivery;
use crate::{ErrorKind, PublishError, RelayHandle};

/// A suspect has the process to itself among suspects for this long. One that hangs must not stop the rest.
const TURN: Duration = Duration::from_secs(2);
/// A process that is killed from outside leaves the same trace. Some suspect is often running at the next kill,
/// but hardly ever the same one at the kill after that.
const RUNS_ALONE: u32 = 2;
const CLEAR_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Suspects {
    received: Arc<dyn Received>,
    handle: RelayHandle,
    lease: Duration,
    /// Closed when the consumer has stopped.
    turn: Semaphore,
}

impl Suspects {
    pub(super) fn new(received: Arc<dyn Received>, handle: RelayHandle, lease: Duration) -> Self {
        Self { received, handle, lease, turn: Semaphore::new(1) }
    }

    /// Handles an event that was running when a process ended. The event gets `run`, unless that has happened too
    /// often.
    pub(super) async fn judge(
        &self,
        delivery: &Delivery,
        run: impl Future<Output = Result<usize, PublishError>>,
    ) -> Result<usize, PublishError> {
        if delivery.unfinished_runs <= RUNS_ALONE {
            let turn = self.turn.acquire().await;
            let mut run = pin!(run);
            if let Ok(outcome) = timeout(TURN, &mut run).await {
                return outcome;
            }
            drop(turn);
            run.await
        } else if call(self.received.applied(&[delivery.event.id()])).await.map_err(outage)?.is_empty() {
            let error = PublishError::failed(
                "the process ended each time that it handled this event; look for an abort, or a lack of memory",
            );
            Err(error.with_retry_after(self.lease.saturating_mul(delivery.attempts.saturating_add(2))))
        } else {
            Ok(1)
        }
    }

    /// Whether a run of these events must be written down. After a process has died, a limited number of events are,
    /// and each call counts against that number.
    pub(super) fn should_record(&self, deliveries: &[Delivery]) -> bool {
        let less = |left: usize| (left > 0).then(|| left.saturating_sub(deliveries.len()));
        self.handle.inherited.try_update(Relaxed, Relaxed, less).is_ok() || unfinished_runs(deliveries) > 0
    }

    pub(super) async fn record(&self, deliveries: &[Delivery]) -> Result<(), PublishError> {
        call(self.received.record_runs(&ids(deliveries), unfinished_runs(deliveries) + 1)).await.map_err(
            |error| match error.kind() {
                ErrorKind::Conflict => PublishError::interrupted(error),
                _ => outage(error),
            },
        )
    }

    /// Records that a failed run did not end this process. If the lease has lapsed, nothing else says so.
    pub(super) async fn clear(&self, deliveries: &[Delivery]) {
        while !self.turn.is_closed()
            && call(self.received.record_runs(&ids(deliveries), 0))
                .await
                .is_err_and(|error| error.kind() == ErrorKind::Unavailable)
        {
            sleep(CLEAR_INTERVAL).await;
        }
    }

    pub(super) fn close(&self) {
        self.turn.close();
    }
}

fn unfinished_runs(deliveries: &[Delivery]) -> u32 {
    deliveries.iter().map(|delivery| delivery.unfinished_runs).max().unwrap_or(0)
}

fn ids(deliveries: &[Delivery]) -> Vec<&str> {
    deliveries.iter().map(|delivery| delivery.event.id()).collect()
}
