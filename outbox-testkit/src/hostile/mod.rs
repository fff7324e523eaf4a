//! The suite of what ordinary life does to a source.

mod broker;
mod cases;
mod database;
mod run;

pub use self::broker::{Case, HostileBroker, RawMessage};
pub use self::cases::check_hostile_source;
