use sha2::{Digest, Sha256};

use crate::Event;

/// What a message was, in few bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    /// A hash of the topic.
    pub topic: i64,
    /// A hash of the type, the key and the payload.
    pub contents: i64,
}

impl Fingerprint {
    pub(super) fn of(event: &Event) -> Self {
        let payload = event.payload().map(|payload| &payload[..]);
        Self {
            topic: hash(&[Some(event.topic().as_bytes())]),
            contents: hash(&[event.event_type().map(str::as_bytes), event.key().map(str::as_bytes), payload]),
        }
    }
}

pub(super) fn hash(parts: &[Option<&[u8]>]) -> i64 {
    let mut digest = Sha256::new();
    for part in parts {
        digest.update(part.map_or(u64::MAX, |part| part.len() as u64).to_be_bytes());
        digest.update(part.unwrap_or_default());
    }
    digest.finalize().first_chunk().copied().map_or(0, i64::from_be_bytes)
}
