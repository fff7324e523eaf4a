//! No input may panic the parsers, or make them yield more than they were given.

#![no_main]

#[path = "../../outbox-postgres/src/connect/frames.rs"]
mod frames;
#[path = "../src/pgoutput.rs"]
mod pgoutput;

use frames::{Frame, Frames};
use pgoutput::{Message, Value, parse};

fn frames_of(data: &[u8], chunk_size: usize) -> Vec<Frame> {
    let mut frames = Frames::<40>::default();
    let mut read = Vec::new();
    for chunk in data.chunks(chunk_size) {
        frames.incoming.extend(chunk);
        read.extend(std::iter::from_fn(|| frames.pop()));
    }
    read
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    assert!(frames_of(data, 1) == frames_of(data, usize::MAX), "frames do not depend on how the bytes arrive");
    let length = |value: &Value<'_>| if let Value::Text(bytes) | Value::Binary(bytes) = value { bytes.len() } else { 0 };
    let yielded: usize = match parse(data) {
        Some(Message::Insert { values, .. }) => values.iter().map(|value| 1 + length(value)).sum(),
        Some(Message::Relation { columns, .. }) => columns.iter().map(|(name, _)| 1 + name.len()).sum(),
        Some(Message::Emitted { prefix, content, .. }) => prefix.len() + content.len(),
        _ => 0,
    };
    assert!(yielded <= data.len());
});
