use std::sync::LazyLock;

use txoutbox_postgres::{PgOutbox, Postgres};
use txoutbox_sql::Pool;
use txoutbox_sql::database::Database;
use txoutbox_sql::statement::Statements;

/// A source table is read with adoption's expressions.
static STATEMENTS: LazyLock<Statements> =
    LazyLock::new(|| txoutbox_adopt::statements::<Postgres>().with_more(&[include_str!("../sql/cdc.sql")]));

/// The outbox's rows, with this crate's statements too.
pub(crate) fn database(outbox: &PgOutbox, pool: impl Pool<Postgres>) -> Database<Postgres> {
    outbox.database(pool).with_statements(&STATEMENTS)
}
