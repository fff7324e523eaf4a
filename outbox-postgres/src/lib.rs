#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod array;
mod arrivals;
mod backend;
mod binary;
#[cfg(feature = "cdc")]
mod cdc;
#[cfg(feature = "cdc")]
mod connect;
mod dialect;
mod discard;
mod drivers;
mod engine;
mod floor;
mod notify;
mod sequence;
mod slot_status;

#[cfg(feature = "cdc")]
pub use cdc::{CdcStore, create_slot, remove_slot};
#[cfg(feature = "cdc")]
#[doc(hidden)]
pub use connect::Target;
#[cfg(all(feature = "cdc", feature = "tokio-postgres"))]
pub use connect::{pool, rotating_pool};
#[cfg(feature = "tokio-postgres")]
pub use deadpool_postgres;
pub use dialect::Postgres;
#[cfg(feature = "diesel-async")]
pub use diesel_async;
#[cfg(feature = "tokio-postgres")]
pub use drivers::tokio_postgres::PooledTransaction;
pub use notify::set_notify;
#[cfg(feature = "sqlx")]
pub use notify::wake_on_notify;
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
    Adoption, AdoptionPlan, AfterPublish, Begin, Cancellation, Field, Finding, Fleet, Outbox, Pool, Severity,
    Shape, SqlInbox, SqlReceived, SqlStore, Table, Transaction,
};

/// An outbox table in PostgreSQL.
pub type PgOutbox = Outbox<Postgres>;
/// What [`PgOutbox::store`] returns.
pub type PgStore = SqlStore<Postgres>;
/// What [`PgOutbox::inbox`] returns, for a pool of type `P`.
pub type PgInbox<P> = SqlInbox<Postgres, P>;
/// What a handler gets from a sqlx pool.
#[cfg(feature = "sqlx")]
pub type PgTx = OwnedTransaction<sqlx::Postgres>;
