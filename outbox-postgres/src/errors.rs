//! PostgreSQL's errors, by SQLSTATE.
//!
//! The words serve only diesel, which drops the code of a failed login, and whose errors `anyhow` hides.

use txoutbox_core::ErrorKind::{Config, Conflict, Duplicate, InvalidInput, Other, Schema, Unavailable};
use txoutbox_sql::diagnosis::Cause;
use txoutbox_sql::error_table::{ErrorTable, KnownError};

const fn conflict(code: &'static str) -> KnownError {
    KnownError::new(code, Conflict).in_handler(Conflict)
}

const fn outage(code: &'static str) -> KnownError {
    KnownError::new(code, Unavailable).in_handler(Unavailable)
}

pub(crate) const ERRORS: ErrorTable = ErrorTable::new(&[
    KnownError::new("23505", Duplicate),
    // The database's encoding lacks a character.
    KnownError::new("22P05", InvalidInput),
    KnownError::new("22021", InvalidInput),
    KnownError::new("42P01", Schema),
    KnownError::new("42703", Schema),
    KnownError::new("42883", Other).cause(Cause::NoRoutine),
    KnownError::new("28*", Config).cause(Cause::Login).begins(&[
        "password authentication failed",
        "pg_hba.conf",
        "role \"",
    ]),
    KnownError::new("42501", Config).cause(Cause::Grant).begins(&["permission denied"]),
    KnownError::new("3D*", Config).cause(Cause::NoDatabase).begins(&["database * does not exist"]),
    KnownError::new("3F*", Config).cause(Cause::NoSchema),
    conflict("40*").begins(&["deadlock detected", "could not serialize access"]),
    conflict("55P03").begins(&["could not obtain lock"]),
    // A handler's timeout is retried as a conflict is, because it says nothing about other events.
    outage("57014").in_handler(Conflict).cause(Cause::Timeout).begins(&["canceling statement due to"]),
    outage("25006").cause(Cause::ReadOnly).begins(&[
        "cannot execute * in a read-only transaction",
        "cannot execute * * in a read-only transaction",
        "cannot execute SELECT FOR",
    ]),
    outage("53100").cause(Cause::DiskFull).begins(&["could not extend file"]),
    outage("53300")
        .cause(Cause::TooManyConnections)
        .begins(&["too many connections for", "sorry, too many clients"]),
    // The server has ended a transaction that was idle, or too long.
    outage("25P03"),
    outage("25P04"),
    // Another process has the slot.
    outage("55006"),
    outage("08*"),
    outage("53*"),
    outage("57*"),
    outage("58*"),
    outage("72*"),
]);
