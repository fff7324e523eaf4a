use async_trait::async_trait;
use sqlx::postgres::{PgQueryResult, PgRow};
use sqlx::{Connection, PgConnection, PgPool, Row, ValueRef};
use txoutbox_core::Result;
use txoutbox_sql::dialect::Dialect;
use txoutbox_sql::drivers::sqlx::{SqlxDialect, fetch_or_close, run};
use txoutbox_sql::drivers::{Pool, Transaction};
use txoutbox_sql::record::{Cell, Record};
use txoutbox_sql::statement::Statement;

use crate::binary::oid;
use crate::postgres::Postgres;

impl SqlxDialect for Postgres {
    type Sqlx = sqlx::Postgres;

    /// A simple query's values come as text.
    fn cell(row: &PgRow, index: usize) -> sqlx::Result<Cell> {
        let raw = row.try_get_raw(index)?;
        if raw.is_null() {
            return Ok(Cell::Null);
        }
        let text = raw.as_bytes().map_err(sqlx::Error::Decode)?;
        Ok(match raw.type_info().oid().map(|oid| oid.0) {
            Some(oid::BOOL) => Cell::Int((text == b"t").into()),
            Some(oid::INT2 | oid::INT4 | oid::INT8) => Cell::Int(row.try_get_unchecked(index)?),
            Some(oid::BYTEA) => {
                let hex = text.strip_prefix(br"\x").unwrap_or(text);
                Cell::Bytes(const_hex::decode(hex).map_err(|cause| sqlx::Error::Decode(cause.into()))?)
            }
            _ => Cell::Bytes(text.to_vec()),
        })
    }

    fn rows_affected(done: &PgQueryResult) -> u64 {
        done.rows_affected()
    }
}

#[async_trait]
impl Transaction<Postgres> for PgConnection {
    async fn run(&mut self, statement: Statement) -> Result<u64> {
        // Named statements are unsafe behind some poolers, so they are used only if the service does.
        let may_name = self.cached_statements_size() > 0;
        run::<Postgres, _>(self, statement, may_name).await
    }
}

#[async_trait]
impl Pool<Postgres> for PgPool {
    async fn query(&self, sql: &str) -> Result<Vec<Record>> {
        Ok(fetch_or_close::<Postgres>(self, Postgres::isolate(sql)).await?.0)
    }

    async fn query_as_it_is(&self, sql: &str) -> Result<Vec<Record>> {
        Ok(fetch_or_close::<Postgres>(self, sql.to_owned()).await?.0)
    }

    async fn change(&self, sql: &str) -> Result<u64> {
        Ok(fetch_or_close::<Postgres>(self, Postgres::isolate(sql)).await?.1)
    }
}
