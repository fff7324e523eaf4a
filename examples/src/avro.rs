//! A layer that turns JSON payloads into Avro, with the schema that a registry has for their topic.

use schema_registry_converter::async_impl::avro::AvroEncoder;
use schema_registry_converter::async_impl::schema_registry::SrSettings;
use schema_registry_converter::schema_registry_common::SubjectNameStrategy;
use serde::de::DeserializeOwned;
use txoutbox::publisher::FailureClass;
use txoutbox::{Event, Layer, PublishError, async_trait};

/// Encodes payloads that are the JSON of `T`.
#[derive(Debug)]
pub struct Avro<T>(AvroEncoder, std::marker::PhantomData<fn() -> T>);

impl<T> Avro<T> {
    /// It does not wait for the registry.
    pub fn new(registry: SrSettings) -> Self {
        Self(AvroEncoder::new(registry), std::marker::PhantomData)
    }
}

#[async_trait]
impl<T: DeserializeOwned + serde::Serialize + Send> Layer for Avro<T> {
    async fn apply(&self, event: Event) -> Result<Option<Event>, PublishError> {
        let value: T = event.json().map_err(PublishError::rejected)?;
        let subject = SubjectNameStrategy::TopicNameStrategy(event.topic().to_owned(), false);
        match self.0.encode_struct(value, &subject).await {
            Ok(bytes) => Ok(Some(event.with_payload(bytes).without_header("content-type"))),
            Err(error) => {
                // The crate would remember the error, though someone may yet register the schema.
                self.0.remove_errors_from_cache();
                // It calls only 502 and 503 retriable, and gives other statuses only in its text.
                let is_refused = error.error.contains("failed with status") && !error.error.contains("404");
                let class = if error.retriable || is_refused {
                    FailureClass::Unavailable
                } else {
                    FailureClass::Failed
                };
                // The error's cause may quote the payload, so only its summary is kept.
                Err(PublishError::new(class, error.error))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use axum::http::StatusCode;
    use txoutbox::memory::{MemoryPublisher, MemoryStore};
    use txoutbox::{Layered, Message, Relay};

    use super::*;

    #[derive(serde::Serialize, serde::Deserialize)]
    struct Paid {
        cents: i64,
    }

    #[tokio::test]
    async fn a_registrys_outage_kills_nothing() {
        // The other crates build reqwest with no provider of its own.
        let tls = txoutbox_tls::Tls::default().config().unwrap();
        (**tls.crypto_provider()).clone().install_default().unwrap();
        let schema = r#"{"type": "record", "name": "Paid", "fields": [{"name": "cents", "type": "long"}]}"#;
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let asked = Arc::new(AtomicU32::new(0));
        let registry =
            SrSettings::new_builder(format!("http://{}", listener.local_addr().unwrap())).no_proxy().build();
        let answer = async move || match asked.fetch_add(1, Relaxed) {
            0 => (StatusCode::BAD_GATEWAY, "<html>".to_owned()),
            1 => (
                StatusCode::INTERNAL_SERVER_ERROR,
                r#"{"error_code": 50001, "message": "the store is down"}"#.to_owned(),
            ),
            _ => (
                StatusCode::OK,
                serde_json::json!({"id": 7, "version": 1, "subject": "orders-value", "schema": schema})
                    .to_string(),
            ),
        };
        let router =
            axum::Router::new().route("/subjects/orders-value/versions/latest", axum::routing::get(answer));
        tokio::spawn(async { axum::serve(listener, router).await });

        let store = MemoryStore::new();
        let broker = MemoryPublisher::new();
        store.enqueue(Message::json("orders", &Paid { cents: 3 }).unwrap()).unwrap();
        let relay =
            Relay::new(store, Layered::new(broker.clone()).layer(Avro::<Paid>::new(registry.unwrap())));
        relay.max_attempts(1).drain().await.unwrap();
        assert_eq!(broker.events()[0].payload().unwrap()[..], [0, 0, 0, 0, 7, 6]);
    }
}
