use std::fmt;
use std::sync::Arc;

use sha2::{Digest, Sha256};

/// The key that orders a row, compared as bytes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(Arc<[u8]>);

impl Key {
    /// A key of these bytes.
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes.as_ref().into())
    }

    /// The key's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The number under which its [tail](crate::store::Tails) is kept, which is the same in every release.
    pub fn tail_hash(&self) -> i64 {
        Sha256::digest(&self.0).first_chunk().map_or(0, |&bytes| i64::from_be_bytes(bytes))
    }
}

// Keys often name a person.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({} bytes)", self.0.len())
    }
}
