//! What a database library must do to serve as a driver. It runs statements, and writes none.

#[cfg(feature = "diesel-async")]
pub mod diesel_async;
pub mod ending;
#[cfg(feature = "sea-orm")]
pub mod sea_orm;
#[cfg(feature = "sqlx")]
pub mod sqlx;

use std::time::Duration;

use async_trait::async_trait;
use txoutbox_core::{Error, ErrorKind, Result};

use crate::record::Record;
use crate::statement::Statement;

/// A transaction that the caller has open. Enqueue needs this.
///
/// Services use it as a bound. Its methods, like those of [`Begin`] and [`Pool`], are for drivers and adapters.
#[async_trait]
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a transaction on `{D}`",
    note = "pass the transaction that does the business write, not a pool; each driver has its own feature"
)]
pub trait Transaction<D>: Send {
    /// Runs a statement, and returns how many rows it matched. It fails with
    /// [`outside_transaction`] if no transaction is open.
    async fn run(&mut self, statement: Statement) -> Result<u64>;

    /// Like [`run`](Self::run), for a statement that cannot be prepared.
    async fn run_unprepared(&mut self, sql: &str) -> Result<()> {
        self.run(Statement { sql: sql.to_owned(), params: None, recurs: false }).await.map(drop)
    }

    /// The same, for one that is empty in a database that does not need it.
    async fn run_if_any(&mut self, sql: &str) -> Result<()> {
        if sql.is_empty() { Ok(()) } else { self.run_unprepared(sql).await }
    }
}

/// A pool that begins transactions. The inbox needs this.
#[async_trait]
pub trait Begin<D>: Send + Sync {
    /// Dropping it rolls it back.
    type Transaction: Transaction<D>;

    /// Begins a transaction that will write. If this is cancelled, no connection may return to the
    /// pool inside a transaction.
    async fn begin_writing(&self) -> Result<Self::Transaction>;

    /// Commits it.
    async fn commit(transaction: Self::Transaction) -> Result<()>;

    /// Rolls it back. Some drivers close the connection of one that is only dropped.
    async fn roll_back(transaction: Self::Transaction);

    /// The most connections that it opens.
    fn size(&self) -> Option<usize>;
}

/// A pool that runs single statements, each in a transaction of its own. The store and the
/// migrations need this.
///
/// A connection whose statement failed or was cancelled is closed. It may be stalled, inside a
/// transaction, or attached to a server that has become read-only.
#[async_trait]
pub trait Pool<D>: Send + Sync + 'static {
    /// Runs a query whose columns are integers, text and bytes.
    async fn query(&self, sql: &str) -> Result<Vec<Record>>;

    /// The same without the dialect's settings, which an engine that only speaks its protocol may refuse.
    async fn query_as_it_is(&self, sql: &str) -> Result<Vec<Record>> {
        self.query(sql).await
    }

    /// Runs statements that return nothing.
    async fn execute(&self, sql: &str) -> Result<()> {
        self.change(sql).await.map(drop)
    }

    /// Runs one statement, and returns how many rows it changed.
    async fn change(&self, sql: &str) -> Result<u64>;

    /// Runs a script, which is atomic where the database has transactional DDL.
    async fn script(&self, sql: &str) -> Result<()> {
        self.execute(sql).await
    }
}

/// A pool's connection, even if the server allows fewer than the pool would open. `get` may try to open
/// one, `idle` takes only one that has come back, and `has_others` says whether any can.
pub async fn within_the_limit<C, F: Future<Output = Option<C>>>(
    get: impl Future<Output = Result<C>>,
    idle: impl Fn() -> F,
    has_others: impl Fn() -> bool,
) -> Result<C> {
    const LOOK: Duration = Duration::from_millis(10);
    /// Time for an ordinary login, which is not worth interrupting.
    const HEAD_START: Duration = Duration::from_millis(100);
    const PATIENCE: Duration = Duration::from_secs(3);
    let returned = async |first_look| {
        tokio::time::sleep(first_look).await;
        loop {
            match idle().await {
                Some(connection) => return connection,
                None => tokio::time::sleep(LOOK).await,
            }
        }
    };
    let error = tokio::select! {
        biased;
        got = get => match got {
            Err(error) if error.kind() == ErrorKind::Unavailable && has_others() => error,
            got => return got,
        },
        connection = returned(HEAD_START) => return Ok(connection),
    };
    tokio::time::timeout(PATIENCE, returned(Duration::ZERO)).await.map_err(|_| error)
}

/// The error for a connection that has no transaction open.
pub fn outside_transaction() -> Error {
    let message =
        "the connection is not in a transaction; begin one, so that the message commits with your write";
    Error::new(ErrorKind::InvalidInput, message)
}
