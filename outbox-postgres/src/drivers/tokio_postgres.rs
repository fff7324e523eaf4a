//! tokio-postgres, with deadpool-postgres as its pool.

use std::fmt;
use std::ops::Deref;

use async_trait::async_trait;
use deadpool_postgres::{Object, PoolError};
use tokio_postgres::types::{FromSql, ToSql, Type};
use tokio_postgres::{Client, SimpleQueryMessage};
use txoutbox_core::{BoxError, Error, ErrorKind, Result};
use txoutbox_sql::diagnosis::{Cause, Diagnosis};
use txoutbox_sql::dialect::Dialect;
use txoutbox_sql::drivers::{Begin, Pool, Transaction, within_the_limit};
use txoutbox_sql::record::{Cell, Record, Records};
use txoutbox_sql::statement::{Param, Statement};

use crate::binary;
use crate::isolation::bounded_settings;
use crate::postgres::Postgres;

/// An error from our own socket.
fn ours(error: &tokio_postgres::Error) -> Option<&Error> {
    std::error::Error::source(error)?.downcast_ref()
}

pub(crate) fn diagnose(error: &tokio_postgres::Error) -> Diagnosis {
    // The driver has no other way to tell these from a lost connection.
    let is = |kind| error.to_string().starts_with(kind);
    match (error.as_db_error(), ours(error)) {
        (Some(refusal), _) => Postgres::ERRORS.diagnose(&[refusal.code().code()], refusal.message()),
        (_, Some(ours)) => ours.kind().into(),
        _ if is("authentication error") => Diagnosis::new(ErrorKind::Config, Cause::Login),
        _ if is("invalid configuration") => Diagnosis::new(ErrorKind::Config, Cause::Url),
        _ if is("error performing TLS handshake") => Diagnosis::new(ErrorKind::Unavailable, Cause::Tls),
        _ => ErrorKind::Unavailable.into(),
    }
}

fn error(error: tokio_postgres::Error) -> Error {
    let diagnosis = diagnose(&error);
    match (error.as_db_error(), ours(&error)) {
        // The error's own text adds the detail, which can quote the row.
        (Some(refusal), _) => {
            diagnosis.error(format!("{} (SQLSTATE {})", refusal.message(), refusal.code().code()))
        }
        (_, Some(ours)) => Error::new(ours.kind(), format!("{ours:#}")),
        _ => diagnosis.error(error),
    }
}

/// Typed parameters need no named statement, and so one round trip.
async fn run(client: &Client, statement: Statement) -> Result<u64> {
    let Some(params) = &statement.params else {
        return client.batch_execute(&statement.sql).await.map(|()| 0).map_err(error);
    };
    let params = params.iter().map(|param| match param {
        Param::Int(value) => (value as &(dyn ToSql + Sync), Type::INT8),
        Param::Text(value) => (value as _, Type::TEXT),
        Param::Bytes(value) => (value as _, Type::BYTEA),
    });
    client.execute_typed(&statement.sql, &params.collect::<Vec<_>>()).await.map_err(error)
}

#[async_trait]
impl Transaction<Postgres> for tokio_postgres::Transaction<'_> {
    async fn run(&mut self, statement: Statement) -> Result<u64> {
        run(self.client(), statement).await
    }
}

#[async_trait]
impl Transaction<Postgres> for &tokio_postgres::Transaction<'_> {
    async fn run(&mut self, statement: Statement) -> Result<u64> {
        run(self.client(), statement).await
    }
}

#[async_trait]
impl Transaction<Postgres> for deadpool_postgres::Transaction<'_> {
    async fn run(&mut self, statement: Statement) -> Result<u64> {
        run(self.client(), statement).await
    }
}

#[async_trait]
impl Transaction<Postgres> for PooledTransaction {
    async fn run(&mut self, statement: Statement) -> Result<u64> {
        run(self, statement).await
    }
}

/// An inbox handler's client, inside a transaction. Dropped before the commit, its connection is
/// closed, which rolls back.
pub struct PooledTransaction(Option<Object>);

