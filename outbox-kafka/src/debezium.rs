use serde_json::json;
use txoutbox_core::{Event, PublishError};

/// The Kafka Connect converter whose output a topic's consumers expect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Converter {
    /// `StringConverter`: the key and the payload as they are.
    #[default]
    String,
    /// `JsonConverter` with `schemas.enable=false`: each as a JSON string.
    Json,
    /// `JsonConverter` with `schemas.enable=true`, which is Kafka Connect's default.
    JsonWithSchemas,
}

const KEY_SCHEMA: &str = r#"{"type":"string","optional":false}"#;
const VALUE_SCHEMA: &str = r#"{"type":"string","optional":true,"name":"io.debezium.data.Json","version":1}"#;

impl Converter {
    pub(crate) fn convert(self, event: &Event) -> Result<Event, PublishError> {
        let mut converted = event.clone();
        if event.header("id").is_none() {
            converted = converted.with_header("id", event.id());
        }
        if self == Self::String {
            return Ok(converted);
        }
        let wrap = |schema: &str, text: Option<&str>| match self {
            Self::JsonWithSchemas => Some(format!(r#"{{"schema":{schema},"payload":{}}}"#, json!(text))),
            _ => Some(json!(text).to_string()),
        };
        if let Some(key) = event.key().and_then(|key| wrap(KEY_SCHEMA, Some(key))) {
            converted = converted.with_key(key);
        }
        let text = event.payload().map(|payload| str::from_utf8(payload)).transpose();
        let text =
            text.map_err(|_| PublishError::rejected("the JSON converter needs a payload of UTF-8 text"))?;
        Ok(match wrap(VALUE_SCHEMA, text) {
            Some(value) => converted.with_payload(value),
            None => converted,
        })
    }
}
