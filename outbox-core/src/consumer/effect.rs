//! What handling an event does: it runs a handler, or forwards the event.

use std::pin::pin;
use std::task::Poll;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::batcher::{Job, all_cancelled};
use crate::engine::Delivery;
use crate::{Event, PublishError};

/// How many of one key's deliveries took effect, or why the first did not.
pub(super) type RunOutcome = Result<usize, PublishError>;
/// One key's next deliveries, for whose outcome the engine waits.
pub(super) type Run = Job<Vec<Delivery>, RunOutcome>;

/// How an event is run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Manner {
    InABatch,
    Alone,
    /// Alone, and by the workers for calls, so that it takes none that runs transactions.
    Call,
}

#[async_trait]
pub(super) trait Effect: Send + Sync + 'static {
    /// What a worker keeps from one call to the next.
    type Kept: Send;

    fn manner(&self, _event: &Event) -> Manner {
        Manner::InABatch
    }

    /// Applies all of the deliveries or none, and passes over those that were applied before.
    async fn apply(
        &self,
        deliveries: &[Delivery],
        kept: &mut Option<Self::Kept>,
        waiters: &Waiters<'_>,
    ) -> Result<(), PublishError>;

    async fn release(&self, _kept: Option<Self::Kept>) {}
}

/// The runs that wait for an [`Effect`].
pub(super) struct Waiters<'a>(Mutex<&'a mut Vec<Run>>);

impl<'a> Waiters<'a> {
    pub(super) fn new(runs: &'a mut Vec<Run>) -> Self {
        Self(Mutex::new(runs))
    }

    /// Resolves when the engine has stopped waiting.
    pub(super) async fn all_cancelled(&self) {
        std::future::poll_fn(|context| -> Poll<()> { pin!(all_cancelled(&mut self.0.lock())).poll(context) })
            .await
    }

    /// Gives them their outcome now, before the effect has cleaned up.
    pub(super) fn answer(&self, error: PublishError) {
        self.0.lock().drain(..).for_each(|run| run.answer(Err(error.clone())));
    }
}
