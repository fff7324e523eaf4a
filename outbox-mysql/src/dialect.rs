use std::sync::LazyLock;

use async_trait::async_trait;
use txoutbox_core::{Error, ErrorKind, Result};
use txoutbox_sql::database::Database;
use txoutbox_sql::error_table::ErrorTable;
use txoutbox_sql::finding::Check;
use txoutbox_sql::statement::{Statements, Syntax};
use txoutbox_sql::{Dialect, Finding, Severity};

use crate::errors::ERRORS;
use crate::settings::Settings;

/// The SQL of MySQL and MariaDB.
#[derive(Clone, Copy, Debug, Default)]
pub struct MySql;

/// Under REPEATABLE READ our writes would lock the gaps that writers insert into. This form lasts
/// for one transaction, so the session stays as it was.
pub(crate) const READ_COMMITTED: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED";

#[async_trait]
impl Dialect for MySql {
    type Memory = ();

    const NAME: &str = "MySQL";
    /// Hex means the same under every `sql_mode`.
    const SYNTAX: Syntax = Syntax {
        quote: '`',
        text: |value| format!("_utf8mb4 {}", (Syntax::STANDARD.key)(value.as_bytes())),
        ..Syntax::STANDARD
    };
    const ERRORS: ErrorTable = ERRORS;
    const MIGRATIONS: &[&str] = &[
        include_str!("../migrations/0001.sql"),
        include_str!("../migrations/0002.sql"),
        include_str!("../migrations/0003.sql"),
    ];
    const COMPANIONS: &[&str] = &["_relays", "_pauses", "_inbox", "_inbox_versions", "_key_locks"];
    const EVENT_ID_INDEX: &str = "_event_id'";
    const HANG_UP: &str = "KILL CONNECTION_ID()";
    /// This statement fails with the number of the last statement's error as its text.
    const ASK_FOR_THE_FAULT: &str = "GET DIAGNOSTICS @txoutbox_count = NUMBER; \
        GET DIAGNOSTICS CONDITION 1 @txoutbox_error = MYSQL_ERRNO; \
        SET @txoutbox_error = CONCAT('txoutbox asked for error ', IF(@txoutbox_count > 0, @txoutbox_error, 0)); \
        SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = @txoutbox_error";
    const CHECKS: &[Check] = &[
        Check { name: "primary", severity: Severity::Problem, fine: "takes writes" },
        Check { name: "transactions", severity: Severity::Warning, fine: "none open for over a minute" },
    ];

    /// These migrations are released, so their files cannot change.
    fn never_lowering(migration: String) -> String {
        migration
            .replace(
                "ON DUPLICATE KEY UPDATE version = 1;",
                "ON DUPLICATE KEY UPDATE version = GREATEST(version, 1);",
            )
            .replace("usable_from = 1 WHERE one = TRUE;", "usable_from = 1 WHERE one = TRUE AND version < 2;")
    }

    fn statements() -> &'static Statements {
        static STATEMENTS: LazyLock<Statements> = LazyLock::new(|| {
            Statements::new(
                MySql::SYNTAX,
                &[
                    include_str!("../sql/shared.sql"),
                    include_str!("../sql/records.sql"),
                    include_str!("../sql/vitess.sql"),
                    include_str!("../sql/read.sql"),
                    include_str!("../sql/write.sql"),
                    include_str!("../sql/links.sql"),
                    include_str!("../sql/service.sql"),
                    include_str!("../sql/inspect.sql"),
                    include_str!("../sql/schema.sql"),
                    include_str!("../sql/fleet.sql"),
                ],
            )
        });
        &STATEMENTS
    }

    fn received_statements() -> &'static Statements {
        static STATEMENTS: LazyLock<Statements> = LazyLock::new(|| {
            Statements::new(
                MySql::SYNTAX,
                &[
                    include_str!("../sql/shared.sql"),
                    include_str!("../sql/records.sql"),
                    include_str!("../sql/vitess.sql"),
                    include_str!("../sql/received/intake.sql"),
                    include_str!("../sql/received/early.sql"),
                    include_str!("../sql/received/skipped.sql"),
                    include_str!("../sql/received/relay.sql"),
                    include_str!("../sql/received/operator.sql"),
                ],
            )
        });
        &STATEMENTS
    }

    /// The statement commits by itself. `COMMIT` uses up the isolation level if it did not.
    fn isolate(sql: &str) -> String {
        format!("{READ_COMMITTED}; {}; COMMIT", sql.trim_end().trim_end_matches(';'))
    }

    #[cfg(feature = "sqlx")]
    fn error_codes(cause: &(dyn std::error::Error + 'static)) -> Option<Vec<String>> {
        use txoutbox_sql::drivers::sqlx::{SqlxDialect, refusal};
        refusal(cause).map(Self::codes)
    }

    fn hidden_fault(answer: &Error, _: &str) -> Option<ErrorKind> {
        let answer = format!("{answer:#}");
        let (_, rest) = answer.split_once("txoutbox asked for error ")?;
        let number = rest.split(|character: char| !character.is_ascii_digit()).next()?;
        Some(ERRORS.handler_fault(&[number]))
    }

    async fn engine_fault(database: &Database<Self>) -> Result<Option<String>> {
        database.misconnection().await?;
        Ok(Settings::read(database).await?.engine_fault().map(str::to_owned))
    }

    async fn diagnose(database: &Database<Self>) -> Result<Vec<Finding>> {
        let fine = "wait for the disk; a failover keeps them only with semi-synchronous or group replication";
        Ok(vec![Finding::new(
            "commits",
            Severity::Warning,
            Settings::read(database).await?.commit_fault(),
            fine,
        )])
    }
}
