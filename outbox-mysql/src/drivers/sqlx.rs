use sqlx::mysql::MySqlRow;
use sqlx::{MySqlConnection, MySqlPool, Row, TypeInfo, ValueRef};
use txoutbox_sql::drivers::Value;
use txoutbox_sql::drivers::sqlx::SqlxDialect;

use crate::MySql;

impl SqlxDialect for MySql {
    type Sqlx = sqlx::MySql;

    /// A text query's numbers come as digits.
    fn value(row: &MySqlRow, index: usize) -> sqlx::Result<Value> {
        let raw = row.try_get_raw(index)?;
        if raw.is_null() {
            return Ok(Value::Null);
        }
        let kind = raw.type_info();
        if kind.name().contains("INT") || matches!(kind.name(), "BOOLEAN" | "DECIMAL") {
            let digits: &str = row.try_get_unchecked(index)?;
            return digits.parse().map(Value::Int).map_err(|cause| sqlx::Error::Decode(cause.into()));
        }
        row.try_get_unchecked(index).map(Value::Bytes)
    }
}

txoutbox_sql::sqlx_connection!(MySql, MySqlConnection, |_| true);
txoutbox_sql::sqlx_server_pool!(MySql, MySqlPool);
