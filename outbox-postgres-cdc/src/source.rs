//! A table of another shape that is read from the log.

use std::collections::BTreeMap;

use txoutbox_adopt::{Adoption, Field, Rows, Shape, Source};
use txoutbox_core::{ErrorKind, Result};
use txoutbox_postgres::Postgres;
use txoutbox_sql::database::Database;
use txoutbox_sql::holes;

use crate::error::fatal;

/// For each field, its column's name and then its former names.
type Names = BTreeMap<String, Vec<String>>;

/// The log has a row under the names that its columns had at the time, so the publication's comment keeps
/// those. It also tells a column that was renamed from one that the table never had.
pub(crate) struct SourceTable {
    pub shape: Shape,
    pub names: Names,
}

impl SourceTable {
    pub(crate) async fn discover(
        database: &Database<Postgres>,
        slot: &str,
        adoption: &Adoption,
    ) -> Result<Self> {
        let shape = Shape::discover(database, adoption).await?;
        if shape.column(Field::Payload).is_some_and(|column| column.is(&["large_object"])) {
            return Err(fatal(
                "the source table's payload is a large object, which the log does not carry; use `outbox adopt`",
            ));
        }
        let present = database.columns(shape.schema.as_deref(), &shape.name).await?;
        let mut former = recorded(database, slot).await?;
        former
            .values_mut()
            .for_each(|names| names.retain(|name| present.iter().all(|column| column.name != *name)));

        let mut names = Names::new();
        for (field, source) in shape.fields.iter().filter(|(field, _)| **field != Field::CreatedAt) {
            let former = former.remove(&field.to_string()).unwrap_or_default();
            if let Source::Column(column, _) = source {
                names.insert(field.to_string(), [vec![column.name.clone()], former].concat());
            }
        }
        for (field, former) in former {
            if let Some(name) =
                former.first().filter(|_| shape.absent.iter().all(|absent| absent.to_string() != field))
            {
                return Err(fatal(format!(
                    "the {field} of {} was its column {name}, which is gone; give --map {field}=COLUMN if it was renamed, or \
                     --map {field}= to do without",
                    shape.name
                )));
            }
        }
        Ok(Self { shape, names })
    }

    pub(crate) async fn record(&self, database: &Database<Postgres>, slot: &str) -> Result<()> {
        if recorded(database, slot).await? == self.names {
            return Ok(());
        }
        match database
            .execute(
                "comment_on_publication",
                &holes![slot, comment = serde_json::json!(self.names).to_string()],
            )
            .await
        {
            // Without the record, a key that is renamed later would pass for one that the table never had.
            Err(error) if error.kind() == ErrorKind::Config => Err(fatal(
                "cannot record the source table's columns; run `outbox create-slot` with the same options, as the \
                 publication's owner",
            )),
            result => result,
        }
    }

    /// The statements that copy its waiting rows. Their version of 1 tells the log's reader that they are not new.
    pub(crate) fn copy(&self, database: &Database<Postgres>) -> Result<Vec<String>> {
        let rows = Rows { database, shape: &self.shape };
        let mut values = rows.values("a")?;
        let derived = holes![event_id = database.sql("derived_event_id", &values)?];
        values.retain(|(name, _)| *name != "event_id");
        values.extend(derived);
        Ok(vec![rows.helpers()?, rows.copy(&values, "1 = 1", None, 1)?])
    }
}

/// A comment that someone else wrote is no record.
async fn recorded(database: &Database<Postgres>, slot: &str) -> Result<Names> {
    let comment =
        database.column::<Option<String>>("publication_comment", &holes![slot]).await?.pop().flatten();
    Ok(comment.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default())
}
