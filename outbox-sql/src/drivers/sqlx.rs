//! What the sqlx drivers share.

use std::ops::{Deref, DerefMut};

use async_trait::async_trait;
use futures::TryStreamExt;
use sqlx::pool::PoolConnection;
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, Encode, Executor, Row, Type};
use txoutbox_core::{Error, ErrorKind, Result};

use super::{Begin, Param, Record, Statement, Transaction, Value, database_error};
use crate::dialect::Dialect;

/// A dialect that sqlx can drive.
pub trait SqlxDialect: Dialect {
    /// sqlx's name for it.
    type Sqlx: sqlx::Database<Connection: Transaction<Self>>;

    /// Begins a transaction that will write.
    const BEGIN: &str = "BEGIN";

    /// Reads one column.
    fn value(row: &<Self::Sqlx as sqlx::Database>::Row, index: usize) -> sqlx::Result<Value>;
}

/// Classifies an error of sqlx's.
pub fn kind<D: Dialect>(error: &sqlx::Error) -> ErrorKind {
    use sqlx::Error as E;
    match error {
        E::Database(error) if error.is_unique_violation() => ErrorKind::Duplicate,
        E::Database(error) => error.code().map_or(ErrorKind::Other, |code| D::classify(&code)),
        E::Io(error) if error.kind() == std::io::ErrorKind::InvalidData => ErrorKind::Config,
        E::Configuration(_) | E::Tls(_) => ErrorKind::Config,
        E::Io(_) | E::Protocol(_) | E::PoolTimedOut | E::PoolClosed | E::WorkerCrashed => {
            ErrorKind::Unavailable
        }
        _ => ErrorKind::Other,
    }
}

/// Wraps an error of sqlx's.
pub fn error<D: Dialect>(error: sqlx::Error) -> Error {
    database_error(kind::<D>(&error), error)
}

/// Fails unless the connection is in a transaction.
pub fn check_open(connection: &impl sqlx::Connection) -> Result<()> {
    if connection.is_in_transaction() { Ok(()) } else { Err(super::outside_transaction()) }
}

/// The statement as a query.
pub fn query<DB: sqlx::Database>(statement: Statement) -> Query<'static, DB, DB::Arguments>
where
    i64: for<'a> Encode<'a, DB> + Type<DB>,
    Option<String>: for<'a> Encode<'a, DB> + Type<DB>,
    for<'a> Option<&'a [u8]>: Encode<'a, DB> + Type<DB>,
{
    let query = sqlx::query(AssertSqlSafe(statement.sql));
    statement.params.into_iter().fold(query, |query, param| match param {
        Param::Int(value) => query.bind(value),
        Param::Text(value) => query.bind(value),
        Param::Bytes(value) => query.bind(value.as_deref()),
    })
}

/// Runs `sql` as [`Dialect::isolate`] describes, and collects any rows.
pub async fn fetch<'e, D: SqlxDialect>(
    executor: impl Executor<'e, Database = D::Sqlx> + 'e,
    sql: &str,
) -> Result<Vec<Record>> {
    let rows = executor.fetch(sqlx::raw_sql(AssertSqlSafe(D::isolate(sql))));
    let records = rows.and_then(|row| {
        let values: sqlx::Result<_> = (0..row.len()).map(|index| D::value(&row, index)).collect();
        std::future::ready(values.map(Record::new))
    });
    records.try_collect().await.map_err(error::<D>)
}

/// Like [`fetch`], and closes the connection unless it succeeds.
pub async fn fetch_or_close<D: SqlxDialect>(pool: &sqlx::Pool<D::Sqlx>, sql: &str) -> Result<Vec<Record>>
where
    for<'c> &'c mut <D::Sqlx as sqlx::Database>::Connection: Executor<'c, Database = D::Sqlx>,
{
    struct CloseOnDrop<DB: sqlx::Database>(Option<PoolConnection<DB>>);
    impl<DB: sqlx::Database> Drop for CloseOnDrop<DB> {
        fn drop(&mut self) {
            drop(self.0.take().map(PoolConnection::detach));
        }
    }

    let mut guard = CloseOnDrop(None);
    let connection = guard.0.insert(pool.acquire().await.map_err(error::<D>)?);
    let records = fetch::<D>(&mut **connection, sql).await?;
    guard.0 = None;
    Ok(records)
}

