//! Exports the spans of publishes and deliveries by OTLP, if the `OTEL_*` variables ask for that.

use std::time::Duration;

use anyhow::{Result, ensure};
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::{Layer, Registry};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Export(SdkTracerProvider);

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_lowercase()).filter(|value| !value.is_empty())
}

fn of_traces(setting: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{setting}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{setting}")))
}

impl Export {
    pub(crate) fn from_env() -> Result<Option<Self>> {
        let exporter = variable("OTEL_TRACES_EXPORTER").or(of_traces("ENDPOINT").map(|_| "otlp".to_owned()));
        if exporter.as_ref().is_none_or(|name| name == "none")
            || variable("OTEL_SDK_DISABLED").is_some_and(|off| off == "true")
        {
            return Ok(None);
        }
        ensure!(exporter.is_some_and(|name| name == "otlp"), "OTEL_TRACES_EXPORTER must be otlp or none");
        ensure!(
            of_traces("PROTOCOL").is_none_or(|protocol| protocol == "http/protobuf"),
            "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, which a collector takes on port 4318"
        );
        let authorities = ["OTEL_EXPORTER_OTLP_TRACES_CERTIFICATE", "OTEL_EXPORTER_OTLP_CERTIFICATE"]
            .into_iter()
            .find_map(std::env::var_os);
        let tls = txoutbox_tls::Tls {
            authorities: authorities.map(std::fs::read_to_string).transpose()?,
            ..Default::default()
        };
        let client = reqwest::blocking::Client::builder()
            .timeout(REQUEST_TIMEOUT)
            .tls_backend_preconfigured(tls.config()?);
        let exporter = SpanExporter::builder().with_http().with_http_client(client.build()?).build()?;
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES")
                .is_some_and(|attributes| attributes.contains("service.name"));
        let resource =
            if is_named { Resource::builder() } else { Resource::builder().with_service_name("outbox") };
        Ok(Some(Self(
            SdkTracerProvider::builder()
                .with_resource(resource.build())
                .with_batch_exporter(exporter)
                .build(),
        )))
    }

    /// The other spans last as long as the process.
    pub(crate) fn layer(&self) -> impl Layer<Registry> + use<> {
        let is_a_messages =
            |about: &tracing::Metadata<'_>| matches!(about.name(), "outbox.publish" | "outbox.consume");
        tracing_opentelemetry::layer()
            .with_tracer(self.0.tracer("txoutbox"))
            .with_filter(filter_fn(is_a_messages))
    }

    pub(crate) fn finish(self) {
        if let Err(error) = self.0.shutdown_with_timeout(FLUSH_TIMEOUT) {
            tracing::warn!(%error, "the last spans were not exported");
        }
    }
}
