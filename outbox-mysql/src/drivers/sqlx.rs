use async_trait::async_trait;
use sqlx::mysql::{MySqlDatabaseError, MySqlQueryResult, MySqlRow};
use sqlx::{MySqlConnection, MySqlPool, Row, TypeInfo, ValueRef};
use txoutbox_core::Result;
use txoutbox_sql::dialect::Dialect;
use txoutbox_sql::drivers::sqlx::{SqlxDialect, fetch_or_close, run};
use txoutbox_sql::drivers::{Pool, Transaction};
use txoutbox_sql::record::{Cell, Record};
use txoutbox_sql::statement::Statement;

use crate::dialect::MySql;

impl SqlxDialect for MySql {
    type Sqlx = sqlx::MySql;

    /// A text query's numbers come as digits.
    fn cell(row: &MySqlRow, index: usize) -> sqlx::Result<Cell> {
        let raw = row.try_get_raw(index)?;
        if raw.is_null() {
            return Ok(Cell::Null);
        }
        let kind = raw.type_info();
        if kind.name().contains("INT") || matches!(kind.name(), "BOOLEAN" | "DECIMAL") {
            let digits: &str = row.try_get_unchecked(index)?;
            return digits.parse().map(Cell::Int).map_err(|cause| sqlx::Error::Decode(cause.into()));
        }
        row.try_get_unchecked(index).map(Cell::Bytes)
    }

    fn codes(answer: &dyn sqlx::error::DatabaseError) -> Vec<String> {
        let number =
            answer.try_downcast_ref::<MySqlDatabaseError>().map(|answer| answer.number().to_string());
        number.into_iter().chain(answer.code().map(String::from)).collect()
    }

    fn rows_affected(done: &MySqlQueryResult) -> u64 {
        done.rows_affected()
    }
}

#[async_trait]
impl Transaction<MySql> for MySqlConnection {
    async fn run(&mut self, statement: Statement) -> Result<u64> {
        run::<MySql, _>(self, statement, true).await
    }
}

#[async_trait]
impl Pool<MySql> for MySqlPool {
    async fn query(&self, sql: &str) -> Result<Vec<Record>> {
        Ok(fetch_or_close::<MySql>(self, MySql::isolate(sql)).await?.0)
    }

    async fn query_as_it_is(&self, sql: &str) -> Result<Vec<Record>> {
        Ok(fetch_or_close::<MySql>(self, sql.to_owned()).await?.0)
    }

    async fn change(&self, sql: &str) -> Result<u64> {
        Ok(fetch_or_close::<MySql>(self, MySql::isolate(sql)).await?.1)
    }
}
