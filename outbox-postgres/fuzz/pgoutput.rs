//! No input may panic the parser, or make it yield more than it was given.

#![no_main]

#[path = "../src/cdc/pgoutput.rs"]
mod pgoutput;

use pgoutput::{Message, parse};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (whole, cut) = (parse(data, false), parse(data, true));
    assert!(whole.is_none() || whole == cut, "a whole message reads the same if it is said to be cut");
    let yielded: usize = match cut {
        Some(Message::Insert { values, .. }) => values.iter().map(|value| 1 + value.map_or(0, <[u8]>::len)).sum(),
        Some(Message::Relation { columns, .. }) => columns.iter().map(|(name, _)| 1 + name.len()).sum(),
        _ => 0,
    };
    assert!(yielded <= data.len());
});