/// An inbox handler's transaction. Like sqlx's own, `&mut **tx` is its connection.
///
/// With sqlx's type, which has a lifetime, the compiler cannot prove that a handler is `Send`.
#[derive(Debug)]
pub struct OwnedTransaction<DB: sqlx::Database>(sqlx::Transaction<'static, DB>);

impl<DB: sqlx::Database> Deref for OwnedTransaction<DB> {
    type Target = DB::Connection;
    fn deref(&self) -> &DB::Connection {
        &self.0
    }
}

impl<DB: sqlx::Database> DerefMut for OwnedTransaction<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        &mut self.0
    }
}

macro_rules! forward {
    ($($transaction:ty),*) => {$(
        #[async_trait]
        impl<D: SqlxDialect> Transaction<D> for $transaction {
            async fn run(&mut self, statement: Statement) -> Result<u64> {
                (**self).run(statement).await
            }

            async fn run_unprepared(&mut self, sql: &str) -> Result<()> {
                (**self).run_unprepared(sql).await
            }
        }
    )*};
}
forward!(sqlx::Transaction<'_, D::Sqlx>, OwnedTransaction<D::Sqlx>);

#[async_trait]
impl<D: SqlxDialect> Begin<D> for sqlx::Pool<D::Sqlx> {
    type Transaction = OwnedTransaction<D::Sqlx>;

    async fn begin_writing(&self) -> Result<Self::Transaction> {
        let connection = self.acquire().await.map_err(error::<D>)?;
        let begin = sqlx::Transaction::begin(connection, Some(sqlx::SqlStr::from_static(D::BEGIN)));
        uninterrupted(begin).await?.map(OwnedTransaction).map_err(error::<D>)
    }

    async fn commit(transaction: Self::Transaction) -> Result<()> {
        transaction.0.commit().await.map_err(error::<D>)
    }
}

/// sqlx can return a connection to its pool inside a transaction if `BEGIN` is cancelled. A task
/// runs to its end, and then drops the transaction properly.
pub(super) async fn uninterrupted<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.map_err(|cause| database_error(ErrorKind::Other, cause))
}

/// Implements [`Transaction`] for a dialect's connection. The closure says whether that connection
/// may keep named statements.
#[doc(hidden)]
#[macro_export]
macro_rules! sqlx_connection {
    ($dialect:ty, $connection:ty, $may_name:expr) => {
        #[async_trait::async_trait]
        impl $crate::drivers::Transaction<$dialect> for $connection {
            async fn run(&mut self, statement: $crate::drivers::Statement) -> txoutbox_core::Result<u64> {
                $crate::drivers::sqlx::check_open(self)?;
                let may_name: fn(&Self) -> bool = $may_name;
                let named = statement.recurs && may_name(self);
                let done = $crate::drivers::sqlx::query(statement).persistent(named).execute(self).await;
                Ok(done.map_err($crate::drivers::sqlx::error::<$dialect>)?.rows_affected())
            }

            async fn run_unprepared(&mut self, sql: &str) -> txoutbox_core::Result<()> {
                $crate::drivers::sqlx::check_open(self)?;
                let done = sqlx::Executor::execute(self, sqlx::AssertSqlSafe(sql)).await;
                done.map(drop).map_err($crate::drivers::sqlx::error::<$dialect>)
            }
        }
    };
}

/// Implements [`Pool`](super::Pool) for a pool of connections to a server.
#[doc(hidden)]
#[macro_export]
macro_rules! sqlx_server_pool {
    ($dialect:ty, $pool:ty) => {
        #[async_trait::async_trait]
        impl $crate::drivers::Pool<$dialect> for $pool {
            async fn query(&self, sql: &str) -> txoutbox_core::Result<Vec<$crate::drivers::Record>> {
                $crate::drivers::sqlx::fetch_or_close::<$dialect>(self, sql).await
            }

            async fn execute(&self, sql: &str) -> txoutbox_core::Result<()> {
                self.query(sql).await.map(drop)
            }
        }
    };
}
