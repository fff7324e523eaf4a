use std::fmt::Write;
use std::sync::LazyLock;

use txoutbox_core::{Error, ErrorKind};
use txoutbox_sql::diagnosis::Cause;
use txoutbox_sql::dialect::{Dialect, HasLog};
use txoutbox_sql::statement::{Statements, Syntax, Type, Value};

use crate::array;

/// PostgreSQL's SQL.
#[derive(Clone, Copy, Debug, Default)]
pub struct Postgres;

/// A queue's statistics are always out of date, so the planner is held to the indexes. The lock
/// timeout is below the usual `deadlock_timeout`, so that we give way before a writer is aborted. A
/// `SQL_ASCII` database can hold any bytes, and would refuse a whole result for one that is not UTF-8.
/// A commit waits for the disk, because the log is confirmed and brokers are acknowledged on its word.
const SETTINGS: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_hashjoin = off; \
    SET LOCAL enable_mergejoin = off; SET LOCAL enable_sort = off; SET LOCAL jit = off; \
    SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL bytea_output = hex; SET LOCAL lock_timeout = 800; \
    SELECT WHERE getdatabaseencoding() = 'SQL_ASCII' AND set_config('client_encoding', 'SQL_ASCII', true) = '' \
    OR current_setting('synchronous_commit') = 'off' AND set_config('synchronous_commit', 'on', true) = '';";

/// For a transaction of several messages, which a frozen process must not keep open.
#[cfg(any(feature = "cdc", feature = "diesel-async", feature = "tokio-postgres"))]
pub(crate) fn bounded_settings() -> String {
    format!("{SETTINGS} SET LOCAL idle_in_transaction_session_timeout = '5s'")
}

impl Syntax for Postgres {
    fn text(value: &str) -> String {
        Self::key(value.as_bytes())
    }

    /// The escape syntax means the same whatever `standard_conforming_strings` is.
    fn key(value: &[u8]) -> String {
        let mut literal = String::from("E'");
        for chunk in value.utf8_chunks() {
            literal += &chunk.valid().replace('\\', "\\\\").replace('\'', "''").replace('\0', "\u{fffd}");
            chunk.invalid().iter().for_each(|byte| _ = write!(literal, "\\x{byte:02x}"));
        }
        literal + "'"
    }

    /// One literal, because the server reads that several times as fast as `ARRAY[…]`.
    fn list(values: &[Value<'_>], of: Type) -> Option<String> {
        let element = if of == Type::Int { "bigint" } else { "text" };
        Some(format!("{}::{element}[]", Self::key(&array::text_form(values, of)?)))
    }

    fn placeholder(number: usize) -> String {
        format!("${number}")
    }
}

impl HasLog for Postgres {}

impl Dialect for Postgres {
    const MIGRATIONS: &[&str] = &[
        include_str!("../migrations/0001.sql"),
        include_str!("../migrations/0002.sql"),
        include_str!("../migrations/0003.sql"),
    ];
    const COMPANIONS: &[&str] = &["_cdc", "_relays", "_pauses", "_inbox", "_inbox_versions", "_archive"];
    const EVENT_ID_INDEX: &str = "_event_id_key";
    const HANG_UP: &str = "ROLLBACK; SELECT pg_terminate_backend(pg_backend_pid())";
    const CAUSES: &[(&str, &str, Cause)] = &[
        ("28P01", "password authentication failed", Cause::Login),
        ("28000", "pg_hba.conf", Cause::Login),
        ("42501", "permission denied", Cause::Grant),
        ("3F000", "no schema has been selected", Cause::NoSchema),
        ("42883", "No function matches", Cause::NoRoutine),
        ("25006", "in a read-only transaction", Cause::ReadOnly),
        ("53100", "No space left", Cause::DiskFull),
        ("57014", "due to statement timeout", Cause::Timeout),
        ("53300", "too many c", Cause::TooManyConnections),
        ("28000", "role \"", Cause::Login),
        ("3D000", "\" does not exist", Cause::NoDatabase),
    ];
    /// A statement that fails has failed the whole transaction.
    const ASK_FOR_THE_FAULT: &str = "SELECT 1";

