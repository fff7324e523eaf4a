//! One trace from the enqueue, through the publish, to the consumer; and the consumer's metric.

use std::sync::{Arc, Mutex};

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tracing::Instrument;
use tracing_subscriber::layer::SubscriberExt;
use txoutbox::memory::{MemoryInbox, MemoryStore};
use txoutbox::{Inbox, Message};

#[derive(Clone, Debug, Default)]
struct Spans(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for Spans {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(batch);
        Ok(())
    }
}

#[tokio::test]
async fn the_publish_and_the_handler_join_the_writers_trace() {
    let (spans, store) = (Spans::default(), MemoryStore::new());
    let provider = SdkTracerProvider::builder().with_simple_exporter(spans.clone()).build();
    let subscriber = tracing_subscriber::registry()
        .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("test")));
    let _guard = tracing::subscriber::set_default(subscriber);

    tracing::info_span!("checkout").in_scope(|| store.enqueue(Message::new("t", "traced"))).unwrap();
    store.enqueue(Message::new("t", "untraced")).unwrap();
    let events = txoutbox_testkit::drain(store).await;
    assert!(events[1].headers().is_empty());
    let inbox = MemoryInbox::<()>::new();
    let handler = async |_: &mut _| tracing::info_span!("handler").in_scope(|| Ok::<_, &str>(()));
    inbox.once("c", events[0].id(), handler).instrument(events[0].span()).await.unwrap();

    let spans = spans.0.lock().unwrap();
    let span =
        |name: &str| spans.iter().find(|span| span.name == name).unwrap_or_else(|| panic!("no {name}"));
    for (child, parent) in
        [("outbox.publish", "checkout"), ("outbox.consume", "checkout"), ("handler", "outbox.consume")]
    {
        assert_eq!(span(child).span_context.trace_id(), span("checkout").span_context.trace_id());
        assert_eq!(span(child).parent_span_id, span(parent).span_context.span_id());
    }
}

#[tokio::test]
async fn the_inbox_counts_duplicates() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let (_guard, inbox) =
        (txoutbox::metrics::set_default_local_recorder(&recorder), MemoryInbox::<()>::new());
    for id in ["1", "2", "1", "1"] {
        inbox.once("c", id, async |_| Ok::<_, &str>(())).await.unwrap();
    }
    assert!(recorder.handle().render().contains("outbox_inbox_duplicates_total 2"));
}
