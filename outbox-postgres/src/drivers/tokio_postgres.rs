//! tokio-postgres, with deadpool-postgres as the inbox's pool.

use std::fmt;
use std::ops::Deref;

use async_trait::async_trait;
use tokio_postgres::Client;
use tokio_postgres::types::{ToSql, Type};
use txoutbox_core::{Error, ErrorKind, Result};
use txoutbox_sql::dialect::Dialect;
use txoutbox_sql::drivers::{Begin, Param, Statement, Transaction, database_error};

use crate::Postgres;

fn error(error: tokio_postgres::Error) -> Error {
    match error.as_db_error() {
        // The error's own text adds the detail, which can quote the row.
        Some(refusal) => {
            let code = refusal.code().code();
            database_error(Postgres::classify(code), format!("{} (SQLSTATE {code})", refusal.message()))
        }
        None => database_error(ErrorKind::Unavailable, error),
    }
}

/// Typed parameters need no named statement, and so one round trip.
async fn run(client: &Client, statement: Statement) -> Result<u64> {
    let params: Vec<(Box<dyn ToSql + Send + Sync + '_>, Type)> = (statement.params.iter())
        .map(|param| match param {
            Param::Int(value) => (Box::new(value) as _, Type::INT8),
            Param::Text(value) => (Box::new(value) as _, Type::TEXT),
            Param::Bytes(value) => (Box::new(value.as_deref()) as _, Type::BYTEA),
        })
        .collect();
    let params: Vec<_> =
        params.iter().map(|(value, kind)| (&**value as &(dyn ToSql + Sync), kind.clone())).collect();
    client.execute_typed(&statement.sql, &params).await.map_err(error)
}

macro_rules! transaction {
    ($($transaction:ty),*) => {$(
        #[async_trait]
        impl Transaction<Postgres> for $transaction {
            async fn run(&mut self, statement: Statement) -> Result<u64> {
                run(self.client(), statement).await
            }

            async fn run_unprepared(&mut self, sql: &str) -> Result<()> {
                self.client().batch_execute(sql).await.map_err(error)
            }
        }
    )*};
}
transaction!(
    tokio_postgres::Transaction<'_>,
    &tokio_postgres::Transaction<'_>,
    deadpool_postgres::Transaction<'_>,
    PooledTransaction
);

/// An inbox handler's client, inside a transaction. Dropped before the commit, its connection is
/// closed, which rolls back.
pub struct PooledTransaction(Option<deadpool_postgres::Object>);

impl PooledTransaction {
    fn client(&self) -> &Client {
        self.0.as_ref().expect("present until it is dropped")
    }
}

impl Deref for PooledTransaction {
    type Target = Client;
    fn deref(&self) -> &Client {
        self.client()
    }
}

impl Drop for PooledTransaction {
    fn drop(&mut self) {
        drop(self.0.take().map(deadpool_postgres::Object::take));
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
        let object = self.get().await.map_err(|cause| database_error(ErrorKind::Unavailable, cause))?;
        let mut transaction = PooledTransaction(Some(object));
        transaction.run_unprepared("BEGIN").await?;
        Ok(transaction)
    }

    async fn commit(mut transaction: PooledTransaction) -> Result<()> {
        transaction.run_unprepared("COMMIT").await?;
        transaction.0 = None;
        Ok(())
    }
}
