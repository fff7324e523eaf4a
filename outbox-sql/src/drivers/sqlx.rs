//! What the sqlx drivers share.

use std::ops::{Deref, DerefMut};

use async_trait::async_trait;
use futures::TryStreamExt;
use sqlx::pool::PoolConnection;
use sqlx::{
    AssertSqlSafe, Column, ConnectOptions, Connection, Either, Encode, Executor, IntoArguments, Row, Type,
};
use txoutbox_core::{Error, ErrorKind, Result};

use super::{Begin, Transaction, outside_transaction, within_the_limit};
use crate::diagnosis::{Cause, Diagnosis};
use crate::dialect::Dialect;
use crate::record::{Cell, Record, Records};
use crate::statement::{Param, Statement};

const CAUSE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(1);

/// A dialect that sqlx can drive.
pub trait SqlxDialect: Dialect {
    /// sqlx's name for it.
    type Sqlx: sqlx::Database<Connection: Transaction<Self>>;

    /// Begins a transaction that will write.
    const BEGIN: &str = "BEGIN";

    /// Reads one column.
    fn cell(row: &<Self::Sqlx as sqlx::Database>::Row, index: usize) -> sqlx::Result<Cell>;

    /// The codes of a server's answer, with the most exact first.
    fn codes(answer: &dyn sqlx::error::DatabaseError) -> Vec<String> {
        Vec::from_iter(answer.code().map(String::from))
    }

    /// How many rows a statement matched.
    fn rows_affected(done: &<Self::Sqlx as sqlx::Database>::QueryResult) -> u64;
}

pub(super) fn diagnose<D: SqlxDialect>(error: &sqlx::Error) -> Diagnosis {
    use ErrorKind::{Config, Unavailable};
    use sqlx::Error as E;
    match error {
        E::Database(error) if error.is_unique_violation() => ErrorKind::Duplicate.into(),
        E::Database(error) => D::ERRORS.diagnose(&D::codes(&**error), error.message()),
        // How rustls reports a certificate that it does not trust.
        E::Io(error) if error.kind() == std::io::ErrorKind::InvalidData => Diagnosis::new(Config, Cause::Tls),
        E::Tls(_) => Diagnosis::new(Config, Cause::Tls),
        E::Configuration(_) => Diagnosis::new(Config, Cause::Url),
        E::PoolTimedOut => Diagnosis::new(Unavailable, Cause::PoolBusy),
        E::PoolClosed => Diagnosis::new(Unavailable, Cause::PoolClosed),
        E::Io(_) | E::Protocol(_) | E::WorkerCrashed => Unavailable.into(),
        _ => ErrorKind::Other.into(),
    }
}

/// The server's own error, if that is what `cause` is.
pub fn refusal<'a>(
    cause: &'a (dyn std::error::Error + 'static),
) -> Option<&'a dyn sqlx::error::DatabaseError> {
    // SeaORM keeps sqlx's error, and does not give it as its source.
    #[cfg(feature = "sea-orm")]
    if let Some(sea_orm::RuntimeErr::SqlxError(error)) = cause.downcast_ref() {
        return error.as_database_error();
    }
    cause.downcast_ref::<Box<dyn sqlx::error::DatabaseError>>().map(|error| &**error)
}

/// Wraps an error of sqlx's.
pub fn error<D: SqlxDialect>(error: sqlx::Error) -> Error {
    D::ERRORS.statement_error(diagnose::<D>(&error), error)
}

/// [`Transaction::run`] for a connection, which keeps the statement prepared if it `may_name` it.
pub async fn run<
    D: SqlxDialect<Sqlx = DB>,
    DB: sqlx::Database<Arguments: IntoArguments<DB>> + sqlx::database::HasStatementCache,
>(
    connection: &mut DB::Connection,
    statement: Statement,
    may_name: bool,
) -> Result<u64>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
    Option<i64>: for<'a> Encode<'a, DB> + Type<DB>,
    Option<String>: for<'a> Encode<'a, DB> + Type<DB>,
    Option<Vec<u8>>: for<'a> Encode<'a, DB> + Type<DB>,
{
    if !connection.is_in_transaction() {
        return Err(outside_transaction());
    }
    let sql = AssertSqlSafe(statement.sql);
    let done = match statement.params {
        None => connection.execute(sql),
        Some(params) => connection.execute(params.into_iter().fold(
            sqlx::query(sql).persistent(may_name && statement.recurs),
            |query, param| match param {
                Param::Int(value) => query.bind(value),
                Param::Text(value) => query.bind(value),
                Param::Bytes(value) => query.bind(value),
            },
        )),
    };
    Ok(D::rows_affected(&done.await.map_err(error::<D>)?))
}

