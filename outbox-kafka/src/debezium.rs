use std::fmt::Write;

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
        // A NULL payload becomes JSON's null, and not a tombstone, as it does with Debezium.
        let wrap = |schema: &str, text: Option<&str>| match self {
            Self::JsonWithSchemas => format!(r#"{{"schema":{schema},"payload":{}}}"#, json(text)),
            _ => json(text),
        };
        if let Some(key) = event.key() {
            converted = converted.with_key(wrap(KEY_SCHEMA, Some(key)));
        }
        let text = event.payload().map(|payload| str::from_utf8(payload)).transpose();
        let text =
            text.map_err(|_| PublishError::rejected("the JSON converter needs a payload of UTF-8 text"))?;
        Ok(converted.with_payload(wrap(VALUE_SCHEMA, text)))
    }
}

/// A JSON string exactly as Jackson writes it, since a key's bytes choose its partition.
fn json(text: Option<&str>) -> String {
    let Some(text) = text else { return "null".to_owned() };
    let mut json = String::from('"');
    for character in text.chars() {
        let _ = match character {
            '"' | '\\' | '\t' | '\n' | '\r' => write!(json, "{}", character.escape_default()),
            '\u{8}' => json.write_str(r"\b"),
            '\u{c}' => json.write_str(r"\f"),
            ' '..='\u{ffff}' => json.write_char(character),
            _ => {
                character.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(json, r"\u{unit:04X}"))
            }
        };
    }
    json + "\""
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_are_jacksons() {
        assert_eq!(super::json(Some("é😀/\"\\\n\u{8}\u{1f}")), r#""é\uD83D\uDE00/\"\\\n\b\u001F""#);
    }
}
