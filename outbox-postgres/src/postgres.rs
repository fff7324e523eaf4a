//! The database as a type, and the names of what is generic over it.

use txoutbox_sql::{Outbox, SqlInbox, SqlStore};

/// PostgreSQL's SQL.
#[derive(Clone, Copy, Debug, Default)]
pub struct Postgres;

/// An outbox table in PostgreSQL.
pub type PgOutbox = Outbox<Postgres>;
/// What [`PgOutbox::store`] returns.
pub type PgStore = SqlStore<Postgres>;
/// What [`PgOutbox::inbox`] returns, for a pool of type `P`.
pub type PgInbox<P> = SqlInbox<Postgres, P>;
/// What a handler gets from a sqlx pool.
#[cfg(feature = "sqlx")]
pub type PgTx = txoutbox_sql::OwnedTransaction<sqlx::Postgres>;
