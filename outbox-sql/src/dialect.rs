//! What a database's crate tells its drivers and the shared operations.

use std::fmt;

use txoutbox_core::ErrorKind;

use crate::statement::{Statements, Syntax};

/// One database's SQL. Its crate implements this once, for all of its drivers.
pub trait Dialect: Syntax + Copy + Default + fmt::Debug + Send + Sync + 'static {
    /// The numbered migrations, from 1.
    const MIGRATIONS: &[&str];
    /// The suffixes of the tables that they create beside the outbox and its `_schema`.
    const COMPANIONS: &[&str];
    /// The part of an error's text that tells a repeated event id from another repeated value.
    const EVENT_ID_INDEX: &str;

    /// Its statements.
    fn statements() -> &'static Statements;

    /// What an error means, from its SQLSTATE or the database's own code, and its text.
    fn classify(code: &str, text: &str) -> ErrorKind;

    /// Makes `sql` a transaction of its own, at READ COMMITTED, with no lasting session setting.
    fn isolate(sql: &str) -> String {
        sql.to_owned()
    }
}
