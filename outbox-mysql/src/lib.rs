#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod dialect;
mod drivers;
mod errors;
mod settings;
mod vitess;

pub use dialect::MySql;
#[cfg(feature = "diesel-async")]
pub use diesel_async;
#[cfg(feature = "sea-orm")]
pub use sea_orm;
#[cfg(feature = "sqlx")]
pub use sqlx;
#[cfg(feature = "diesel-async")]
pub use txoutbox_sql::DieselTransaction;
#[cfg(feature = "sqlx")]
pub use txoutbox_sql::OwnedTransaction;
#[doc(inline)]
pub use txoutbox_sql::{
    AfterPublish, Begin, Cancellation, Dialect, Finding, Fleet, Outbox, Pool, Severity, SqlInbox,
    SqlReceived, SqlStore, Table, Transaction,
};
pub use vitess::vitess_shards;

/// An outbox table in MySQL or MariaDB.
pub type MySqlOutbox = Outbox<MySql>;
/// What [`MySqlOutbox::store`] returns.
pub type MySqlStore = SqlStore<MySql>;
/// What [`MySqlOutbox::inbox`] returns, for a pool of type `P`.
pub type MySqlInbox<P> = SqlInbox<MySql, P>;
/// What a handler gets from a sqlx pool.
#[cfg(feature = "sqlx")]
pub type MySqlTx = OwnedTransaction<sqlx::MySql>;
