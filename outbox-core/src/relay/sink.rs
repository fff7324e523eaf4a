//! A publisher as the engine's sink. It stops what has expired, and gives each publish its link and its span.

use std::convert::Infallible;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::{self, BoxFuture};
use futures::{FutureExt, StreamExt};

use super::links::Links;
use crate::engine::{Delivery, Profile, Sink};
use crate::publisher::{FailureKind, Limits, Outcomes, publish_the_ready};
use crate::store::{Change, Row, RowRef};
use crate::{Event, PublishError, Publisher, Result, trace};

pub(super) struct PublisherSink<'a> {
    pub publisher: &'a dyn Publisher,
    pub timeout: Duration,
    pub header: Option<(String, String)>,
    pub links: Option<Links<'a>>,
}

#[async_trait]
impl Sink for PublisherSink<'_> {
    fn profile(&self) -> Profile {
        Profile {
            timeout: Some(self.timeout),
            retries_in_flight: None,
            shortest_run: None,
            header: self.header.clone(),
            destination: "the broker",
            send: "publish",
        }
    }

    fn limits(&self, topic: &str) -> Limits {
        self.publisher.limits(topic)
    }

    fn send_batch(&self, deliveries: Vec<Delivery>) -> Outcomes<'_> {
        let mut events = events_of(deliveries);
        events.chunks_mut(1).for_each(Event::link_run);
        let mut spans: Vec<_> = events.iter().map(PublishSpan::begin).collect();
        let outcomes = match self.links {
            Some(_) => self.publish_linked(events),
            None => self.publish_batch(events),
        };
        let ending_spans = outcomes.inspect(move |(position, outcome)| {
            if let Some(span) = spans.get_mut(*position).and_then(Option::take) {
                span.end(outcome.is_ok());
            }
        });
        ending_spans.boxed()
    }

    fn send_run(&self, deliveries: Vec<Delivery>) -> BoxFuture<'_, Result<usize, PublishError>> {
        let mut events = events_of(deliveries);
        Event::link_run(&mut events);
        let spans: Vec<_> = events.iter().filter_map(PublishSpan::begin).collect();
        let sending = async move {
            let outcome = match (self.publish_run(&events).await, events.first()) {
                (Err(error), Some(first)) if may_be_the_links(&error, first) => {
                    self.publish_without_link(first.clone()).await.map(|()| 1)
                }
                (outcome, _) => outcome,
            };
            events.iter().take(*outcome.as_ref().unwrap_or(&0)).for_each(|event| self.acknowledged(event));
            for span in spans {
                span.end(outcome.is_ok());
            }
            outcome
        };
        sending.boxed()
    }

    async fn after_read(&self, rows: &mut [Row]) -> Result<()> {
        match &self.links {
            Some(links) => links.prepare(rows).await,
            None => Ok(()),
        }
    }

    async fn before_settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        match &self.links {
            Some(links) => links.write_for(changes).await,
            None => Ok(()),
        }
    }

    async fn work_beside(&self) -> Infallible {
        match &self.links {
            Some(links) => links.write_ahead().await,
            None => future::pending().await,
        }
    }
}

impl PublisherSink<'_> {
    fn publish_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        if events.iter().all(is_sendable) {
            return self.publisher.publish_batch(events);
        }
        let admitted = events.into_iter().map(|event| Ok(should_send(&event)?.then_some(event)));
        publish_the_ready(self.publisher, admitted.enumerate().collect())
    }

    /// Publishes a batch, and notes what is acknowledged. As for the engine, only an event's first outcome counts.
    fn publish_linked(&self, events: Vec<Event>) -> Outcomes<'_> {
        let count = events.len();
        let mut open = Vec::from_iter(events.iter().cloned().map(Some));
        let outcomes = self.publish_batch(events).map(move |(position, outcome)| {
            match (open.get_mut(position).and_then(Option::take), outcome) {
                (Some(event), Err(error)) if may_be_the_links(&error, &event) => {
                    let again = async move {
                        let outcome = self.publish_without_link(event.clone()).await;
                        (position, outcome.inspect(|()| self.acknowledged(&event)))
                    };
                    again.boxed().right_future()
                }
                (event, outcome) => {
                    event.iter().filter(|_| outcome.is_ok()).for_each(|event| self.acknowledged(event));
                    future::ready((position, outcome)).left_future()
                }
            }
        });
        outcomes.buffer_unordered(count.max(1)).boxed()
    }

    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        let Some((first, rest)) = events.split_first() else { return Ok(0) };
        if !should_send(first)? {
            return Ok(1);
        }
        let length = 1 + rest.iter().take_while(|event| is_sendable(event)).count();
        self.publisher.publish_run(&events[..length]).await
    }

    /// The event still enters its key's tail, so that its successor waits for it.
    async fn publish_without_link(&self, event: Event) -> Result<(), PublishError> {
        event.this_attempt().iter().for_each(|attempt| attempt.linking.lock().is_left_out = true);
        self.publisher.publish(&event.with_link(None)).await
    }

    fn acknowledged(&self, event: &Event) {
        if let (Some(links), Some(attempt)) = (&self.links, event.this_attempt()) {
            links.acknowledged(attempt);
        }
    }
}

fn may_be_the_links(error: &PublishError, event: &Event) -> bool {
    error.kind == FailureKind::TooLarge && event.link().is_some()
}

fn events_of(deliveries: Vec<Delivery>) -> Vec<Event> {
    let without_a_writers_link = |Delivery { event, .. }| match event.header(Event::LINK_HEADER) {
        Some(_) => event.without_header(Event::LINK_HEADER),
        None => event,
    };
    deliveries.into_iter().map(without_a_writers_link).collect()
}

/// Returns `false` for an event that counts as published as it is, and an error for one that is dead.
fn should_send(event: &Event) -> Result<bool, PublishError> {
    match event.check_expiry() {
        // The broker accepted it while it was valid, so it is no dead letter.
        Err(error) if error.is_expiry() && event.is_replay() => Ok(false),
        checked => checked.map(|()| true),
    }
}

fn is_sendable(event: &Event) -> bool {
    matches!(should_send(event), Ok(true))
}

/// The span of one publish. It records an error if it is dropped before it has ended, as at a timeout.
struct PublishSpan {
    span: tracing::Span,
    has_succeeded: bool,
}

impl PublishSpan {
    fn begin(event: &Event) -> Option<Self> {
        trace::publish_span(event).map(|span| Self { span, has_succeeded: false })
    }

    fn end(mut self, has_succeeded: bool) {
        self.has_succeeded = has_succeeded;
    }
}

impl Drop for PublishSpan {
    fn drop(&mut self) {
        if !self.has_succeeded {
            self.span.record("otel.status_code", "error");
        }
    }
}
