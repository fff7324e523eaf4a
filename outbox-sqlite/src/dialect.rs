use std::sync::LazyLock;

use txoutbox_core::Result;
use txoutbox_core::consumer::Batch;
use txoutbox_sql::database::Database;
use txoutbox_sql::error_table::ErrorTable;
use txoutbox_sql::finding::Check;
use txoutbox_sql::operations::rows_as_json;
use txoutbox_sql::statement::{Statement, Statements, Syntax};
use txoutbox_sql::{Dialect, Severity, holes};

use crate::errors::ERRORS;

/// SQLite's SQL.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sqlite;

impl Dialect for Sqlite {
    type Memory = ();

    const NAME: &str = "SQLite";
    const SYNTAX: Syntax = Syntax::STANDARD;
    const ERRORS: ErrorTable = ERRORS;
    const MIGRATIONS: &[&str] = &[
        include_str!("../migrations/0001.sql"),
        include_str!("../migrations/0002.sql"),
        include_str!("../migrations/0003.sql"),
    ];
    const MIGRATES_AT_ONCE: bool = true;
    const COMPANIONS: &[&str] = &["_relays", "_pauses", "_inbox", "_inbox_versions"];
    const EVENT_ID_INDEX: &str = ".event_id";
    const ONE_WRITER: bool = true;
    const CHECKS: &[Check] = &[Check { name: "journal mode", severity: Severity::Warning, fine: "WAL" }];

    fn statements() -> &'static Statements {
        static STATEMENTS: LazyLock<Statements> = LazyLock::new(|| {
            Statements::new(
                Sqlite::SYNTAX,
                &[
                    include_str!("../sql/shared.sql"),
                    include_str!("../sql/records.sql"),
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
                Sqlite::SYNTAX,
                &[
                    include_str!("../sql/shared.sql"),
                    include_str!("../sql/records.sql"),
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

    #[cfg(feature = "sqlx")]
    fn error_codes(cause: &(dyn std::error::Error + 'static)) -> Option<Vec<String>> {
        use txoutbox_sql::drivers::sqlx::{SqlxDialect, refusal};
        refusal(cause).map(Self::codes)
    }

    fn stage_arrivals(database: &Database<Self>, batch: &Batch) -> Result<Statement> {
        // `substr` of an empty blob is NULL, which would turn an empty payload into a tombstone.
        let mut headers = vec![0];
        let mut payloads = vec![0];
        let rows =
            rows_as_json(batch, |bytes| append(&mut headers, bytes), |bytes| append(&mut payloads, bytes))?;
        database.stage_arrivals(&holes![rows, headers = &headers[..], payloads = &payloads[..]])
    }
}

/// Returns the start and the length by which `substr` finds `bytes`.
fn append(joined: &mut Vec<u8>, bytes: &[u8]) -> [usize; 2] {
    let start = joined.len() + 1;
    joined.extend_from_slice(bytes);
    [start, bytes.len()]
}
