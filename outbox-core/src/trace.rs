//! Carries the OpenTelemetry context in the W3C `traceparent` and `tracestate` headers.

#[cfg(feature = "opentelemetry")]
pub(crate) use enabled::capture;
#[cfg(feature = "opentelemetry")]
use enabled::join;

use crate::Event;

#[cfg(not(feature = "opentelemetry"))]
pub(crate) fn capture(event: Event) -> Event {
    event
}

#[cfg(not(feature = "opentelemetry"))]
fn join(_: &tracing::Span, _: &Event) {}

impl Event {
    /// A span for the consumer's work. With the `opentelemetry` feature it joins the trace in which
    /// the message was enqueued.
    pub fn span(&self) -> tracing::Span {
        let span = tracing::info_span!(
            "outbox.consume",
            otel.kind = "consumer",
            topic = self.topic(),
            event_id = self.id()
        );
        join(&span, self);
        span
    }
}

/// The span of one publish, for a message that belongs to a trace.
pub(crate) fn publish_span(event: &Event) -> Option<tracing::Span> {
    let is_traced = cfg!(feature = "opentelemetry") && event.header("traceparent").is_some();
    is_traced.then(|| {
        let span = tracing::info_span!(
            parent: None,
            "outbox.publish",
            otel.kind = "producer",
            otel.status_code = tracing::field::Empty,
            topic = event.topic(),
            event_id = event.id()
        );
        join(&span, event);
        span
    })
}

#[cfg(feature = "opentelemetry")]
mod enabled {
    use std::collections::HashMap;

    use opentelemetry::Context;
    use opentelemetry::propagation::TextMapPropagator;
    use opentelemetry::trace::TraceContextExt;
    use opentelemetry_sdk::propagation::TraceContextPropagator;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use crate::Event;
    use crate::layer::CloudEvents;

    /// Adds the current context, unless the writer set one.
    pub(crate) fn capture(event: Event) -> Event {
        if event.header("traceparent").is_some() {
            return event;
        }
        let mut context = tracing::Span::current().context();
        if !context.has_active_span() {
            context = Context::current();
        }
        let mut headers = HashMap::new();
        TraceContextPropagator::new().inject_context(&context, &mut headers);
        headers
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .fold(event, |event, (name, value)| event.with_header(name, value))
    }

    pub(crate) fn join(span: &tracing::Span, event: &Event) {
        let read =
            |name| event.header(name).map(str::to_owned).or_else(|| CloudEvents::attribute(event, name));
        let headers: HashMap<_, _> = ["traceparent", "tracestate"]
            .into_iter()
            .filter_map(|name| Some((name.to_owned(), read(name)?)))
            .collect();
        // It fails only when the application exports no traces.
        let _ = span.set_parent(TraceContextPropagator::new().extract(&headers));
    }
}
