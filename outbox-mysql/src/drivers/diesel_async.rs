use diesel::deserialize::FromSql;
use diesel::mysql::{Mysql, MysqlType, MysqlValue};
use diesel::sql_types::BigInt;
use diesel_async::AsyncMysqlConnection;
use txoutbox_sql::drivers::diesel_async::DieselDialect;
use txoutbox_sql::record::Cell;

use crate::dialect::{MySql, READ_COMMITTED};

impl DieselDialect for MySql {
    type Backend = Mysql;
    type Connection = AsyncMysqlConnection;

    fn prelude() -> String {
        READ_COMMITTED.to_owned()
    }

    fn cell(raw: MysqlValue<'_>) -> diesel::deserialize::Result<Cell> {
        Ok(match raw.value_type() {
            MysqlType::String | MysqlType::Blob => Cell::Bytes(raw.as_bytes().to_vec()),
            _ => Cell::Int(<i64 as FromSql<BigInt, Mysql>>::from_sql(raw)?),
        })
    }
}

txoutbox_sql::diesel_connection!(MySql, AsyncMysqlConnection);
