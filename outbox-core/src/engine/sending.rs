//! Gives every send exactly one outcome, in time, whatever the sink does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{BoxStream, FuturesUnordered};
use futures::{FutureExt, Stream, StreamExt, stream};
use tokio::time::{Sleep, sleep};

use super::parts::Engine;
use super::sink::{Delivery, Sink};
use super::window::LaneId;
use crate::{Event, PublishError};

/// How many of a lane's events are acknowledged, or why the first is not.
pub(super) type Outcome = Result<usize, PublishError>;
type Finished = Vec<(LaneId, Outcome)>;

/// What the scheduler has decided to send together.
pub(super) enum PlannedSend {
    /// The fronts of different lanes.
    Batch(Vec<LaneId>, Vec<Delivery>),
    /// The first rows of one lane.
    Run(LaneId, Vec<Delivery>),
    /// A row that cannot be read, so that only the hooks hear of it.
    Unreadable(LaneId, Event, PublishError),
}

impl PlannedSend {
    fn lanes(&self) -> &[LaneId] {
        match self {
            Self::Batch(lanes, _) => lanes,
            Self::Run(lane, _) | Self::Unreadable(lane, ..) => std::slice::from_ref(lane),
        }
    }

    /// The first event of each lane.
    fn fronts(&self) -> Vec<Event> {
        match self {
            Self::Batch(_, deliveries) | Self::Run(_, deliveries) => {
                deliveries.iter().take(self.lanes().len()).map(|delivery| delivery.event.clone()).collect()
            }
            Self::Unreadable(_, event, _) => vec![event.clone()],
        }
    }
}

/// A [`PlannedSend`] under way, which yields the outcomes as they come.
pub(super) struct InFlight<'a> {
    engine: &'a Engine,
    outcomes: BoxStream<'a, (usize, Outcome)>,
    /// The lanes that have no outcome yet, by their position in the plan.
    open: Vec<Option<LaneId>>,
    /// Their events, if a hook may have to hear of one's death.
    events: Vec<Event>,
    open_count: usize,
    /// The deaths that hooks are hearing of. The timeout is the sink's, and does not apply to them.
    reporting: FuturesUnordered<BoxFuture<'a, (LaneId, Outcome)>>,
    timeout: Option<(Duration, Pin<Box<Sleep>>)>,
}

impl<'a> InFlight<'a> {
    pub(super) fn start(
        engine: &'a Engine,
        sink: &'a dyn Sink,
        planned: PlannedSend,
        timeout: Option<Duration>,
    ) -> Self {
        let open: Vec<_> = planned.lanes().iter().copied().map(Some).collect();
        let events = if engine.options.death_hooks.is_empty() { Vec::new() } else { planned.fronts() };
        let outcomes = catch_unwind(AssertUnwindSafe(|| hand_to(sink, planned)))
            .unwrap_or_else(|_| stream::empty().boxed());
        Self {
            engine,
            outcomes,
            open_count: open.len(),
            open,
            events,
            reporting: FuturesUnordered::new(),
            timeout: timeout.map(|timeout| (timeout, Box::pin(sleep(timeout)))),
        }
    }

    fn finish(&mut self, position: usize, outcome: Outcome, finished: &mut Finished) {
        let Some(lane) = self.open.get_mut(position).and_then(Option::take) else { return };
        self.open_count -= 1;
        match (outcome, self.events.get(position)) {
            (Err(error), Some(event)) if self.engine.options.is_fatal(&error, event.attempt() - 1) => {
                let reported = self.engine.report_death(event.clone(), error);
                self.reporting.push(reported.map(move |error| (lane, Err(error))).boxed());
            }
            (outcome, _) => finished.push((lane, outcome)),
        }
    }

    fn give_up(&mut self, reason: String, finished: &mut Finished) {
        let error = PublishError::unavailable(reason);
        for position in 0..self.open.len() {
            self.finish(position, Err(error.clone()), finished);
        }
        // The sends are cancelled now, before any of them can be retried.
        self.outcomes = stream::empty().boxed();
    }

    /// The timeout, if it has passed.
    fn poll_timeout(&mut self, context: &mut Context<'_>) -> Option<Duration> {
        let (timeout, timer) = self.timeout.as_mut()?;
        timer.as_mut().poll(context).is_ready().then_some(*timeout)
    }
}

fn hand_to(sink: &dyn Sink, planned: PlannedSend) -> BoxStream<'_, (usize, Outcome)> {
    match planned {
        PlannedSend::Batch(_, deliveries) => {
            let outcomes = sink.send_batch(deliveries);
            outcomes.map(|(position, outcome)| (position, outcome.map(|()| 1))).boxed()
        }
        PlannedSend::Run(_, run) => {
            let outcome = sink.send_run(run).map(|outcome| match outcome {
                Ok(0) => (0, Err(PublishError::unavailable("the publisher acknowledged none of a run"))),
                outcome => (0, outcome),
            });
            outcome.into_stream().boxed()
        }
        PlannedSend::Unreadable(.., error) => stream::iter([(0, Err(error))]).boxed(),
    }
}

impl Stream for InFlight<'_> {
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
                    let Some(timeout) = self.poll_timeout(context) else { break };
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
