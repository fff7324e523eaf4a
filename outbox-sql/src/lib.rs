#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod admin;
mod doctor;
mod enqueue;
mod inbox;
mod list;
mod outbox;
mod schema;
mod store;
mod table;

// The hidden modules serve only our own adapters, which are released together with this crate.
#[doc(hidden)]
pub mod adopt;
#[doc(hidden)]
pub mod dialect;
#[doc(hidden)]
pub mod drivers;

#[doc(inline)]
pub use adopt::{Adoption, Field, Shape};
pub use doctor::{Finding, Severity};
#[cfg(feature = "diesel-async")]
#[doc(inline)]
pub use drivers::diesel_async::DieselTransaction;
#[cfg(feature = "sqlx")]
#[doc(inline)]
pub use drivers::sqlx::OwnedTransaction;
#[doc(inline)]
pub use drivers::{Begin, Pool, Transaction};
pub use inbox::SqlInbox;
pub use outbox::Outbox;
pub use store::{AfterPublish, SqlStore};
pub use table::Table;

/// What change data capture shares with polling.
#[doc(hidden)]
pub mod internals {
    pub use crate::adopt::rows::copy_waiting_rows;
    pub use crate::store::load::{id_and_stamp, parse_headers, row_id};
}
