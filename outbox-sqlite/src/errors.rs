//! SQLite's errors, by extended and then by primary result code.

use txoutbox_core::ErrorKind::{Config, Conflict, Other, Schema, Unavailable};
use txoutbox_sql::diagnosis::Cause;
use txoutbox_sql::error_table::{ErrorTable, KnownError};

const ERROR: &str = "1";
const PERM: &str = "3";
const BUSY: &str = "5";
const LOCKED: &str = "6";
const NOMEM: &str = "7";
const READONLY: &str = "8";
const INTERRUPT: &str = "9";
const IOERR: &str = "10";
const FULL: &str = "13";
const CANTOPEN: &str = "14";
const PROTOCOL: &str = "15";
const NOTADB: &str = "26";
const READONLY_RECOVERY: &str = "264";

pub(crate) const ERRORS: ErrorTable = ErrorTable::new(&[
    KnownError::new(BUSY, Unavailable).in_handler(Conflict).cause(Cause::Locked),
    KnownError::new(IOERR, Unavailable).in_handler(Unavailable),
    KnownError::new(FULL, Unavailable).in_handler(Unavailable).cause(Cause::DiskFull),
    KnownError::new(LOCKED, Unavailable),
    KnownError::new(NOMEM, Unavailable),
    KnownError::new(INTERRUPT, Unavailable),
    KnownError::new(PROTOCOL, Unavailable),
    KnownError::new(READONLY_RECOVERY, Unavailable).cause(Cause::ReadOnly),
    KnownError::new(PERM, Config),
    KnownError::new(READONLY, Config).cause(Cause::ReadOnly),
    KnownError::new(CANTOPEN, Config).cause(Cause::NoFile),
    KnownError::new(NOTADB, Config).cause(Cause::NotADatabase),
    // Every mistake in a statement has this code.
    KnownError::new(ERROR, Other).general(),
    KnownError::new("", Schema).begins(&["no such table", "no such column"]),
    KnownError::new("", Other).cause(Cause::NoSchema).begins(&["unknown database"]),
]);
