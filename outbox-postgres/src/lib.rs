#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod archive;
mod array;
mod arrivals;
mod binary;
#[cfg(feature = "connect")]
mod connect;
mod dialect;
mod discard;
mod drivers;
mod engine;
mod errors;
mod floor;
#[doc(hidden)]
pub mod internal;
mod isolation;
mod notify;
mod postgres;
mod sequence;
mod slot_status;
mod syntax;

#[cfg(feature = "connect")]
pub use connect::Target;
#[cfg(feature = "tokio-postgres")]
pub use connect::{pool, rotating_pool};
#[cfg(feature = "tokio-postgres")]
pub use deadpool_postgres;
#[cfg(feature = "diesel-async")]
pub use diesel_async;
#[cfg(feature = "tokio-postgres")]
pub use drivers::tokio_postgres::PooledTransaction;
pub use notify::set_notify;
#[cfg(feature = "sqlx")]
pub use notify::wake_on_notify;
#[cfg(feature = "sqlx")]
pub use postgres::PgTx;
pub use postgres::{PgInbox, PgOutbox, PgStore, Postgres};
#[cfg(feature = "sea-orm")]
pub use sea_orm;
#[cfg(feature = "sqlx")]
pub use sqlx;
#[cfg(feature = "tokio-postgres")]
pub use tokio_postgres;
#[cfg(feature = "diesel-async")]
pub use txoutbox_sql::DieselTransaction;
#[cfg(feature = "sqlx")]
pub use txoutbox_sql::OwnedTransaction;
#[doc(inline)]
pub use txoutbox_sql::{
    AfterPublish, Begin, Cancellation, Dialect, Finding, Fleet, Outbox, Pool, Severity, SqlInbox,
    SqlReceived, SqlStore, Table, Transaction,
};
