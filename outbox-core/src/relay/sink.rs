//! A publisher as the engine's sink. It stops what has expired, and gives each publish its span.

use std::time::{Duration, SystemTime};

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};

use crate::engine::{Delivery, Profile, Sink};
use crate::publisher::{Limits, Outcomes, publish_the_ready};
use crate::{Event, PublishError, Publisher, trace};

pub(super) struct PublisherSink<'a> {
    pub publisher: &'a dyn Publisher,
    pub timeout: Duration,
    pub header: Option<(String, String)>,
}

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
        let events = events_of(deliveries);
        let mut spans: Vec<_> = events.iter().map(PublishSpan::begin).collect();
        let outcomes = if events.iter().all(is_sendable) {
            self.publisher.publish_batch(events)
        } else {
            let admitted = events.into_iter().map(|event| Ok(should_send(&event)?.then_some(event)));
            publish_the_ready(self.publisher, admitted.enumerate().collect())
        };
        let ending_spans = outcomes.inspect(move |(position, outcome)| {
            if let Some(span) = spans.get_mut(*position).and_then(Option::take) {
                span.end(outcome.is_ok());
            }
        });
        ending_spans.boxed()
    }

    fn send_run(&self, deliveries: Vec<Delivery>) -> BoxFuture<'_, Result<usize, PublishError>> {
        let events = events_of(deliveries);
        let spans: Vec<_> = events.iter().filter_map(PublishSpan::begin).collect();
        let sending = async move {
            let outcome = self.publish_run(&events).await;
            for span in spans {
                span.end(outcome.is_ok());
            }
            outcome
        };
        sending.boxed()
    }
}

impl PublisherSink<'_> {
    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        let Some((first, rest)) = events.split_first() else { return Ok(0) };
        if !should_send(first)? {
            return Ok(1);
        }
        let length = 1 + rest.iter().take_while(|event| is_sendable(event)).count();
        self.publisher.publish_run(&events[..length]).await
    }
}

fn events_of(deliveries: Vec<Delivery>) -> Vec<Event> {
    deliveries.into_iter().map(|delivery| delivery.event).collect()
}

/// It is false for an event that counts as published as it is, and an error for one that is dead.
fn should_send(event: &Event) -> Result<bool, PublishError> {
    match event.expires_at().map_err(PublishError::rejected)? {
        // The broker accepted it while it was valid, so it is no dead letter.
        Some(time) if time <= SystemTime::now() && event.is_replay() => Ok(false),
        Some(time) if time <= SystemTime::now() => Err(PublishError::expired(time)),
        _ => Ok(true),
    }
}

fn is_sendable(event: &Event) -> bool {
    matches!(should_send(event), Ok(true))
}

/// One that is dropped before it has ended, as at a timeout, is an error.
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
