//! What the diesel-async drivers share, for deadpool and bb8 pools.

use std::fmt;
use std::ops::{Deref, DerefMut};

use diesel::backend::Backend;
use diesel::query_builder::{BoxedSqlQuery, SqlQuery};
use diesel::result::{DatabaseErrorKind, Error as DieselError};
use diesel::row::{Field, Row};
use diesel::serialize::ToSql;
use diesel::sql_types::{BigInt, Binary, HasSqlType, Nullable, Text};
use diesel_async::{AsyncConnection, AsyncConnectionCore, SimpleAsyncConnection, TransactionManager};
use futures::TryStreamExt;
use txoutbox_core::{Error, ErrorKind, Result};

use super::outside_transaction;
use crate::dialect::Dialect;
use crate::record::{Cell, Record, Records};
use crate::statement::{Param, Statement};

/// A dialect that diesel-async can drive.
pub trait DieselDialect: Dialect {
    /// diesel's name for it.
    type Backend: Backend + diesel::backend::DieselReserveSpecialization;
    /// diesel-async's connection to it.
    type Connection: AsyncConnection<Backend = Self::Backend> + 'static;

    /// What [`Dialect::isolate`] puts before a statement. diesel cannot send it with one that has a
    /// result.
    fn prelude() -> String;

    /// Reads one column.
    fn cell(raw: <Self::Backend as Backend>::RawValue<'_>) -> diesel::deserialize::Result<Cell>;
}

fn error<D: Dialect>(error: DieselError) -> Error {
    let diagnosis = match &error {
        DieselError::DatabaseError(DatabaseErrorKind::UniqueViolation, _) => ErrorKind::Duplicate.into(),
        DieselError::DatabaseError(_, details) => match details.sqlstate() {
            Some(state) => D::ERRORS.diagnose(&[state.to_string()], details.message()),
            None => D::ERRORS.diagnose_connection(details.message()),
        },
        _ => ErrorKind::Other.into(),
    };
    D::ERRORS.statement_error(diagnosis, error)
}

fn check_open<C: AsyncConnection>(connection: &mut C) -> Result<()> {
    match C::TransactionManager::transaction_manager_status_mut(connection).transaction_depth() {
        Ok(Some(_)) => Ok(()),
        _ => Err(outside_transaction()),
    }
}

/// [`Transaction::run`](super::Transaction::run) for a connection.
pub async fn run<D: DieselDialect>(connection: &mut D::Connection, statement: Statement) -> Result<u64>
where
    D::Backend: HasSqlType<BigInt> + HasSqlType<Text> + HasSqlType<Binary>,
    i64: ToSql<BigInt, D::Backend>,
    String: ToSql<Text, D::Backend>,
    Vec<u8>: ToSql<Binary, D::Backend>,
{
    check_open(connection)?;
    let Some(params) = statement.params else {
        return connection.batch_execute(&statement.sql).await.map(|()| 0).map_err(error::<D>);
    };
    let query: BoxedSqlQuery<'static, D::Backend, SqlQuery> = diesel::sql_query(statement.sql).into_boxed();
    let query = params.into_iter().fold(query, |query, param| match param {
        Param::Int(value) => query.bind::<Nullable<BigInt>, _>(value),
        Param::Text(value) => query.bind::<Nullable<Text>, _>(value),
        Param::Bytes(value) => query.bind::<Nullable<Binary>, _>(value),
    });
    Ok(connection.execute_returning_count(query).await.map_err(error::<D>)? as u64)
}

/// A pooled connection in use. Dropped before its work has ended, it is closed, which rolls back.
pub struct DieselTransaction<C>(Box<dyn Loan<C>>);

trait Loan<C>: Send {
    fn get(&self) -> &C;
    fn get_mut(&mut self) -> &mut C;
    fn give_back(&mut self);
}

struct Pooled<P> {
    object: Option<P>,
    close: fn(P),
}

impl<C, P: DerefMut<Target = C> + Send> Loan<C> for Pooled<P> {
    fn get(&self) -> &C {
        self.object.as_deref().expect("present until it is dropped")
    }

