//! One trace from the enqueue, through the publish, to the consumer; and the consumer's metric.

use std::sync::{Arc, Mutex};

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tracing::Instrument;
use tracing_subscriber::layer::SubscriberExt;
use txoutbox::memory::{MemoryBroker, MemoryInbox, MemoryStore, MemoryTransaction};
use txoutbox::{Event, Inbox, Message};

#[derive(Clone, Debug, Default)]
struct Spans(Arc<Mutex<Vec<SpanData>>>);

impl Spans {
    fn record(&self) -> tracing::subscriber::DefaultGuard {
        let provider = SdkTracerProvider::builder().with_simple_exporter(self.clone()).build();
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
        tracing::subscriber::set_default(tracing_subscriber::registry().with(layer))
    }
}

impl SpanExporter for Spans {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(batch);
        Ok(())
    }
}

#[tokio::test]
async fn the_publish_and_the_handler_join_the_writers_trace() {
    let spans = Spans::default();
    let store = MemoryStore::new();
    let _guard = spans.record();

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
async fn a_consumers_handler_joins_the_writers_trace_even_in_a_batch() {
    let spans = Spans::default();
    let _guard = spans.record();
    let mut events = Vec::new();
    for _ in 0..2 {
        let store = MemoryStore::new();
        tracing::info_span!("checkout").in_scope(|| store.enqueue(Message::new("t", ""))).unwrap();
        events.extend(txoutbox_testkit::drain(store).await);
    }
    let consumer = MemoryInbox::<()>::new().consumer("c").from(MemoryBroker::from_iter(events).source());
    let handler = async |_: &mut MemoryTransaction<()>, _: Event| {
        tracing::info_span!("handler").in_scope(|| anyhow::Ok(()))
    };
    assert!(consumer.batch(2).on(handler).run_until_empty(std::future::pending()).await.unwrap());

    let spans = spans.0.lock().unwrap();
    let traces = |name| {
        Vec::from_iter(spans.iter().filter(|span| span.name == name).map(|span| span.span_context.trace_id()))
    };
    assert_eq!(traces("checkout").len(), 2);
    assert_eq!(traces("handler"), traces("checkout"));
}

#[tokio::test]
async fn a_consumer_counts_and_logs_the_types_that_it_has_no_handler_for() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Known;
    impl txoutbox::Kind for Known {
        const TOPIC: &str = "t";
        const TYPE: &str = "Known";
        fn key(&self) -> Option<String> {
            None
        }
    }
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _guard = txoutbox::metrics::set_default_local_recorder(&recorder);
    let log = tempfile::NamedTempFile::new().unwrap();
    let _logging = tracing::subscriber::set_default(
        tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish(),
    );
    let consumer = MemoryInbox::<()>::new()
        .consumer("c")
        .on(async |_: &mut MemoryTransaction<()>, _: Known| anyhow::Ok(()));
    let messages = [Message::of(&Known).unwrap(), Message::new("t", "").event_type("Other")];
    let broker =
        txoutbox::memory::MemoryBroker::from_iter(messages.map(|message| message.into_row().unwrap().event));
    consumer.from(broker.source()).drain().await.unwrap();
    let metrics = recorder.handle().render();
    let line = metrics.lines().find(|line| line.starts_with("outbox_unhandled_total")).unwrap();
    assert!(line.contains(r#"consumer="c""#) && line.ends_with(" 1"), "{line}");
    let log = std::fs::read_to_string(log).unwrap();
    assert!(log.lines().any(|line| line.contains("no handler takes") && line.contains("Other")), "{log}");
}

#[tokio::test]
async fn the_inbox_counts_duplicates() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _guard = txoutbox::metrics::set_default_local_recorder(&recorder);
    let inbox = MemoryInbox::<()>::new();
    for id in ["1", "2", "1", "1"] {
        inbox.once("c", id, async |_| Ok::<_, &str>(())).await.unwrap();
    }
    assert!(recorder.handle().render().contains("outbox_inbox_duplicates_total 2"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_command_exports_spans_by_otlp() {
    use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest as Request;

    use crate::support::{Db, Kind, Process, outbox, serve};

    let db = Db::new(Kind::Sqlite).await;
    let received = Arc::new(Mutex::new(Vec::new()));
    let shared = Arc::clone(&received);
    let collect = async move |headers: axum::http::HeaderMap, body: txoutbox::Bytes| {
        assert_eq!(headers["x-team"], "shop");
        shared.lock().unwrap().extend(<Request as prost::Message>::decode(body).unwrap().resource_spans);
    };
    let collector = serve(axum::Router::new().route("/v1/traces", axum::routing::post(collect))).await;
    let parent = "00-000102030405060708090a0b0c0d0e0f-0101010101010101-01";
    let relay = async |protocol| {
        db.enqueue([Message::new("orders", "a secret").header("traceparent", parent), Message::new("t", "")])
            .await;
        let variables = [
            ("DATABASE_URL", &*db.url),
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &collector),
            ("OTEL_EXPORTER_OTLP_HEADERS", "x-team=shop"),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_SERVICE_NAME", "shop-relay"),
        ];
        Process::spawn(outbox("relay --publish stdout: --until-empty").envs(variables)).wait().await
    };
    let refused = relay("grpc").await;
    assert!(refused.stderr.contains("must be http/protobuf") && refused.ok().lines().count() == 2);
    relay("http/protobuf").await.ok();
    crate::support::eventually("the spans have arrived", async || !received.lock().unwrap().is_empty()).await;

    db.receive("c", [txoutbox::Event::new("1", "orders").with_header("ce-traceparent", parent)]).await;
    db.receive("c", [txoutbox::Event::new("2", "orders").with_header("traceparent", parent)]).await;
    let mut consume = outbox("consume --consumer c --publish stdout: --until-empty");
    consume.env("DATABASE_URL", &db.url).env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector);
    Process::spawn(consume.env("OTEL_EXPORTER_OTLP_HEADERS", "x-team=shop")).wait().await.ok();
    crate::support::eventually("its span has too", async || received.lock().unwrap().len() > 1).await;

    let received = received.lock().unwrap();
    let spans =
        Vec::from_iter(received.iter().flat_map(|all| &all.scope_spans).flat_map(|scope| &scope.spans));
    let [span, first, second] = spans[..] else { panic!("{spans:?}") };
    for handled in [first, second] {
        assert_eq!((&*handled.name, &handled.trace_id), ("outbox.consume", &span.trace_id));
    }
    assert_eq!(
        (&*span.name, &span.trace_id, &span.parent_span_id),
        ("outbox.publish", &Vec::from_iter(0..16), &vec![1; 8])
    );
    assert!(format!("{span:?}").contains(r#"StringValue("orders")"#));
    assert!(format!("{received:?}").contains("shop-relay") && !format!("{received:?}").contains("secret"));
}
