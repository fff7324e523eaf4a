//! Adapters that keep everything in memory, for tests and examples. Clones share their contents.

mod broker;
mod early;
mod inbox;
mod publisher;
mod received;
mod store;
mod tails;

pub use self::broker::{MemoryBroker, MemorySource};
pub use self::inbox::{MemoryInbox, MemoryTransaction};
pub use self::publisher::MemoryPublisher;
pub use self::received::MemoryReceived;
pub use self::store::{MemoryStore, Uncommitted};
