#![doc = include_str!("../README.md")]

mod database;
mod decoder;
mod emitted;
mod error;
mod history;
mod ids;
mod layout;
mod logged;
mod pgoutput;
mod reader;
mod session;
mod signatures;
mod slot;
mod snapshot;
mod source;
mod standbys;
mod store;
mod table;
mod unsettled;

pub use slot::{create_slot, remove_slot};
pub use store::CdcStore;
// The fuzzer has `frames` and `pgoutput` side by side too.
use txoutbox_postgres::internal::frames;
