//! The sizes that a message may have.
//!
//! Enqueue refuses a message past one of them. A row that plain SQL put past one is dead.

use std::collections::BTreeMap;

/// The largest payload: 10 MiB.
pub const PAYLOAD_BYTES: usize = 10 << 20;
/// The longest topic, key, order key, event type, consumer name or inbox event id.
pub const TEXT_BYTES: usize = 255;
/// The most bytes in the names and values of all headers together: 64 KiB.
pub const HEADER_BYTES: usize = 64 << 10;
/// The most headers.
pub const HEADER_COUNT: usize = 1000;

/// Why a message cannot be stored or sent.
type Checked = Result<(), String>;

pub(crate) fn check_text(what: &str, text: &[u8]) -> Checked {
    if text.len() > TEXT_BYTES {
        Err(format!("the {what} is over the limit of {TEXT_BYTES} bytes; shorten or hash it"))
    } else if text.contains(&0) {
        Err(format!("the {what} contains a NUL character; remove it"))
    } else {
        Ok(())
    }
}

/// Checks a topic, a consumer's name or an id. `what` says which, for the error.
pub fn check_name(what: &str, name: &str) -> Result<(), String> {
    if name.is_empty() {
        return Err(format!("the {what} is empty; give one"));
    }
    check_text(what, name.as_bytes())
}

/// Checks a payload by its length, for a store that must not load one that is too large.
pub fn check_payload(bytes: usize) -> Result<(), String> {
    if bytes > PAYLOAD_BYTES {
        return Err(format!(
            "the payload has {bytes} bytes, over the limit of {PAYLOAD_BYTES} (10 MiB); \
             store it elsewhere and send a reference"
        ));
    }
    Ok(())
}

pub(crate) fn check_headers(headers: &BTreeMap<String, String>) -> Checked {
    let bytes: usize = headers.iter().map(|(name, value)| name.len() + value.len()).sum();
    if headers.len() > HEADER_COUNT || bytes > HEADER_BYTES {
        Err(too_many_headers())
    } else if headers.iter().any(|(name, value)| name.contains('\0') || value.contains('\0')) {
        Err("a header contains a NUL character; remove it".to_owned())
    } else {
        Ok(())
    }
}

/// The reason to give for headers that a store found too large to load.
pub fn too_many_headers() -> String {
    format!(
        "the headers are over the limit of {HEADER_BYTES} bytes or {HEADER_COUNT} entries; \
         move the data to the payload"
    )
}
