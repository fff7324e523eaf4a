#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod admin;
mod adopt;
mod after_publish;
mod cancel;
mod doctor;
mod early;
mod enqueue;
mod fleet;
mod inbox;
mod names;
mod outbox;
mod received;
mod rehearsal;
mod store;
mod table;
mod tails;
mod version;
mod written;

// What adapters are built on.
pub mod database;
pub mod diagnosis;
pub mod dialect;
pub mod drivers;
pub mod error_table;
pub mod finding;
pub mod operations;
pub mod owner;
pub mod reader;
pub mod record;
pub mod schema;
pub mod statement;

pub use adopt::Adoptable;
pub use after_publish::AfterPublish;
pub use cancel::Cancellation;
pub use dialect::Dialect;
#[cfg(feature = "diesel-async")]
pub use drivers::diesel_async::DieselTransaction;
#[cfg(feature = "sqlx")]
pub use drivers::sqlx::OwnedTransaction;
pub use drivers::{Begin, Pool, Transaction};
pub use finding::{Finding, Severity};
pub use fleet::Fleet;
pub use inbox::SqlInbox;
pub use outbox::Outbox;
pub use received::SqlReceived;
pub use store::SqlStore;
pub use table::Table;
