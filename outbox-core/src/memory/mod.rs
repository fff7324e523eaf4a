//! Adapters that keep everything in memory, for tests and examples. Clones share their contents.

mod broker;
mod inbox;
mod publisher;
mod received;
mod store;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::broker::{MemoryBroker, MemorySource};
pub use self::inbox::{MemoryInbox, MemoryTransaction};
pub use self::publisher::MemoryPublisher;
pub use self::received::MemoryReceived;
pub use self::store::{MemoryStore, Uncommitted};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
