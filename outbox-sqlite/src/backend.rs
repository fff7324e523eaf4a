use txoutbox_core::Result;
use txoutbox_core::consumer::Batch;
use txoutbox_sql::backend::Backend;
use txoutbox_sql::database::Database;
use txoutbox_sql::finding::Check;
use txoutbox_sql::operations::rows_as_json;
use txoutbox_sql::statement::Statement;
use txoutbox_sql::{Severity, holes};

use crate::Sqlite;

impl Backend for Sqlite {
    type Memory = ();

    const CHECKS: &[Check] = &[Check { name: "journal mode", severity: Severity::Warning, fine: "WAL" }];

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
