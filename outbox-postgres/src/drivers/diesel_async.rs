use diesel::pg::{Pg, PgValue};
use diesel_async::AsyncPgConnection;
use txoutbox_sql::drivers::diesel_async::DieselDialect;
use txoutbox_sql::record::Cell;

use crate::binary;
use crate::isolation::bounded_settings;
use crate::postgres::Postgres;

impl DieselDialect for Postgres {
    type Backend = Pg;
    type Connection = AsyncPgConnection;

    fn prelude() -> String {
        format!("BEGIN; {}", bounded_settings())
    }

    fn cell(raw: PgValue<'_>) -> diesel::deserialize::Result<Cell> {
        binary::cell(raw.get_oid().get(), raw.as_bytes())
    }
}

txoutbox_sql::diesel_connection!(Postgres, AsyncPgConnection);
