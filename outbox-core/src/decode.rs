//! Reading JSON payloads, with errors that name the field and never a value. Errors are stored and logged.

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::error::Category;
use serde_path_to_error::{Segment, Track};

use crate::{Error, Event, Result};

/// No struct has a field of this name, and it sorts first.
const PROBE: &str = "\u{1}";

/// A way to read a `T`.
pub(crate) trait Decode<T> {
    fn decode(&self, json: &[u8], track: &mut Track) -> serde_json::Result<T>;

    fn decode_quickly(&self, json: &[u8]) -> serde_json::Result<T> {
        self.decode(json, &mut Track::new())
    }

    /// How many segments of an error's path lie outside the payload.
    fn depth(&self) -> usize {
        0
    }
}

/// The payload is all of the value.
pub(crate) struct Whole;

impl<T: DeserializeOwned> Decode<T> for Whole {
    fn decode(&self, json: &[u8], track: &mut Track) -> serde_json::Result<T> {
        let mut reader = serde_json::Deserializer::from_slice(json);
        T::deserialize(serde_path_to_error::Deserializer::new(&mut reader, track))
    }

    fn decode_quickly(&self, json: &[u8]) -> serde_json::Result<T> {
        serde_json::from_slice(json)
    }
}

pub(crate) fn payload(event: &Event) -> Result<&[u8]> {
    event.payload().map(|payload| &payload[..]).ok_or_else(|| Error::invalid("the event is a tombstone"))
}

pub(crate) fn read<T>(event: &Event, way: &impl Decode<T>) -> Result<T> {
    let json = payload(event)?;
    way.decode_quickly(json).map_err(|cause| {
        let value = serde_json::from_slice(json).ok();
        match value.and_then(|value| locate(&value, way)) {
            Some((path, cause)) if !path.is_empty() => {
                mismatch::<T>(&format!("at `{path}`, {}", describe(&cause)))
            }
            _ => unreadable::<T>(&cause),
        }
    })
}

pub(crate) fn unreadable<T>(cause: &serde_json::Error) -> Error {
    mismatch::<T>(&format!("{} at line {}, column {}", describe(cause), cause.line(), cause.column()))
}

fn mismatch<T>(detail: &str) -> Error {
    Error::invalid(format!("the payload is not the JSON of {}: {detail}", std::any::type_name::<T>()))
}

/// The part of serde's message that comes from the type, and not from the payload.
fn describe(cause: &serde_json::Error) -> String {
    let text = cause.to_string();
    let text =
        text.strip_suffix(&format!(" at line {} column {}", cause.line(), cause.column())).unwrap_or(&text);
    if cause.classify() != Category::Data
        || text.starts_with("missing field")
        || text.starts_with("duplicate field")
    {
        return text.to_owned();
    }
    let faults = ["invalid type", "invalid value", "invalid length", "unknown variant", "unknown field"];
    match (faults.iter().find(|fault| text.starts_with(**fault)), text.rsplit_once(", expected ")) {
        (Some(fault), Some((_, expected))) => format!("{fault}, expected {expected}"),
        (Some(fault), None) => (*fault).to_owned(),
        (None, _) => "a value that its type refuses".to_owned(),
    }
}

fn failure<T>(value: &Value, way: &impl Decode<T>) -> Option<(Vec<Segment>, serde_json::Error)> {
    let mut track = Track::new();
    let cause = way.decode(value.to_string().as_bytes(), &mut track).err()?;
    Some((track.path().iter().skip(way.depth()).cloned().collect(), cause))
}

/// Where the payload is wrong. A map's keys are values too, so they are shown as `*`.
fn locate<T>(value: &Value, way: &impl Decode<T>) -> Option<(String, serde_json::Error)> {
    let (segments, cause) = failure(value, way)?;
    let mut path = String::new();
    for (depth, segment) in segments.iter().enumerate() {
        path += &match segment {
            Segment::Seq { index } => format!("[{index}]"),
            Segment::Map { key } if is_a_field(value, &segments[..depth], key, way) => format!(".{key}"),
            Segment::Enum { variant } => format!(".{variant}"),
            _ => ".*".to_owned(),
        };
    }
    Some((path.trim_start_matches('.').to_owned(), cause))
}

/// Serde does not say which keys are fields. But under another key, a map's entry still fails, and a field is not read.
fn is_a_field<T>(value: &Value, parents: &[Segment], key: &str, way: &impl Decode<T>) -> bool {
    let mut probed = value.clone();
    let parent = parents.iter().try_fold(&mut probed, |value, segment| match segment {
        Segment::Seq { index } => value.get_mut(index),
        Segment::Map { key } | Segment::Enum { variant: key } => value.get_mut(key),
        Segment::Unknown => None,
    });
    let Some(object) = parent.and_then(Value::as_object_mut) else { return false };
    let Some(entry) = object.remove(key) else { return false };
    object.insert(PROBE.to_owned(), entry);
    let Some((segments, cause)) = failure(&probed, way) else { return true };
    match segments.get(parents.len()) {
        // A struct that refuses unknown fields lists those that it has.
        Some(Segment::Map { key: failed }) if failed == PROBE => {
            describe(&cause).contains(&format!("`{key}`"))
        }
        Some(Segment::Unknown) => false,
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use serde::Deserialize;

    use super::*;

    #[derive(Debug, Deserialize)]
    #[expect(dead_code)]
    struct Order {
        lines: Vec<Line>,
        #[serde(default)]
        by_name: HashMap<String, Line>,
        #[serde(default)]
        by_number: HashMap<u32, u32>,
        state: Option<State>,
    }

    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    #[expect(dead_code)]
    struct Line {
        cents: u32,
    }

    #[derive(Debug, Deserialize)]
    enum State {
        Paid,
    }

    #[test]
    fn an_error_names_the_field_and_no_value() {
        for (payload, expected) in [
            (r#"{"lines": [{"cents": "secret"}]}"#, "at `lines[0].cents`, invalid type, expected u32"),
            (r#"{"lines": [{}]}"#, "at `lines[0]`, missing field `cents`"),
            (r#"{"lines": [{"secret": 1}]}"#, "at `lines[0].*`, unknown field, expected `cents`"),
            (r#"{"lines": [], "by_name": {"secret": {"cents": -1}}}"#, "at `by_name.*.cents`, invalid value"),
            (r#"{"lines": [], "by_number": {"4711": "secret"}}"#, "at `by_number.*`, invalid type"),
            (
                r#"{"lines": [], "state": "secret, expected secret"}"#,
                "at `state`, unknown variant, expected `Paid`",
            ),
            (r#"{"secret": 1}"#, "missing field `lines` at line 1"),
            (r#"{"lines": secret"#, "expected value at line 1, column 11"),
        ] {
            let error =
                read::<Order>(&Event::new("1", "t").with_payload(payload), &Whole).unwrap_err().to_string();
            assert!(
                error.contains(expected) && !error.contains("secret") && !error.contains("4711"),
                "{error}"
            );
        }
    }
}
