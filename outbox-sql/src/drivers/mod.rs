//! What a database library must do to serve as a driver. It runs statements, and writes none.

#[cfg(feature = "diesel-async")]
pub mod diesel_async;
#[cfg(feature = "sea-orm")]
pub mod sea_orm;
#[cfg(feature = "sqlx")]
pub mod sqlx;

use std::fmt;

use async_trait::async_trait;
use txoutbox_core::{BoxError, Bytes, Error, ErrorKind, Result};

use crate::dialect::Dialect;

/// A transaction that the caller has open. Enqueue needs this.
///
/// Use it as a bound. Only our drivers implement it, [`Begin`] and [`Pool`].
#[async_trait]
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a transaction on `{D}`",
    note = "pass the transaction that does the business write, not a pool; each driver has its own feature"
)]
pub trait Transaction<D>: Send {
    /// Runs a statement with parameters, and returns how many rows it matched. It fails with
    /// [`outside_transaction`] if no transaction is open.
    #[doc(hidden)]
    async fn run(&mut self, statement: Statement) -> Result<u64>;

    /// Like [`run`](Self::run), for a statement that cannot be prepared.
    #[doc(hidden)]
    async fn run_unprepared(&mut self, sql: &str) -> Result<()>;
}

/// A pool that begins transactions. The inbox needs this.
#[async_trait]
pub trait Begin<D>: Send + Sync {
    /// Dropping it rolls it back.
    type Transaction: Transaction<D>;

    /// Begins a transaction that will write. If this is cancelled, no connection may return to the
    /// pool inside a transaction.
    #[doc(hidden)]
    async fn begin_writing(&self) -> Result<Self::Transaction>;

    /// Commits it.
    #[doc(hidden)]
    async fn commit(transaction: Self::Transaction) -> Result<()>;
}

/// A pool that runs single statements, each in a transaction of its own. The store and the
/// migrations need this.
///
/// A connection whose statement failed or was cancelled is closed. It may be stalled, inside a
/// transaction, or attached to a server that has become read-only.
#[async_trait]
pub trait Pool<D>: Send + Sync + 'static {
    /// Runs a query whose columns are integers, text and bytes.
    #[doc(hidden)]
    async fn query(&self, sql: &str) -> Result<Vec<Record>>;

    /// Runs statements that return nothing.
    #[doc(hidden)]
    async fn execute(&self, sql: &str) -> Result<()>;

    /// Runs a script, which is atomic where the database has transactional DDL.
    #[doc(hidden)]
    async fn script(&self, sql: &str) -> Result<()> {
        self.execute(sql).await
    }
}

/// SQL and its parameters.
#[non_exhaustive]
pub struct Statement {
    /// The text, with [`Dialect::placeholder`]s.
    pub sql: String,
    /// The parameters, in order.
    pub params: Vec<Param>,
    /// Whether the same text will come again, so that it is worth keeping prepared.
    pub recurs: bool,
}

impl Statement {
    /// Starts a statement, to which [`bind`](Self::bind) adds parameters.
    pub fn new() -> Self {
        Self { sql: String::new(), params: Vec::new(), recurs: true }
    }

    /// Adds a parameter, and returns its placeholder. Use placeholders in the order of these calls.
    pub fn bind<D: Dialect>(&mut self, param: impl Into<Param>) -> String {
        self.params.push(param.into());
        D::placeholder(self.params.len())
    }

    /// Sets the text.
    #[must_use]
    pub fn with_sql(self, sql: String) -> Self {
        Self { sql, ..self }
    }
}

impl Default for Statement {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Statement").field("sql", &self.sql).finish_non_exhaustive()
    }
}

/// A statement's parameter.
#[expect(missing_debug_implementations, reason = "it holds payloads")]
pub enum Param {
    /// A 64-bit integer.
    Int(i64),
    /// Text, or NULL.
    Text(Option<String>),
    /// Bytes, or NULL.
    Bytes(Option<Bytes>),
}

impl From<i64> for Param {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}

impl From<&str> for Param {
    fn from(value: &str) -> Self {
        Some(value).into()
    }
}

impl From<Option<&str>> for Param {
    fn from(value: Option<&str>) -> Self {
        Self::Text(value.map(str::to_owned))
    }
}

/// One column of a [`Record`].
#[expect(missing_debug_implementations, reason = "it holds payloads")]
pub enum Value {
    /// NULL.
    Null,
    /// Any integer.
    Int(i64),
    /// Bytes, or text that may not be valid.
    Bytes(Vec<u8>),
}

/// A row of a query's result, read from left to right. A value of another type reads as NULL.
#[expect(missing_debug_implementations, reason = "it holds payloads")]
pub struct Record(std::vec::IntoIter<Value>);

impl Record {
    /// A record of these values.
    pub fn new(values: Vec<Value>) -> Self {
        Self(values.into_iter())
    }

    /// The next column, as an integer.
    pub fn optional_int(&mut self) -> Option<i64> {
        match self.0.next()? {
            Value::Int(value) => Some(value),
            _ => None,
        }
    }

    /// The next column, or 0.
    pub fn int(&mut self) -> i64 {
        self.optional_int().unwrap_or(0)
    }

    /// The next column, or 0 if it does not fit.
    pub fn count<T: TryFrom<i64> + Default>(&mut self) -> T {
        self.int().try_into().unwrap_or_default()
    }

    /// The next column, as bytes.
    pub fn bytes(&mut self) -> Option<Vec<u8>> {
        match self.0.next()? {
            Value::Bytes(value) => Some(value),
            _ => None,
        }
    }

    /// The next column, as text to show.
    pub fn optional_text(&mut self) -> Option<String> {
        self.bytes().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The next column, or empty text.
    pub fn text(&mut self) -> String {
        self.optional_text().unwrap_or_default()
    }
}

/// The error for a connection that has no transaction open.
pub fn outside_transaction() -> Error {
    let message =
        "the connection is not in a transaction; begin one, so that the message commits with your write";
    Error::new(ErrorKind::InvalidInput, message)
}

/// Wraps a driver's error, with advice for its kind.
pub fn database_error(kind: ErrorKind, cause: impl Into<BoxError>) -> Error {
    let message = match kind {
        ErrorKind::Schema => "a table or column is missing; check the table name, and run `outbox migrate`",
        ErrorKind::Config => "the database refused access; check the URL, the password and the grants",
        ErrorKind::Unavailable => {
            "the database cannot be reached or cannot write; check that it runs, and the URL"
        }
        ErrorKind::Conflict => "the transaction conflicted with another; run it again",
        ErrorKind::Duplicate => "the row already exists",
        _ => "the database refused the statement",
    };
    Error::new(kind, message).with_source(cause)
}
