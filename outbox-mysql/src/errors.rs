//! The errors of MySQL and MariaDB, by number and then by SQLSTATE.
//!
//! One SQLSTATE covers a full disk and a failed CHECK alike, so only a number takes the blame off a handler. The words
//! serve diesel, which drops the number.

use txoutbox_core::ErrorKind::{Config, Conflict, Other, Schema, Unavailable};
use txoutbox_sql::diagnosis::Cause;
use txoutbox_sql::error_table::{ErrorTable, KnownError};

const fn conflict(number: &'static str) -> KnownError {
    KnownError::new(number, Conflict).in_handler(Conflict)
}

const fn outage(number: &'static str) -> KnownError {
    KnownError::new(number, Unavailable).in_handler(Unavailable)
}

/// A handler's timeout is retried as a conflict is, because it says nothing about other events.
const fn timeout(number: &'static str) -> KnownError {
    KnownError::new(number, Unavailable).in_handler(Conflict).cause(Cause::Timeout)
}

const fn refused(number: &'static str, cause: Cause) -> KnownError {
    KnownError::new(number, Config).cause(cause)
}

const ROWS: &[KnownError] = &[
    conflict("1020").begins(&["Record has changed since last read"]),
    conflict("1205").begins(&["Lock wait timeout exceeded"]),
    conflict("1213"),
    conflict("3572").begins(&["Statement aborted because lock(s)"]),
    timeout("1317").begins(&["Query execution was interrupted"]),
    timeout("1969"),
    timeout("3024"),
    outage("1021").cause(Cause::DiskFull).begins(&["Disk full"]),
    outage("1114").cause(Cause::DiskFull).begins(&["The table * is full"]),
    outage("1040").cause(Cause::TooManyConnections).begins(&["Too many connections"]),
    outage("1203").cause(Cause::TooManyConnections).begins(&["User * already has more than"]),
    outage("1290").cause(Cause::ReadOnly).begins(&[
        "The * server is running with the --read-only",
        "The * server is running with the --super-read-only",
    ]),
    outage("1836").cause(Cause::ReadOnly).begins(&["Running in read-only mode"]),
    // The server is shutting down.
    outage("1053"),
    // The statement is larger than a packet.
    KnownError::new("1153", Unavailable),
    KnownError::new("1226", Unavailable)
        .cause(Cause::TooManyConnections)
        .begins(&["User * has exceeded the"]),
    KnownError::new("1461", Unavailable).begins(&["Can't create more than max_prepared_stmt_count"]),
    refused("1046", Cause::NoDatabase).begins(&["No database selected"]),
    refused("1049", Cause::NoDatabase).begins(&["Unknown database"]),
    refused("1045", Cause::Login).begins(&["Access denied for user * (using password:"]),
    refused("1130", Cause::Login).begins(&["Host * is not allowed to connect"]),
    refused("1862", Cause::Login).begins(&["Your password has expired"]),
    refused("3118", Cause::Login).begins(&["Access denied for user * Account is locked"]),
    refused("4151", Cause::Login).begins(&["Access denied, this account is locked"]),
    refused("3159", Cause::Tls).begins(&["Connections using insecure transport"]),
    refused("1044", Cause::Grant).begins(&["Access denied"]),
    refused("1142", Cause::Grant).begins(&["* command denied to user"]),
    refused("1143", Cause::Grant),
    refused("1227", Cause::Grant),
    refused("1370", Cause::Grant),
    KnownError::new("1419", Config).begins(&["You do not have the SUPER privilege"]),
    KnownError::new("1449", Config).begins(&["The user specified as a definer"]),
    KnownError::new("1665", Config).begins(&["Cannot execute statement: impossible to write to binary log"]),
    KnownError::new("1820", Config).begins(&["You must reset your password", "You must SET PASSWORD"]),
    KnownError::new("1176", Schema).begins(&["Key * doesn't exist in table"]),
    KnownError::new("1060", Other).begins(&["Duplicate column name"]),
    KnownError::new("1064", Other).begins(&["You have an error in your SQL syntax"]),
    KnownError::new("1066", Other).begins(&["Not unique table/alias"]),
    KnownError::new("1305", Other).begins(&["SAVEPOINT"]),
    KnownError::new("42S02", Schema),
    KnownError::new("42S22", Schema),
    KnownError::new("40001", Conflict),
    KnownError::new("25006", Unavailable).cause(Cause::ReadOnly),
    KnownError::new("HY001", Unavailable),
    KnownError::new("08S01", Unavailable),
    refused("28000", Cause::Login),
    refused("3D000", Cause::NoDatabase),
    KnownError::new("08004", Unavailable).general(),
    KnownError::new("42000", Config).general(),
    KnownError::new("70100", Unavailable).general(),
    KnownError::new("HY000", Unavailable).general(),
];

/// Vitess puts the tablet's name before a message, and the statement with its parameters after it.
pub(crate) const ERRORS: ErrorTable = ErrorTable {
    rows: ROWS,
    without_prefix: |text| match text.split_once(" desc = ") {
        Some((tablet, message)) if tablet.starts_with("target: ") => message,
        _ => text,
    },
    without_values: |text| text.split_once(": Sql: \"").map_or(text, |(message, _)| message),
};
