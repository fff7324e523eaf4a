use std::sync::LazyLock;

use txoutbox_core::ErrorKind;
use txoutbox_sql::diagnosis::Cause;
use txoutbox_sql::dialect::Dialect;
use txoutbox_sql::statement::{Statements, Syntax};

/// SQLite's SQL.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sqlite;

impl Syntax for Sqlite {
    fn text(value: &str) -> String {
        format!("CAST({} AS TEXT)", Self::key(value.as_bytes()))
    }
}

impl Dialect for Sqlite {
    const MIGRATIONS: &[&str] = &[
        include_str!("../migrations/0001.sql"),
        include_str!("../migrations/0002.sql"),
        include_str!("../migrations/0003.sql"),
    ];
    const COMPANIONS: &[&str] = &["_relays", "_pauses", "_inbox", "_inbox_versions"];
    const EVENT_ID_INDEX: &str = ".event_id";
    const ONE_WRITER: bool = true;
    const CAUSES: &[(&str, &str, Cause)] = &[
        ("", "unable to open database file", Cause::NoFile),
        ("", "file is not a database", Cause::NotADatabase),
        ("", "readonly database", Cause::ReadOnly),
        ("", "database or disk is full", Cause::DiskFull),
        ("", "database is locked", Cause::Locked),
        ("", "unknown database", Cause::NoSchema),
    ];

    #[cfg(feature = "sqlx")]
    fn fault(cause: &(dyn std::error::Error + 'static)) -> Option<ErrorKind> {
        let code: u32 = txoutbox_sql::drivers::sqlx::refusal(cause)?.code()?.parse().ok()?;
        Some(match code & 0xff {
            // BUSY
            5 => ErrorKind::Conflict,
            // IOERR and FULL
            10 | 13 => ErrorKind::Unavailable,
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

    fn classify(code: &str, text: &str) -> ErrorKind {
        // The low byte is the primary result code.
        let code = code.parse::<u32>().unwrap_or(0);
        match (code & 0xff, code) {
            // BUSY, LOCKED, NOMEM, INTERRUPT, IOERR, FULL and PROTOCOL, and READONLY during a recovery
            (5 | 6 | 7 | 9 | 10 | 13 | 15, _) | (_, 264) => ErrorKind::Unavailable,
            // PERM, READONLY, CANTOPEN and NOTADB
            (3 | 8 | 14 | 26, _) => ErrorKind::Config,
            (1, _) if text.contains("no such table") || text.contains("no such column") => ErrorKind::Schema,
            _ => ErrorKind::Other,
        }
    }
}
