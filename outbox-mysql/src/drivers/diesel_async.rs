use diesel::deserialize::FromSql;
use diesel::mysql::{Mysql, MysqlType, MysqlValue};
use diesel::sql_types::BigInt;
use diesel_async::AsyncMysqlConnection;
use txoutbox_sql::drivers::Value;
use txoutbox_sql::drivers::diesel_async::DieselDialect;

use crate::MySql;
use crate::dialect::READ_COMMITTED;

impl DieselDialect for MySql {
    type Backend = Mysql;
    type Connection = AsyncMysqlConnection;

    fn begin_reading() -> String {
        format!("{READ_COMMITTED}; START TRANSACTION")
    }

    fn value(raw: MysqlValue<'_>) -> diesel::deserialize::Result<Value> {
        Ok(match raw.value_type() {
            MysqlType::String | MysqlType::Blob => Value::Bytes(raw.as_bytes().to_vec()),
            _ => Value::Int(<i64 as FromSql<BigInt, Mysql>>::from_sql(raw)?),
        })
    }
}

txoutbox_sql::diesel_connection!(MySql, AsyncMysqlConnection);
