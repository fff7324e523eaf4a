//! Connects as libpq would, for the replication connection and for our own pool.

mod connection;
pub mod frames;
#[cfg(feature = "tokio-postgres")]
mod pool;
mod primary;
mod route;
mod server;
mod servers;
mod settings;
mod socket;
mod target;
mod url;

pub use self::connection::{Connection, Mode};
#[cfg(feature = "tokio-postgres")]
pub use self::pool::{pool, rotating_pool};
pub use self::socket::lost;
pub use self::target::Target;
