//! `audit`.

use anyhow::Result;
use serde_json::json;
use txoutbox::Admin;

use crate::output;

const PAGE: usize = 1000;

/// Prints a page at a time, so any number of records fits in memory.
pub(super) async fn list(admin: &dyn Admin, limit: usize, as_json: bool) -> Result<()> {
    let mut left = if limit == 0 { usize::MAX } else { limit };
    let mut before = None;
    loop {
        let records = admin.audit(before, left.min(PAGE)).await?;
        if as_json {
            let values = records.iter().map(|record| {
                json!({
                    "id": record.id.to_string(),
                    "at": output::time(record.at),
                    "user": record.by.name,
                    "via": record.by.via,
                    "action": record.action,
                    "target": record.target,
                    "count": record.count,
                    "reason": record.by.reason,
                })
            });
            output::elements(values, before.is_none())?;
        } else {
            let heading = ["WHEN", "WHO", "VIA", "ACTION", "COUNT", "REASON", "OF WHAT"].map(str::to_owned);
            let rows = records.iter().cloned().map(|record| {
                let action = record.action.to_string();
                let count = record.count.to_string();
                [
                    output::time(record.at),
                    record.by.name,
                    record.by.via,
                    action,
                    count,
                    record.by.reason.unwrap_or_default(),
                    record.target,
                ]
            });
            output::table(before.is_none().then_some(heading).into_iter().chain(rows))?;
        }
        left -= records.len();
        before = records.last().map(|record| record.id).or(before);
        if left == 0 && !admin.audit(before, 1).await?.is_empty() {
            tracing::info!("there are more records; raise --limit, or give 0 for all");
        }
        if left == 0 || records.len() < PAGE || output::reader_has_left() {
            return if as_json { output::end_of_elements(before.is_none()) } else { Ok(()) };
        }
    }
}