/// Runs `sql` as [`Dialect::isolate`] describes. Returns any rows, and how many it changed.
pub async fn fetch<'e, D: SqlxDialect>(
    executor: impl Executor<'e, Database = D::Sqlx> + 'e,
    sql: &str,
) -> Result<(Vec<Record>, u64)> {
    fetch_as_it_is::<D>(executor, D::isolate(sql)).await
}

async fn fetch_as_it_is<'e, D: SqlxDialect>(
    executor: impl Executor<'e, Database = D::Sqlx> + 'e,
    sql: String,
) -> Result<(Vec<Record>, u64)> {
    let mut results = executor.fetch_many(sqlx::raw_sql(AssertSqlSafe(sql)));
    let mut records = Records::default();
    let mut changed = 0;
    while let Some(result) = results.try_next().await.map_err(error::<D>)? {
        match result {
            Either::Left(done) => changed += D::rows_affected(&done),
            Either::Right(row) => {
                let name = |index: usize| row.columns()[index].name().to_owned();
                records.push(row.len(), name, |index| D::cell(&row, index)).map_err(error::<D>)?;
            }
        }
    }
    Ok((records.0, changed))
}

/// Like [`fetch`] with `sql` as it is, and closes the connection unless it succeeds.
pub async fn fetch_or_close<D: SqlxDialect>(
    pool: &sqlx::Pool<D::Sqlx>,
    sql: String,
) -> Result<(Vec<Record>, u64)>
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
    let connection = guard.0.insert(acquire::<D>(pool).await?);
    let fetched = fetch_as_it_is::<D>(&mut **connection, sql).await?;
    guard.0 = None;
    Ok(fetched)
}

async fn acquire<D: SqlxDialect>(pool: &sqlx::Pool<D::Sqlx>) -> Result<PoolConnection<D::Sqlx>> {
    let get = async {
        let mut failure = match pool.acquire().await {
            Err(failure) => failure,
            Ok(connection) => return Ok(connection),
        };
        // The pool retries a server that is down or full until its time is up, and keeps no cause.
        if matches!(failure, sqlx::Error::PoolTimedOut) && pool.size() < pool.options().get_max_connections()
        {
            let direct = tokio::time::timeout(CAUSE_TIMEOUT, pool.connect_options().connect()).await;
            failure = direct.ok().and_then(Result::err).unwrap_or(failure);
        }
        Err(error::<D>(failure))
    };
    within_the_limit(get, || async { pool.try_acquire() }, || pool.size() > 0).await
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

#[async_trait]
impl<D: SqlxDialect> Transaction<D> for sqlx::Transaction<'_, D::Sqlx> {
    async fn run(&mut self, statement: Statement) -> Result<u64> {
        (**self).run(statement).await
    }
}

#[async_trait]
impl<D: SqlxDialect> Transaction<D> for OwnedTransaction<D::Sqlx> {
    async fn run(&mut self, statement: Statement) -> Result<u64> {
        (**self).run(statement).await
    }
}

#[async_trait]
impl<D: SqlxDialect> Begin<D> for sqlx::Pool<D::Sqlx> {
    type Transaction = OwnedTransaction<D::Sqlx>;

    async fn begin_writing(&self) -> Result<Self::Transaction> {
        let connection = acquire::<D>(self).await?;
        let begin = sqlx::Transaction::begin(connection, Some(sqlx::SqlStr::from_static(D::BEGIN)));
        uninterrupted(begin).await?.map(OwnedTransaction).map_err(error::<D>)
    }

    async fn commit(transaction: Self::Transaction) -> Result<()> {
        transaction.0.commit().await.map_err(error::<D>)
    }

    async fn roll_back(transaction: Self::Transaction) {
        let _ = transaction.0.rollback().await;
    }

    fn size(&self) -> Option<usize> {
        Some(self.options().get_max_connections() as usize)
    }
}

/// sqlx can return a connection to its pool inside a transaction if `BEGIN` is cancelled. A task
/// runs to its end, and then drops the transaction properly.
pub(super) async fn uninterrupted<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.map_err(|cause| Diagnosis::from(ErrorKind::Other).error(cause))
}
