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
use txoutbox_core::{BoxError, Error, ErrorKind, Result};

use super::{Param, Record, Statement, Value, database_error, outside_transaction};
use crate::dialect::Dialect;

/// A dialect that diesel-async can drive.
pub trait DieselDialect: Dialect {
    /// diesel's name for it.
    type Backend: Backend + diesel::backend::DieselReserveSpecialization;
    /// diesel-async's connection to it.
    type Connection: AsyncConnection<Backend = Self::Backend> + 'static;

    /// Begins the transaction for a query, as [`Dialect::isolate`] would. diesel cannot send it with
    /// the query.
    fn begin_reading() -> String;

    /// Reads one column.
    fn value(raw: <Self::Backend as Backend>::RawValue<'_>) -> diesel::deserialize::Result<Value>;
}

fn error<D: Dialect>(error: DieselError) -> Error {
    let kind = match &error {
        DieselError::DatabaseError(DatabaseErrorKind::UniqueViolation, _) => ErrorKind::Duplicate,
        DieselError::DatabaseError(_, details) => {
            details.sqlstate().map_or(ErrorKind::Unavailable, |state| D::classify(&state.to_string()))
        }
        _ => ErrorKind::Other,
    };
    database_error(kind, error)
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
    let query: BoxedSqlQuery<'static, D::Backend, SqlQuery> = diesel::sql_query(statement.sql).into_boxed();
    let query = statement.params.into_iter().fold(query, |query, param| match param {
        Param::Int(value) => query.bind::<BigInt, _>(value),
        Param::Text(value) => query.bind::<Nullable<Text>, _>(value),
        Param::Bytes(value) => query.bind::<Nullable<Binary>, _>(value.map(Vec::from)),
    });
    Ok(connection.execute_returning_count(query).await.map_err(error::<D>)? as u64)
}

/// [`Transaction::run_unprepared`](super::Transaction::run_unprepared) for a connection.
pub async fn run_unprepared<D: DieselDialect>(connection: &mut D::Connection, sql: &str) -> Result<()> {
    check_open(connection)?;
    connection.batch_execute(sql).await.map_err(error::<D>)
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
    pub fn new<P: DerefMut<Target = C> + Send + 'static>(
        got: Result<P, impl Into<BoxError>>,
        close: fn(P),
    ) -> Result<Self> {
        let object = got.map_err(|cause| database_error(ErrorKind::Unavailable, cause))?;
        Ok(Self(Box::new(Pooled { object: Some(object), close })))
    }

    /// bb8 closes a broken connection as it comes back.
    pub fn mark_broken(mut object: impl DerefMut<Target = C>) {
        C::TransactionManager::transaction_manager_status_mut(&mut *object).set_in_error();
    }

    pub async fn select<D>(mut self, sql: &str) -> Result<Vec<Record>>
    where
        D: DieselDialect<Connection = C>,
        C: AsyncConnectionCore<Backend = D::Backend>,
    {
        let connection: &mut C = &mut self;
        connection.batch_execute(&D::begin_reading()).await.map_err(error::<D>)?;
        let rows = AsyncConnectionCore::load(connection, diesel::sql_query(sql)).await.map_err(error::<D>)?;
        let records = rows.and_then(|row| {
            let values = (0..row.field_count()).map(|index| {
                let field = row.get(index);
                field.as_ref().and_then(Field::value).map_or(Ok(Value::Null), D::value)
            });
            let record = values.collect::<Result<_, _>>().map(Record::new);
            std::future::ready(record.map_err(DieselError::DeserializationError))
        });
        let records = records.try_collect().await.map_err(error::<D>)?;
        self.end_with::<D>("COMMIT").await.map(|()| records)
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

    pub async fn finish<D: Dialect>(mut self) -> Result<()> {
        C::TransactionManager::commit_transaction(&mut *self).await.map_err(error::<D>)?;
        self.0.give_back();
        Ok(())
    }
}

/// Implements the driver traits for a dialect's connection and its pools. It is a macro because
/// the pools' bounds cannot be stated for a generic connection.
#[doc(hidden)]
#[macro_export]
macro_rules! diesel_connection {
    ($dialect:ty, $connection:ty) => {
        const _: () = {
            use diesel_async::pooled_connection::{bb8, deadpool};
            use txoutbox_core::Result;
            use $crate::drivers::diesel_async::{DieselTransaction, run, run_unprepared};
            use $crate::drivers::{Begin, Pool, Record, Statement, Transaction};

            $crate::diesel_connection!(@transaction $dialect: $connection, DieselTransaction<$connection>,
                deadpool::Object<$connection>, bb8::PooledConnection<'_, $connection>);
            $crate::diesel_connection!(@pool $dialect, $connection, deadpool::Pool<$connection>, get,
                |object| drop(deadpool::Object::take(object)));
            $crate::diesel_connection!(@pool $dialect, $connection, bb8::Pool<$connection>, get_owned,
                DieselTransaction::mark_broken);
        };
    };
    (@transaction $dialect:ty: $($holder:ty),*) => {$(
        #[async_trait::async_trait]
        impl Transaction<$dialect> for $holder {
            async fn run(&mut self, statement: Statement) -> Result<u64> {
                run::<$dialect>(self, statement).await
            }
            async fn run_unprepared(&mut self, sql: &str) -> Result<()> {
                run_unprepared::<$dialect>(self, sql).await
            }
        }
    )*};
    (@pool $dialect:ty, $connection:ty, $pool:ty, $get:ident, $close:expr) => {
        #[async_trait::async_trait]
        impl Pool<$dialect> for $pool {
            async fn query(&self, sql: &str) -> Result<Vec<Record>> {
                DieselTransaction::new(self.$get().await, $close)?.select::<$dialect>(sql).await
            }
            async fn execute(&self, sql: &str) -> Result<()> {
                let sql = <$dialect as $crate::dialect::Dialect>::isolate(sql);
                DieselTransaction::new(self.$get().await, $close)?.end_with::<$dialect>(&sql).await
            }
        }

        #[async_trait::async_trait]
        impl Begin<$dialect> for $pool {
            type Transaction = DieselTransaction<$connection>;
            async fn begin_writing(&self) -> Result<Self::Transaction> {
                DieselTransaction::new(self.$get().await, $close)?.start::<$dialect>().await
            }
            async fn commit(transaction: Self::Transaction) -> Result<()> {
                transaction.finish::<$dialect>().await
            }
        }
    };
}
