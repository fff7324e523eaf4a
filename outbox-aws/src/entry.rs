//! An event as a message of SQS or SNS, which have the same limits.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use txoutbox_core::{Event, PublishError, envelope};

/// The most for one message.
pub const MAX_BYTES: usize = 1 << 20;
/// The value of `outbox-body` for a payload that is not allowed as text.
pub const BASE64: &str = "base64";
/// The same for an empty one.
pub const EMPTY: &str = "empty";
const MAX_ATTRIBUTES: usize = 10;
/// No body may be empty.
const PLACEHOLDER: &str = "-";

#[derive(Clone)]
#[expect(missing_debug_implementations, reason = "it holds a payload")]
#[expect(missing_docs, reason = "the names say it")]
pub struct Entry {
    pub position: usize,
    pub bytes: usize,
    pub body: String,
    /// Each has the type `String`.
    pub attributes: Vec<(String, String)>,
    pub group_id: Option<String>,
    pub deduplication_id: Option<String>,
}

fn is_sendable(text: &str) -> bool {
    !text.is_empty()
        && text.chars().all(|c| matches!(c, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..))
}

fn is_attribute_name(name: &str) -> bool {
    let lower = name.to_ascii_lowercase();
    name.len() <= 256
        && !lower.starts_with("aws.")
        && !lower.starts_with("amazon.")
        && name.split('.').all(|part| !part.is_empty() && part.bytes().all(is_name_byte))
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-')
}

/// The text itself where it is allowed as a group or deduplication id, else its hash.
fn identifier(text: &str) -> String {
    if (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return text.to_owned();
    }
    BASE64_STANDARD.encode(ring::digest::digest(&ring::digest::SHA256, text.as_bytes()))
}

impl Entry {
    /// The FIFO group in which a publisher sends `event`.
    pub fn group_of(event: &Event) -> String {
        identifier(event.key().unwrap_or(event.id()))
    }

    pub(crate) fn new(
        position: usize,
        event: &Event,
        service: &str,
        longest_name: usize,
    ) -> Result<Self, PublishError> {
        let (name, fifo) =
            event.topic().strip_suffix(".fifo").map_or((event.topic(), false), |name| (name, true));
        if name.is_empty() || event.topic().len() > longest_name || !name.bytes().all(is_name_byte) {
            return Err(PublishError::rejected(format!(
                "a name in {service} has 1 to {longest_name} letters, digits, '_' and '-', and maybe .fifo"
            )));
        }
        let payload = event.payload().map_or(&[][..], |payload| payload);
        let (body, encoding) = match str::from_utf8(payload) {
            Ok("") => (PLACEHOLDER.to_owned(), Some(EMPTY)),
            Ok(text) if is_sendable(text) => (text.to_owned(), None),
            _ => (BASE64_STANDARD.encode(payload), Some(BASE64)),
        };
        let fits = |name: &str, value: &str| is_attribute_name(name) && is_sendable(value);
        let attributes = envelope::seal(event, encoding, MAX_ATTRIBUTES, fits);
        let bytes = body.len()
            + attributes.iter().map(|(name, value)| name.len() + "String".len() + value.len()).sum::<usize>();
        if bytes > MAX_BYTES {
            return Err(PublishError::too_large(format!(
                "the message takes {bytes} bytes, over {service}'s limit of {MAX_BYTES}"
            )));
        }
        let group_id = fifo.then(|| Self::group_of(event));
        let deduplication_id = fifo.then(|| identifier(&event.deduplication_id()));
        Ok(Self { position, bytes, body, attributes, group_id, deduplication_id })
    }
}
