//! What a database's crate tells its drivers and the shared operations.

use std::fmt;

use txoutbox_core::{Error, ErrorKind};

use crate::diagnosis::Cause;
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

    /// The statements of the same names for a consumer's received rows, and those that only it needs.
    fn received_statements() -> &'static Statements;

    /// Whether a transaction that writes keeps every other writer waiting.
    const ONE_WRITER: bool = false;

    /// Ends its own connection from inside a transaction, even a failed one. Empty if there is no server.
    const HANG_UP: &str = "";

    /// Whose fault a handler's error is, if `cause` is the driver's own. Unlike `classify`, it blames the database only
    /// when sure.
    fn fault(_cause: &(dyn std::error::Error + 'static)) -> Option<ErrorKind> {
        None
    }

    /// A statement that fails, and shows whether the handler's last one did. `anyhow` hides the type of diesel's errors,
    /// so only the server can tell. It is empty where every driver's errors can be read.
    const ASK_FOR_THE_FAULT: &str = "";

    /// Whose fault the handler's `cause` is, given the server's `answer` to that statement.
    fn hidden_fault(_answer: &Error, _cause: &str) -> Option<ErrorKind> {
        None
    }

    /// What an error means, from its SQLSTATE or the database's own code, and its text.
    fn classify(code: &str, text: &str) -> ErrorKind;

    /// The code of each error whose cause is known, and words that tell it where either code is empty. The first
    /// that matches counts.
    const CAUSES: &[(&str, &str, Cause)];

    /// An error's text, less any part that may show a payload.
    fn without_values(error: &str) -> &str {
        error
    }

    /// Makes `sql` a transaction of its own, at READ COMMITTED, with no lasting session setting.
    fn isolate(sql: &str) -> String {
        sql.to_owned()
    }
}

/// A database with a log that a message can be written to.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no log-only messages",
    note = "only PostgreSQL has; use `enqueue`"
)]
pub trait HasLog: Dialect {}
