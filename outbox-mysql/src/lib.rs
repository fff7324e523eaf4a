#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod adopt;
mod dialect;
mod drivers;

pub use dialect::MySql;
#[cfg(feature = "diesel-async")]
pub use diesel_async;
#[cfg(feature = "sea-orm")]
pub use sea_orm;
#[cfg(feature = "sqlx")]
pub use sqlx;
#[cfg(feature = "diesel-async")]
pub use txoutbox_sql::Lent;
#[cfg(feature = "sqlx")]
pub use txoutbox_sql::OwnedTransaction;
pub use txoutbox_sql::{
    Adoption, AfterPublish, Begin, Field, Finding, Pool, Severity, Shape, Table, Transaction,
};

/// An outbox table in MySQL or MariaDB.
pub type MySqlOutbox = txoutbox_sql::Outbox<MySql>;
/// What [`MySqlOutbox::store`] returns.
pub type MySqlStore = txoutbox_sql::SqlStore<MySql>;
/// What [`MySqlOutbox::inbox`] returns, for a pool of type `P`.
pub type MySqlInbox<P> = txoutbox_sql::SqlInbox<MySql, P>;
