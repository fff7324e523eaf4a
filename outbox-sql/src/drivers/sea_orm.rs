//! SeaORM, for every database.

use async_trait::async_trait;
use sea_orm::{
    ConnectionTrait, DatabaseConnection, DatabaseTransaction, DbBackend, DbErr, RuntimeErr,
    SqliteTransactionMode, TransactionOptions, TransactionTrait,
};
use txoutbox_core::{Error, ErrorKind, Result};

use super::sqlx::SqlxDialect;
use super::{Begin, Pool, Transaction};
use crate::diagnosis::{Cause, Diagnosis};
use crate::record::Record;
use crate::statement::{Param, Statement};

/// A dialect that SeaORM can drive.
pub trait SeaOrmDialect: SqlxDialect {
    /// SeaORM's name for it.
    const BACKEND: DbBackend;

    /// The pool inside the connection, unless that is to another database.
    fn pool(connection: &DatabaseConnection) -> Option<&sqlx::Pool<Self::Sqlx>>;
}

fn error<D: SqlxDialect>(error: DbErr) -> Error {
    let diagnosis = match &error {
        DbErr::Conn(RuntimeErr::SqlxError(cause))
        | DbErr::Exec(RuntimeErr::SqlxError(cause))
        | DbErr::Query(RuntimeErr::SqlxError(cause)) => super::sqlx::diagnose::<D>(cause),
        DbErr::ConnectionAcquire(sea_orm::ConnAcquireErr::Timeout) => {
            Diagnosis::new(ErrorKind::Unavailable, Cause::PoolBusy)
        }
        DbErr::ConnectionAcquire(_) => Diagnosis::new(ErrorKind::Unavailable, Cause::PoolClosed),
        _ => ErrorKind::Other.into(),
    };
    D::ERRORS.statement_error(diagnosis, error)
}

/// SeaORM has one transaction type for all databases, so the compiler cannot check this.
fn check_backend<D: SeaOrmDialect>(transaction: &DatabaseTransaction) -> Result<()> {
    let found = transaction.get_database_backend();
    if found != D::BACKEND {
        let message = format!("the outbox is for {:?}, and the transaction is on {found:?}", D::BACKEND);
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(())
}

#[async_trait]
impl<D: SeaOrmDialect> Transaction<D> for &DatabaseTransaction {
    async fn run(&mut self, statement: Statement) -> Result<u64> {
        check_backend::<D>(self)?;
        let Some(params) = statement.params else {
            return Ok(self.execute_unprepared(&statement.sql).await.map_err(error::<D>)?.rows_affected());
        };
        let values = params.into_iter().map(|param| match param {
            Param::Int(value) => value.into(),
            Param::Text(value) => value.into(),
            Param::Bytes(value) => value.into(),
        });
        let statement = sea_orm::Statement::from_sql_and_values(D::BACKEND, statement.sql, values);
        Ok(self.execute_raw(statement).await.map_err(error::<D>)?.rows_affected())
    }
}

#[async_trait]
impl<D: SeaOrmDialect> Transaction<D> for DatabaseTransaction {
    async fn run(&mut self, statement: Statement) -> Result<u64> {
        Transaction::<D>::run(&mut &*self, statement).await
    }
}

#[async_trait]
impl<D: SeaOrmDialect> Begin<D> for DatabaseConnection {
    type Transaction = DatabaseTransaction;

    async fn begin_writing(&self) -> Result<DatabaseTransaction> {
        let connection = self.clone();
        let sqlite_transaction_mode = D::ONE_WRITER.then_some(SqliteTransactionMode::Immediate);
        let options = TransactionOptions { sqlite_transaction_mode, ..TransactionOptions::default() };
        let begin = async move { connection.begin_with_options(options).await };
        super::sqlx::uninterrupted(begin).await?.map_err(error::<D>)
    }

    async fn commit(transaction: DatabaseTransaction) -> Result<()> {
        transaction.commit().await.map_err(error::<D>)
    }

    async fn roll_back(transaction: DatabaseTransaction) {
        let _ = transaction.rollback().await;
    }

    fn size(&self) -> Option<usize> {
        D::pool(self).and_then(Begin::<D>::size)
    }
}

fn pool<D: SeaOrmDialect>(connection: &DatabaseConnection) -> Result<&sqlx::Pool<D::Sqlx>> {
    let other = || {
        Error::new(
            ErrorKind::Config,
            format!("the outbox is for {:?}, and the connection is not", D::BACKEND),
        )
    };
    D::pool(connection).ok_or_else(other)
}

#[async_trait]
impl<D: SeaOrmDialect> Pool<D> for DatabaseConnection
where
    sqlx::Pool<D::Sqlx>: Pool<D>,
{
    async fn query(&self, sql: &str) -> Result<Vec<Record>> {
        pool::<D>(self)?.query(sql).await
    }

    async fn query_as_it_is(&self, sql: &str) -> Result<Vec<Record>> {
        pool::<D>(self)?.query_as_it_is(sql).await
    }

    async fn change(&self, sql: &str) -> Result<u64> {
        pool::<D>(self)?.change(sql).await
    }

    async fn script(&self, sql: &str) -> Result<()> {
        pool::<D>(self)?.script(sql).await
    }
}
