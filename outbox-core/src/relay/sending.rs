//! Gives every event of a batch exactly one outcome, in time, whatever the publisher does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{Stream, StreamExt, stream};
use tokio::time::Sleep;

use super::window::LaneId;
use crate::publisher::Outcomes;
use crate::{Event, PublishError, Publisher, trace};

pub(super) struct Batch<'a> {
    outcomes: Outcomes<'a>,
    /// By position in the batch. `None` once it has its outcome.
    open: Vec<Option<(LaneId, Option<tracing::Span>)>>,
    open_count: usize,
    timeout: Duration,
    deadline: Pin<Box<Sleep>>,
}

type Finished = Vec<(LaneId, Result<(), PublishError>)>;

impl<'a> Batch<'a> {
    pub(super) fn send(publisher: &'a dyn Publisher, batch: Vec<(LaneId, Event)>, timeout: Duration) -> Self {
        let (open, events): (Vec<_>, Vec<_>) =
            batch.into_iter().map(|(lane, event)| (Some((lane, trace::publish_span(&event))), event)).unzip();
        let outcomes = catch_unwind(AssertUnwindSafe(|| publisher.publish_batch(events)))
            .unwrap_or_else(|_| stream::empty().boxed());
        Self {
            outcomes,
            open_count: open.len(),
            open,
            timeout,
            deadline: Box::pin(tokio::time::sleep(timeout)),
        }
    }

    fn finish(&mut self, position: usize, outcome: Result<(), PublishError>, finished: &mut Finished) {
        let Some((lane, span)) = self.open.get_mut(position).and_then(Option::take) else { return };
        if let (Some(span), Err(_)) = (span, &outcome) {
            span.record("otel.status_code", "error");
        }
        self.open_count -= 1;
        finished.push((lane, outcome));
    }

    fn give_up(&mut self, reason: String, finished: &mut Finished) {
        let error = PublishError::unavailable(reason);
        for position in 0..self.open.len() {
            self.finish(position, Err(error.clone()), finished);
        }
        // Cancel the sends now, before any of them can be retried.
        self.outcomes = stream::empty().boxed();
    }
}

impl Stream for Batch<'_> {
    type Item = Finished;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Finished>> {
        let mut finished = Vec::new();
        while self.open_count > 0 {
            match catch_unwind(AssertUnwindSafe(|| self.outcomes.poll_next_unpin(context))) {
                Ok(Poll::Ready(Some((position, outcome)))) => self.finish(position, outcome, &mut finished),
                Ok(Poll::Ready(None)) | Err(_) => {
                    self.give_up("the publisher panicked, or reported no outcome".to_owned(), &mut finished);
                }
                Ok(Poll::Pending) if !finished.is_empty() => break,
                Ok(Poll::Pending) => {
                    std::task::ready!(self.deadline.as_mut().poll(context));
                    let reason = format!("the broker did not acknowledge within {:?}", self.timeout);
                    self.give_up(reason, &mut finished);
                }
            }
        }
        Poll::Ready((!finished.is_empty()).then_some(finished))
    }
}