impl PooledTransaction {
    async fn borrow(pool: &deadpool_postgres::Pool) -> Result<Self> {
        let get = async || match pool.get().await {
            Ok(object) => Ok(Self(Some(object))),
            Err(PoolError::Backend(cause)) => Err(error(cause)),
            Err(failure) => {
                let cause = match failure {
                    PoolError::Timeout(_) => Some(Cause::PoolBusy),
                    PoolError::Closed => Some(Cause::PoolClosed),
                    _ => None,
                };
                Err(Diagnosis { kind: ErrorKind::Unavailable, cause }.error(failure))
            }
        };
        let idle = || async { if pool.status().available > 0 { get().await.ok() } else { None } };
        within_the_limit(get(), idle, || pool.status().size > 0).await
    }

    fn give_back(mut self) {
        self.0 = None;
    }
}

impl Deref for PooledTransaction {
    type Target = Client;
    fn deref(&self) -> &Client {
        self.0.as_ref().expect("present until it is dropped")
    }
}

impl Drop for PooledTransaction {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}

impl fmt::Debug for PooledTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PooledTransaction").finish_non_exhaustive()
    }
}

#[async_trait]
impl Begin<Postgres> for deadpool_postgres::Pool {
    type Transaction = PooledTransaction;

    async fn begin_writing(&self) -> Result<PooledTransaction> {
        let mut transaction = PooledTransaction::borrow(self).await?;
        transaction.run_unprepared("BEGIN").await.map(|()| transaction)
    }

    async fn commit(mut transaction: PooledTransaction) -> Result<()> {
        transaction.run_unprepared("COMMIT").await.map(|()| transaction.give_back())
    }

    async fn roll_back(mut transaction: PooledTransaction) {
        if transaction.run_unprepared("ROLLBACK").await.is_ok() {
            transaction.give_back();
        }
    }

    fn size(&self) -> Option<usize> {
        Some(self.status().max_size)
    }
}

struct AnyCell(Cell);

impl FromSql<'_> for AnyCell {
    fn from_sql(kind: &Type, bytes: &[u8]) -> Result<Self, BoxError> {
        binary::cell(kind.oid(), bytes).map(Self)
    }

    fn from_sql_null(_: &Type) -> Result<Self, BoxError> {
        Ok(Self(Cell::Null))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

fn records(rows: Vec<tokio_postgres::Row>) -> Result<Vec<Record>, tokio_postgres::Error> {
    let mut records = Records::default();
    for row in rows {
        let cell = |index| row.try_get(index).map(|AnyCell(cell)| cell);
        records.push(row.len(), |index| row.columns()[index].name().to_owned(), cell)?;
    }
    Ok(records.0)
}

#[async_trait]
impl Pool<Postgres> for deadpool_postgres::Pool {
    /// A simple query's result must be UTF-8 here. The three messages go out together, in this order.
    async fn query(&self, sql: &str) -> Result<Vec<Record>> {
        let client = PooledTransaction::borrow(self).await?;
        let begin = format!("BEGIN; {}", bounded_settings());
        let (begun, rows, ended) = tokio::join!(biased; client.batch_execute(&begin), client.query_typed(sql, &[]), client.batch_execute("COMMIT"));
        let rows = begun.and(rows).and_then(|rows| ended.map(|()| rows));
        rows.and_then(records).map_err(error).inspect(|_| client.give_back())
    }

    async fn query_as_it_is(&self, sql: &str) -> Result<Vec<Record>> {
        let client = PooledTransaction::borrow(self).await?;
        client.query_typed(sql, &[]).await.and_then(records).map_err(error).inspect(|_| client.give_back())
    }

    async fn change(&self, sql: &str) -> Result<u64> {
        let client = PooledTransaction::borrow(self).await?;
        let last = client.simple_query(&Postgres::isolate(sql)).await.map_err(error)?.pop();
        client.give_back();
        Ok(if let Some(SimpleQueryMessage::CommandComplete(rows)) = last { rows } else { 0 })
    }
}
