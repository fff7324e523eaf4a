#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod admin;
pub mod adopt;
pub mod dialect;
mod doctor;
pub mod drivers;
mod enqueue;
mod inbox;
mod list;
mod outbox;
mod schema;
mod store;
mod table;

pub use doctor::{Finding, Severity};
pub use inbox::SqlInbox;
pub use outbox::Outbox;
pub use store::{AfterPublish, SqlStore};
pub use table::Table;

/// What change data capture shares with polling. It is not part of the stable API.
#[doc(hidden)]
pub mod internals {
    pub use crate::adopt::steps::copy_waiting_rows;
    pub use crate::store::load::{id_and_stamp, parse_headers, row_id};
}
