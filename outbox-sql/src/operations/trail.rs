//! The audit trail. A change and its record are one transaction.

use txoutbox_core::admin::{Action, Actor, AuditRecord};
use txoutbox_core::{Error, ErrorKind, Result, Uuid};

use crate::database::Database;
use crate::holes;
use crate::record::Record;
use crate::statement::Hole;

/// One action under way, which may take many transactions.
#[derive(Debug)]
pub struct Trail {
    record: AuditRecord,
    /// How many of its parts are written.
    parts: usize,
}

impl<D: 'static> Database<D> {
    /// MySQL hides the table from a role that has no right on it, as after an upgrade.
    pub(crate) async fn require_trail(&self) -> Result<()> {
        if self.own_columns("_audit").await?.iter().any(|column| column == "acted_at") {
            return Ok(());
        }
        let message = format!(
            "actions cannot be recorded, so they are refused: the table {}_audit does not exist or this role cannot see it; \
             grant SELECT and INSERT on it",
            self.table
        );
        Err(Error::new(ErrorKind::Schema, message))
    }

    pub(crate) async fn begin_trail(&self, by: &Actor, action: Action, target: String) -> Result<Trail> {
        by.check()?;
        self.require_trail().await?;
        Ok(Trail { record: AuditRecord::new(by.clone(), action, target), parts: 0 })
    }

    /// `changed` is SQL. Only the first part repeats the texts that can be long.
    fn record(
        &self,
        AuditRecord { id, by, action, target, .. }: &AuditRecord,
        part: usize,
        changed: &str,
    ) -> Result<String> {
        let (target, reason) = if part == 0 { (&**target, by.reason.as_deref()) } else { ("", None) };
        let holes = holes![
            id = id.to_string(),
            part,
            actor = &*by.name,
            via = &*by.via,
            action = action.as_str(),
            target,
            reason,
            changed
        ];
        self.sql("record", &holes)
    }

    /// Runs a statement as a part of the action, and returns how many rows it changed.
    pub async fn change_on_record(&self, name: &str, holes: &[Hole<'_>], trail: &mut Trail) -> Result<u64> {
        let part = trail.parts;
        let record = self.record(&trail.record, part, &self.sql("rows_changed", &[])?)?;
        let discards = trail.record.action == Action::Discard;
        let script = self.sql("audited", &holes![change = self.sql(name, holes)?, record, discards])?;
        self.pool.script(&script).await?;
        trail.parts += 1;
        // Not every driver can count a script's rows.
        self.value("recorded", &holes![id = trail.record.id.to_string(), part]).await
    }

    /// Records an action that has run no statement.
    pub(crate) async fn end_trail(&self, trail: Trail, count: u64) -> Result<()> {
        if trail.parts > 0 {
            return Ok(());
        }
        self.pool.execute(&self.record(&trail.record, 0, &count.to_string())?).await
    }

    pub(crate) async fn audit(&self, before: Option<Uuid>, limit: usize) -> Result<Vec<AuditRecord>> {
        let decode = |row: &mut Record| {
            let mut by = Actor::new(row.get::<String>("actor")?).via(row.get::<String>("via")?);
            by.reason = row.get("reason")?;
            let mut record = AuditRecord::new(by, row.get::<String>("action")?.parse()?, row.get("target")?);
            record.id = row
                .get::<String>("id")?
                .parse()
                .map_err(|_| Error::new(ErrorKind::Other, "an id is no UUID"))?;
            record.at = row.get("acted_at")?;
            record.count = row.get("changed")?;
            Ok(record)
        };
        self.select("audit", &holes![before = before.map(|id| id.to_string()), limit], decode).await
    }
}
