//! Gives every event of a batch exactly one outcome, in time, whatever the publisher does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use futures::stream::{BoxStream, FuturesUnordered};
use futures::{FutureExt, Stream, StreamExt, stream};
use tokio::time::Sleep;

use super::window::LaneId;
use crate::{Event, PublishError, Relay, trace};

/// How many of a lane's events are acknowledged, or why the first is not.
type Outcome = Result<usize, PublishError>;
type Finished = Vec<(LaneId, Outcome)>;

pub(super) struct Batch<'a> {
    relay: &'a Relay,
    outcomes: BoxStream<'a, (usize, Outcome)>,
    /// By position in the batch. `None` once it has its outcome.
    open: Vec<Option<Open>>,
    open_count: usize,
    /// The deaths that hooks are hearing of. The deadline is the broker's, and does not apply to them.
    reporting: FuturesUnordered<BoxFuture<'a, (LaneId, Outcome)>>,
    deadline: Pin<Box<Sleep>>,
}

/// A send that has no outcome yet.
struct Open {
    lane: LaneId,
    spans: Vec<tracing::Span>,
    /// Its first event, if there is a hook that may have to hear of it.
    for_hooks: Option<Event>,
}

impl Open {
    fn new(relay: &Relay, lane: LaneId, events: &[Event]) -> Option<Self> {
        Some(Self {
            lane,
            spans: events.iter().filter_map(|event| trace::publish_span(event, &relay.settings)).collect(),
            for_hooks: events.first().filter(|_| !relay.settings.death_hooks.is_empty()).cloned(),
        })
    }
}

impl<'a> Batch<'a> {
    pub(super) fn send(relay: &'a Relay, batch: Vec<(LaneId, Event)>) -> Self {
        let open =
            batch.iter().map(|(lane, event)| Open::new(relay, *lane, std::slice::from_ref(event))).collect();
        let events = batch.into_iter().map(|(_, event)| event).collect();
        let outcomes = catch_unwind(AssertUnwindSafe(|| relay.send_batch(events)))
            .unwrap_or_else(|_| stream::empty().boxed());
        Self::new(relay, outcomes.map(|(position, outcome)| (position, outcome.map(|()| 1))).boxed(), open)
    }

    /// A batch of one run.
    pub(super) fn send_run(relay: &'a Relay, lane: LaneId, run: Vec<Event>) -> Self {
        let open = vec![Open::new(relay, lane, &run)];
        let outcome = async move {
            match relay.send_run(&run).await {
                Ok(0) => (0, Err(PublishError::unavailable("the publisher acknowledged none of a run"))),
                outcome => (0, outcome),
            }
        };
        Self::new(relay, stream::once(outcome).boxed(), open)
    }

    fn new(relay: &'a Relay, outcomes: BoxStream<'a, (usize, Outcome)>, open: Vec<Option<Open>>) -> Self {
        Self {
            relay,
            outcomes,
            open_count: open.len(),
            open,
            reporting: FuturesUnordered::new(),
            deadline: Box::pin(tokio::time::sleep(relay.settings.publish_timeout)),
        }
    }

    fn finish(&mut self, position: usize, outcome: Outcome, finished: &mut Finished) {
        let Some(Open { lane, spans, for_hooks }) = self.open.get_mut(position).and_then(Option::take) else {
            return;
        };
        for span in spans.iter().filter(|_| outcome.is_err()) {
            span.record("otel.status_code", "error");
        }
        self.open_count -= 1;
        match (outcome, for_hooks) {
            (Err(error), Some(event)) if self.relay.settings.is_fatal(&error, event.attempt() - 1) => {
                let reported = self.relay.report_death(event, error).map(move |error| (lane, Err(error)));
                self.reporting.push(reported.boxed());
            }
            (outcome, _) => finished.push((lane, outcome)),
        }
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
                Ok(Poll::Pending)
                    if !finished.is_empty() || self.deadline.as_mut().poll(context).is_pending() =>
                {
                    break;
                }
                Ok(Poll::Pending) => {
                    let timeout = self.relay.settings.publish_timeout;
                    self.give_up(format!("the broker did not acknowledge within {timeout:?}"), &mut finished);
                }
            }
        }
        while let Poll::Ready(Some(reported)) = self.reporting.poll_next_unpin(context) {
            finished.push(reported);
        }
        if !finished.is_empty() {
            Poll::Ready(Some(finished))
        } else if self.open_count == 0 && self.reporting.is_empty() {
            Poll::Ready(None)
        } else {
            Poll::Pending
        }
    }
}
