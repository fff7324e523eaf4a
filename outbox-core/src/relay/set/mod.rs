//! Many outboxes in one process.

mod member;
mod relay_set;

pub use self::relay_set::RelaySet;
