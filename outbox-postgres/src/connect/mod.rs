//! Connects as libpq would, for the replication connection and for the command's pool.

#[cfg(feature = "tokio-postgres")]
mod pool;
mod socket;
mod target;

pub(crate) use self::socket::{Socket, lost};
pub(crate) use self::target::Binding;
pub use self::target::Target;