    fn get_mut(&mut self) -> &mut C {
        self.object.as_deref_mut().expect("present until it is dropped")
    }

    fn give_back(&mut self) {
        self.object = None;
    }
}

impl<P> Drop for Pooled<P> {
    fn drop(&mut self) {
        self.object.take().into_iter().for_each(self.close);
    }
}

impl<C> Deref for DieselTransaction<C> {
    type Target = C;
    fn deref(&self) -> &C {
        self.0.get()
    }
}

impl<C> DerefMut for DieselTransaction<C> {
    fn deref_mut(&mut self) -> &mut C {
        self.0.get_mut()
    }
}

impl<C> fmt::Debug for DieselTransaction<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DieselTransaction").finish_non_exhaustive()
    }
}

/// What [`diesel_connection!`](crate::diesel_connection) expands to.
#[doc(hidden)]
impl<C: AsyncConnection + 'static> DieselTransaction<C> {
    pub fn lent<D: Dialect, P: DerefMut<Target = C> + Send + 'static>(
        got: Result<P, impl std::error::Error + Send + Sync + 'static>,
        close: fn(P),
    ) -> Result<Self> {
        let object = got.map_err(|cause| D::ERRORS.diagnose_connection(&cause.to_string()).error(cause))?;
        Ok(Self(Box::new(Pooled { object: Some(object), close })))
    }

    /// bb8 closes a broken connection as it comes back.
    pub fn mark_broken(mut object: impl DerefMut<Target = C>) {
        C::TransactionManager::transaction_manager_status_mut(&mut *object).set_in_error();
    }

    pub async fn select<D>(self, sql: &str) -> Result<Vec<Record>>
    where
        D: DieselDialect<Connection = C>,
        C: AsyncConnectionCore<Backend = D::Backend>,
    {
        self.select_after::<D>(&D::prelude(), sql).await
    }

    pub async fn select_after<D>(mut self, prelude: &str, sql: &str) -> Result<Vec<Record>>
    where
        D: DieselDialect<Connection = C>,
        C: AsyncConnectionCore<Backend = D::Backend>,
    {
        let connection: &mut C = &mut self;
        connection.batch_execute(prelude).await.map_err(error::<D>)?;
        let rows = AsyncConnectionCore::load(connection, diesel::sql_query(sql)).await.map_err(error::<D>)?;
        let records = rows.try_fold(Records::default(), |mut records, row| {
            let name =
                |index| row.get(index).as_ref().and_then(Field::field_name).unwrap_or_default().to_owned();
            let cell = |index| row.get(index).as_ref().and_then(Field::value).map_or(Ok(Cell::Null), D::cell);
            let pushed = records.push(row.field_count(), name, cell);
            std::future::ready(pushed.map(|()| records).map_err(DieselError::DeserializationError))
        });
        let records = records.await.map_err(error::<D>)?;
        self.end_with::<D>("COMMIT").await.map(|()| records.0)
    }

    pub async fn change<D>(mut self, sql: &str) -> Result<u64>
    where
        D: DieselDialect<Connection = C>,
        C: AsyncConnectionCore<Backend = D::Backend>,
    {
        C::batch_execute(&mut self, &D::prelude()).await.map_err(error::<D>)?;
        let changed =
            C::execute_returning_count(&mut self, diesel::sql_query(sql)).await.map_err(error::<D>)?;
        self.end_with::<D>("COMMIT").await.map(|()| changed as u64)
    }

    pub async fn end_with<D: Dialect>(mut self, sql: &str) -> Result<()> {
        C::batch_execute(&mut self, sql).await.map_err(error::<D>)?;
        self.0.give_back();
        Ok(())
    }

    pub async fn start<D: Dialect>(mut self) -> Result<Self> {
        C::TransactionManager::begin_transaction(&mut *self).await.map_err(error::<D>)?;
        Ok(self)
    }

    pub async fn undo(mut self) {
        if C::TransactionManager::rollback_transaction(&mut *self).await.is_ok()
            && check_open::<C>(&mut self).is_err()
        {
            self.0.give_back();
        }
    }

    pub async fn finish<D: Dialect>(mut self) -> Result<()> {
        C::TransactionManager::commit_transaction(&mut *self).await.map_err(error::<D>)?;
        self.0.give_back();
        Ok(())
    }
}

