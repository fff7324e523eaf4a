use std::sync::LazyLock;

use txoutbox_core::Error;
use txoutbox_core::ErrorKind::{self, Config, Conflict, Other, Schema, Unavailable};
use txoutbox_sql::diagnosis::Cause;
use txoutbox_sql::dialect::Dialect;
use txoutbox_sql::statement::{Statements, Syntax};

/// The SQL of MySQL and MariaDB.
#[derive(Clone, Copy, Debug, Default)]
pub struct MySql;

/// Under REPEATABLE READ our writes would lock the gaps that writers insert into. This form lasts
/// for one transaction, so the session stays as it was.
pub(crate) const READ_COMMITTED: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED";

/// The errors that their SQLSTATE would misplace, by number and, for a driver that drops that, by words.
const EXCEPTIONS: [(u16, &str, ErrorKind); 21] = [
    (1153, "message larger than max", Unavailable),
    (1305, "SAVEPOINT", Other),
    (1060, "Duplicate column name", Other),
    (1066, "Not unique table/alias", Other),
    (1203, "'max_user_connections' active connections", Unavailable),
    (1226, "has exceeded the", Unavailable),
    (1461, "max_prepared_stmt_count", Unavailable),
    (1020, "Record has changed since last read", Conflict),
    (1205, "Lock wait timeout exceeded", Conflict),
    (3572, "NOWAIT is set", Conflict),
    (1130, "is not allowed to connect", Config),
    (1419, "log_bin_trust_function_creators", Config),
    (1449, "specified as a definer", Config),
    (1665, "BINLOG_FORMAT = STATEMENT", Config),
    (1820, "before executing this statement", Config),
    (1862, "password has expired", Config),
    (3118, "Account is locked", Config),
    (3159, "insecure transport", Config),
    (4151, "account is locked", Config),
    (1176, "doesn't exist in table", Schema),
    (1064, "error in your SQL syntax", Other),
];

/// Whose fault a handler's error is. SQLSTATE HY000 also covers a failed CHECK and a missing default, so only numbers count.
fn fault_of(number: u16) -> ErrorKind {
    match number {
        1020 | 1205 | 1213 | 1317 | 1969 | 3024 | 3572 => Conflict,
        1021 | 1040 | 1053 | 1114 | 1203 | 1290 | 1836 => Unavailable,
        _ => ErrorKind::Handler,
    }
}

impl Syntax for MySql {
    const QUOTE: char = '`';

    /// Hex means the same under every `sql_mode`.
    fn text(value: &str) -> String {
        format!("_utf8mb4 {}", Self::key(value.as_bytes()))
    }
}

impl Dialect for MySql {
    const MIGRATIONS: &[&str] = &[
        include_str!("../migrations/0001.sql"),
        include_str!("../migrations/0002.sql"),
        include_str!("../migrations/0003.sql"),
    ];
    const COMPANIONS: &[&str] = &["_relays", "_pauses", "_inbox", "_inbox_versions", "_key_locks"];
    const EVENT_ID_INDEX: &str = "_event_id'";
    const HANG_UP: &str = "KILL CONNECTION_ID()";
    /// By words alone, because one SQLSTATE covers most of these, and diesel drops the number.
    const CAUSES: &[(&str, &str, Cause)] = &[
        ("", "Unknown database", Cause::NoDatabase),
        ("", "No database selected", Cause::NoDatabase),
        ("", "(using password:", Cause::Login),
        ("", "is not allowed to connect", Cause::Login),
        ("", "ccount is locked", Cause::Login),
        ("", "password has expired", Cause::Login),
        ("", "Access denied", Cause::Grant),
        ("", "command denied", Cause::Grant),
        ("", "insecure transport", Cause::Tls),
        ("", "read-only", Cause::ReadOnly),
        ("", "READ ONLY transaction", Cause::ReadOnly),
        ("", "Disk full", Cause::DiskFull),
        ("", "' is full", Cause::DiskFull),
        ("", "Query execution was interrupted", Cause::Timeout),
        ("", "Too many connections", Cause::TooManyConnections),
        ("", "max_user_connections", Cause::TooManyConnections),
    ];
    /// It fails with the number of the last statement's error as its text.
    const ASK_FOR_THE_FAULT: &str = "GET DIAGNOSTICS @txoutbox_count = NUMBER; \
        GET DIAGNOSTICS CONDITION 1 @txoutbox_error = MYSQL_ERRNO; \
        SET @txoutbox_error = CONCAT('txoutbox asked for error ', IF(@txoutbox_count > 0, @txoutbox_error, 0)); \
        SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = @txoutbox_error";

    #[cfg(feature = "sqlx")]
    fn fault(cause: &(dyn std::error::Error + 'static)) -> Option<ErrorKind> {
        let refusal = txoutbox_sql::drivers::sqlx::refusal(cause)?
            .try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>()?;
        Some(fault_of(refusal.number()))
    }

    fn hidden_fault(answer: &Error, _: &str) -> Option<ErrorKind> {
        let answer = format!("{answer:#}");
        let number = answer.split_once("txoutbox asked for error ")?.1;
        number.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok().map(fault_of)
    }

    fn statements() -> &'static Statements {
        static STATEMENTS: LazyLock<Statements> = LazyLock::new(|| {
            Statements::new(&[
                include_str!("../sql/shared.sql"),
                include_str!("../sql/records.sql"),
                include_str!("../sql/vitess.sql"),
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
                include_str!("../sql/vitess.sql"),
                include_str!("../sql/received/intake.sql"),
                include_str!("../sql/received/relay.sql"),
                include_str!("../sql/received/operator.sql"),
            ])
        });
        &STATEMENTS
    }

    fn classify(code: &str, text: &str) -> ErrorKind {
        let number = text.split(' ').next().and_then(|number| number.parse().ok());
        let is_it = |&&(known, words, _): &&_| {
            number.map_or_else(|| text.contains::<&str>(words), |number: u16| number == known)
        };
        EXCEPTIONS.iter().find(is_it).map_or_else(
            || match code {
                "42S02" | "42S22" => Schema,
                // 42000 covers a missing grant and an unknown database.
                "28000" | "42000" | "3D000" => Config,
                "40001" => Conflict,
                // HY000 covers a read-only server, a full disk and a statement's timeout.
                "HY000" | "HY001" | "25006" | "70100" | "08S01" | "08004" => Unavailable,
                _ => Other,
            },
            |&(.., kind)| kind,
        )
    }

    /// Vitess adds the statement and its parameters.
    fn without_values(error: &str) -> &str {
        error.split_once(": Sql: \"").map_or(error, |(before, _)| before)
    }

    /// The statement commits by itself. `COMMIT` uses up the isolation level if it did not.
    fn isolate(sql: &str) -> String {
        format!("{READ_COMMITTED}; {}; COMMIT", sql.trim_end().trim_end_matches(';'))
    }
}