    /// The server does not say again what the error was. Its text counts only from the start, because it may quote a value.
    fn hidden_fault(_: &Error, cause: &str) -> Option<ErrorKind> {
        let begins_with = |starts: &[&str]| starts.iter().any(|start| cause.starts_with(start));
        if begins_with(&[
            "deadlock detected",
            "could not serialize access",
            "could not obtain lock",
            "canceling statement due to",
        ]) {
            Some(ErrorKind::Conflict)
        } else if begins_with(&["could not extend file"])
            || begins_with(&["cannot execute"]) && cause.ends_with("read-only transaction")
        {
            Some(ErrorKind::Unavailable)
        } else {
            None
        }
    }

    /// A statement's timeout is retried as a conflict is, because it says nothing about other events.
    #[cfg(any(feature = "sqlx", feature = "tokio-postgres"))]
    fn fault(cause: &(dyn std::error::Error + 'static)) -> Option<ErrorKind> {
        let code: Option<String> = None;
        #[cfg(feature = "sqlx")]
        let code = code.or_else(|| Some(txoutbox_sql::drivers::sqlx::refusal(cause)?.code()?.into_owned()));
        #[cfg(feature = "tokio-postgres")]
        let code = code.or_else(|| {
            Some(cause.downcast_ref::<tokio_postgres::error::DbError>()?.code().code().to_owned())
        });
        Some(match (Self::classify(code.as_ref()?, ""), &*code?) {
            (_, "57014") => ErrorKind::Conflict,
            (kind @ (ErrorKind::Conflict | ErrorKind::Unavailable), _) => kind,
            _ => ErrorKind::Handler,
        })
    }

    fn statements() -> &'static Statements {
        static STATEMENTS: LazyLock<Statements> = LazyLock::new(|| {
            Statements::new(&[
                include_str!("../sql/shared.sql"),
                include_str!("../sql/records.sql"),
                include_str!("../sql/read.sql"),
                include_str!("../sql/write.sql"),
                include_str!("../sql/service.sql"),
                include_str!("../sql/inspect.sql"),
                include_str!("../sql/schema.sql"),
                include_str!("../sql/adopt.sql"),
                include_str!("../sql/fleet.sql"),
                include_str!("../sql/cdc.sql"),
            ])
        });
        &STATEMENTS
    }

    fn received_statements() -> &'static Statements {
        static STATEMENTS: LazyLock<Statements> = LazyLock::new(|| {
            Statements::new(&[
                include_str!("../sql/shared.sql"),
                include_str!("../sql/records.sql"),
                include_str!("../sql/received/intake.sql"),
                include_str!("../sql/received/relay.sql"),
                include_str!("../sql/received/operator.sql"),
            ])
        });
        &STATEMENTS
    }

    fn classify(code: &str, _: &str) -> ErrorKind {
        match (code.get(..2).unwrap_or_default(), code) {
            (_, "23505") => ErrorKind::Duplicate,
            // The database's encoding lacks a character.
            (_, "22P05" | "22021") => ErrorKind::InvalidInput,
            (_, "42P01" | "42703") => ErrorKind::Schema,
            ("28" | "3D" | "3F", _) | (_, "42501") => ErrorKind::Config,
            ("40", _) | (_, "55P03") => ErrorKind::Conflict,
            ("08" | "53" | "57" | "58" | "72", _) | (_, "25006" | "25P03" | "25P04" | "55006") => {
                ErrorKind::Unavailable
            }
            _ => ErrorKind::Other,
        }
    }

    /// The statements of one simple query are one transaction.
    fn isolate(sql: &str) -> String {
        format!("{SETTINGS} {sql}")
    }
}
