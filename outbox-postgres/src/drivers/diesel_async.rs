use diesel::pg::{Pg, PgValue};
use diesel_async::AsyncPgConnection;
use txoutbox_core::Uuid;
use txoutbox_sql::drivers::Value;
use txoutbox_sql::drivers::diesel_async::DieselDialect;

use super::oid;
use crate::Postgres;
use crate::dialect::SETTINGS;

const UUID_OID: u32 = 2950;

impl DieselDialect for Postgres {
    type Backend = Pg;
    type Connection = AsyncPgConnection;

    fn begin_reading() -> String {
        format!("BEGIN; {SETTINGS} SET LOCAL idle_in_transaction_session_timeout = '5s'")
    }

    fn value(raw: PgValue<'_>) -> diesel::deserialize::Result<Value> {
        let bytes = raw.as_bytes();
        Ok(match raw.get_oid().get() {
            oid::INT2 => Value::Int(i16::from_be_bytes(bytes.try_into()?).into()),
            oid::INT4 => Value::Int(i32::from_be_bytes(bytes.try_into()?).into()),
            oid::INT8 => Value::Int(i64::from_be_bytes(bytes.try_into()?)),
            UUID_OID => Value::Bytes(Uuid::from_bytes(bytes.try_into()?).to_string().into()),
            oid::BYTEA => Value::Bytes(bytes.to_vec()),
            _ => Value::Bytes(str::from_utf8(bytes)?.into()),
        })
    }
}

txoutbox_sql::diesel_connection!(Postgres, AsyncPgConnection);
