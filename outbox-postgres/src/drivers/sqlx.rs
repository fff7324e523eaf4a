use sqlx::postgres::PgRow;
use sqlx::{Connection, PgConnection, PgPool, Row, ValueRef};
use txoutbox_sql::drivers::Value;
use txoutbox_sql::drivers::sqlx::SqlxDialect;

use super::oid;
use crate::Postgres;

impl SqlxDialect for Postgres {
    type Sqlx = sqlx::Postgres;

    /// A simple query's values come as text.
    fn value(row: &PgRow, index: usize) -> sqlx::Result<Value> {
        let raw = row.try_get_raw(index)?;
        if raw.is_null() {
            return Ok(Value::Null);
        }
        let text = raw.as_bytes().map_err(sqlx::Error::Decode)?;
        Ok(match raw.type_info().oid().map(|oid| oid.0) {
            Some(oid::INT2 | oid::INT4 | oid::INT8) => Value::Int(row.try_get_unchecked(index)?),
            Some(oid::BYTEA) => {
                let hex = text.strip_prefix(br"\x").unwrap_or(text);
                Value::Bytes(const_hex::decode(hex).map_err(|cause| sqlx::Error::Decode(cause.into()))?)
            }
            _ => Value::Bytes(text.to_vec()),
        })
    }
}

// Named statements are unsafe behind some poolers, so use them only if the service does.
txoutbox_sql::sqlx_connection!(Postgres, PgConnection, |connection| connection.cached_statements_size() > 0);
txoutbox_sql::sqlx_server_pool!(Postgres, PgPool);