/// Implements the driver traits for a dialect's connection and its pools. It is a macro because
/// the pools' bounds cannot be stated for a generic connection.
#[macro_export]
macro_rules! diesel_connection {
    ($dialect:ty, $connection:ty) => {
        const _: () = {
            use diesel_async::pooled_connection::{bb8, deadpool};
            use txoutbox_core::Result;
            use $crate::drivers::diesel_async::{DieselTransaction, run};
            use $crate::drivers::{Begin, Pool, Transaction, within_the_limit};
            use $crate::record::Record;
            use $crate::statement::Statement;

            async fn from_deadpool(pool: &deadpool::Pool<$connection>) -> Result<DieselTransaction<$connection>> {
                let get = || async { DieselTransaction::lent::<$dialect, _>(pool.get().await, |one| drop(deadpool::Object::take(one))) };
                let idle = || async { if pool.status().available > 0 { get().await.ok() } else { None } };
                within_the_limit(get(), idle, || pool.status().size > 0).await
            }

            async fn from_bb8(pool: &bb8::Pool<$connection>) -> Result<DieselTransaction<$connection>> {
                DieselTransaction::lent::<$dialect, _>(pool.get_owned().await, DieselTransaction::mark_broken)
            }

            $crate::diesel_connection!(@transaction $dialect: $connection, DieselTransaction<$connection>,
                deadpool::Object<$connection>, bb8::PooledConnection<'_, $connection>);
            $crate::diesel_connection!(@pool $dialect, $connection, deadpool::Pool<$connection>, from_deadpool,
                |pool: &deadpool::Pool<$connection>| pool.status().max_size);
            $crate::diesel_connection!(@pool $dialect, $connection, bb8::Pool<$connection>, from_bb8,
                |pool: &bb8::Pool<$connection>| pool.config().max_size as usize);
        };
    };
    (@transaction $dialect:ty: $($holder:ty),*) => {$(
        #[async_trait::async_trait]
        impl Transaction<$dialect> for $holder {
            async fn run(&mut self, statement: Statement) -> Result<u64> {
                run::<$dialect>(self, statement).await
            }
        }
    )*};
    (@pool $dialect:ty, $connection:ty, $pool:ty, $get:ident, $size:expr) => {
        #[async_trait::async_trait]
        impl Pool<$dialect> for $pool {
            async fn query(&self, sql: &str) -> Result<Vec<Record>> {
                $get(self).await?.select::<$dialect>(sql).await
            }
            async fn query_as_it_is(&self, sql: &str) -> Result<Vec<Record>> {
                $get(self).await?.select_after::<$dialect>("BEGIN", sql).await
            }
            async fn change(&self, sql: &str) -> Result<u64> {
                $get(self).await?.change::<$dialect>(sql).await
            }
            async fn execute(&self, sql: &str) -> Result<()> {
                let sql = <$dialect as $crate::dialect::Dialect>::isolate(sql);
                $get(self).await?.end_with::<$dialect>(&sql).await
            }
        }

        #[async_trait::async_trait]
        impl Begin<$dialect> for $pool {
            type Transaction = DieselTransaction<$connection>;
            async fn begin_writing(&self) -> Result<Self::Transaction> {
                $get(self).await?.start::<$dialect>().await
            }
            async fn commit(transaction: Self::Transaction) -> Result<()> {
                transaction.finish::<$dialect>().await
            }
            async fn roll_back(transaction: Self::Transaction) {
                transaction.undo().await
            }
            fn size(&self) -> Option<usize> {
                let size = $size;
                Some(size(self))
            }
        }
    };
}
