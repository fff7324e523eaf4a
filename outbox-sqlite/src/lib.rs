#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod dialect;
#[cfg(feature = "sqlx")]
mod driver;
mod errors;

pub use dialect::Sqlite;
#[cfg(feature = "sqlx")]
pub use driver::connect_options;
#[cfg(feature = "sea-orm")]
pub use sea_orm;
#[cfg(feature = "sqlx")]
pub use sqlx;
#[cfg(feature = "sqlx")]
pub use txoutbox_sql::OwnedTransaction;
#[doc(inline)]
pub use txoutbox_sql::{
    AfterPublish, Begin, Cancellation, Dialect, Finding, Fleet, Outbox, Pool, Severity, SqlInbox,
    SqlReceived, SqlStore, Table, Transaction,
};

/// An outbox table in SQLite.
pub type SqliteOutbox = Outbox<Sqlite>;
/// What [`SqliteOutbox::store`] returns.
pub type SqliteStore = SqlStore<Sqlite>;
/// What [`SqliteOutbox::inbox`] returns, for a pool of type `P`.
pub type SqliteInbox<P> = SqlInbox<Sqlite, P>;
/// What a handler gets from a sqlx pool.
#[cfg(feature = "sqlx")]
pub type SqliteTx = OwnedTransaction<sqlx::Sqlite>;
