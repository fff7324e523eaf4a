//! What a driver's error means, in the same words whatever the driver.

use txoutbox_core::{BoxError, Error, ErrorKind};

/// What went wrong, where that is known more exactly than its [`ErrorKind`].
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "`advice` describes each")]
pub enum Cause {
    Url,
    Tls,
    Login,
    Grant,
    NoDatabase,
    NoSchema,
    NoRoutine,
    NoFile,
    NotADatabase,
    ReadOnly,
    DiskFull,
    Locked,
    Timeout,
    TooManyConnections,
    PoolBusy,
    PoolClosed,
}

impl Cause {
    fn advice(self) -> &'static str {
        match self {
            Self::Url => "the connection's settings cannot be used; check the URL",
            Self::Tls => "TLS with the database failed; check the URL's TLS mode, and the certificates",
            Self::Login => {
                "the database refused the login; check the user, the password and the hosts it admits"
            }
            Self::Grant => "this role lacks a right; grant it, or use a role that has it",
            Self::NoDatabase => "the database does not exist; check its name in the URL, or create it",
            Self::NoSchema => "the schema does not exist; check the table's name, or run CREATE SCHEMA",
            Self::NoRoutine => "a function is missing; check the table's name, and run `outbox migrate`",
            Self::NoFile => "the database's file cannot be opened; check its folder and its permissions",
            Self::NotADatabase => "the file is not a SQLite database; check its path",
            Self::ReadOnly => "the database is read-only; connect to one that can be written",
            Self::DiskFull => "the database has run out of space",
            Self::Locked => "another connection holds the database's write lock",
            Self::Timeout => "the database cancelled the statement; check its statement timeout",
            Self::TooManyConnections => {
                "the database has no connection to spare; raise its limit, or use smaller pools"
            }
            Self::PoolBusy => {
                "the pool had no connection in time; check its size, and that the database answers"
            }
            Self::PoolClosed => "the pool has been closed",
        }
    }
}

/// An error's kind, which decides what the relay does, and its cause, which tells a person what to do.
#[derive(Clone, Copy, Debug)]
pub struct Diagnosis {
    /// What the relay goes by.
    pub kind: ErrorKind,
    /// What a person is told, if it is known.
    pub cause: Option<Cause>,
}

impl From<ErrorKind> for Diagnosis {
    fn from(kind: ErrorKind) -> Self {
        Self { kind, cause: None }
    }
}

impl Diagnosis {
    /// An error whose cause is known.
    pub fn new(kind: ErrorKind, cause: Cause) -> Self {
        Self { kind, cause: Some(cause) }
    }

    /// Wraps a driver's error.
    pub fn error(self, source: impl Into<BoxError>) -> Error {
        let message = match (self.kind, self.cause) {
            (ErrorKind::Conflict, _) => "the transaction conflicted with another; run it again",
            (ErrorKind::Duplicate, _) => "the row already exists",
            (_, Some(cause)) => cause.advice(),
            (ErrorKind::Schema, _) => {
                "a table or column is missing; check the table name, and run `outbox migrate`"
            }
            (ErrorKind::Config, _) => "the database refused this connection or statement",
            (ErrorKind::Unavailable, _) => {
                "the database cannot be reached or cannot write; check that it runs, and the URL"
            }
            _ => "the database refused the statement",
        };
        Error::new(self.kind, message).with_source(source)
    }
}
