//! Compares what an outbox has published with what a consumer has.

mod contract;
mod coverage;
mod run;
mod summary;

pub use self::contract::{Written, WrittenEvent};
pub use self::run::Reconciliation;
pub use self::summary::{NotCovered, Summary};
