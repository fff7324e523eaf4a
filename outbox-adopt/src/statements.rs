use std::sync::OnceLock;

use txoutbox_sql::Dialect;
use txoutbox_sql::statement::Statements;

/// The outbox's statements, and adoption's for the same database.
pub fn statements<D: Dialect>() -> &'static Statements {
    static POSTGRES: OnceLock<Statements> = OnceLock::new();
    static MYSQL: OnceLock<Statements> = OnceLock::new();
    static SQLITE: OnceLock<Statements> = OnceLock::new();
    let parse = |file| D::statements().with_more(&[include_str!("../sql/common.sql"), file]);
    match D::NAME {
        "PostgreSQL" => POSTGRES.get_or_init(|| parse(include_str!("../sql/postgres.sql"))),
        "MySQL" => MYSQL.get_or_init(|| parse(include_str!("../sql/mysql.sql"))),
        "SQLite" => SQLITE.get_or_init(|| parse(include_str!("../sql/sqlite.sql"))),
        // An adoption then fails before it changes anything, and names the statement that is missing.
        _ => D::statements(),
    }
}
