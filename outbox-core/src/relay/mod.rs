//! The relay: the engine, with a publisher as its sink.

mod builder;
mod links;
mod set;
mod sink;

pub use self::builder::Relay;
pub use self::set::RelaySet;
