//! What the database says about its own tables.

use txoutbox_core::{Error, ErrorKind, Result};

use crate::database::Database;
use crate::holes;

/// A column of any table.
#[derive(Clone, Debug)]
pub struct Column {
    /// Its name, unquoted.
    pub name: String,
    /// One of [`KINDS`](Self::KINDS), or `text` for any other type.
    pub kind: String,
    /// Whether a new row has a value there without being given one, or must be given one.
    pub filled: bool,
    /// Whether it can be read as a time.
    pub holds_time: bool,
}

impl Column {
    /// The types that are read in a way of their own. A `local_time` has no zone.
    pub const KINDS: [&str; 9] =
        ["integer", "boolean", "time", "local_time", "json", "jsonb", "binary", "uuid_bytes", "large_object"];

    /// Whether it is of one of these kinds.
    pub fn is(&self, kinds: &[&str]) -> bool {
        kinds.contains(&self.kind.as_str())
    }
}

impl<D: 'static> Database<D> {
    /// Lists a table's columns in their order, or none if there is no such table.
    pub async fn columns(&self, schema: Option<&str>, name: &str) -> Result<Vec<Column>> {
        self.select("columns", &holes![in_schema = schema, of_table = name], |record| {
            let name = record.get("name")?;
            let kind = record.get("kind")?;
            Ok(Column { name, kind, filled: record.get("filled")?, holds_time: record.get("holds_time")? })
        })
        .await
    }

    /// The names of the columns of the table, or of its companion with this suffix.
    pub(crate) async fn own_columns(&self, suffix: &str) -> Result<Vec<String>> {
        let columns = self.columns(self.table.schema(), &format!("{}{suffix}", self.table.name())).await?;
        Ok(columns.into_iter().map(|column| column.name).collect())
    }

    /// Fails if the pool leads to a place where no statement of ours should run.
    pub async fn misconnection(&self) -> Result<()> {
        self.misconnection_for(false).await
    }

    /// The same, and with `adopts` also if no table can be adopted there.
    pub async fn misconnection_for(&self, adopts: bool) -> Result<()> {
        if !self.statements().has("misconnection") {
            return Ok(());
        }
        match self.pool.query_as_it_is(&self.sql("misconnection", &holes![adopts])?).await?.pop() {
            Some(mut record) => Err(Error::new(ErrorKind::Config, record.first::<String>()?)),
            None => Ok(()),
        }
    }

    /// Fails if statements on our tables, or on this other one, would succeed with a wrong result.
    pub async fn refusals(&self, schema: Option<&str>, other: Option<&str>) -> Result<()> {
        let holes = holes![in_schema = if other.is_some() { schema } else { self.table.schema() }, other];
        let refusal = self.column::<String>("refusals", &holes).await?.pop();
        refusal.map_or(Ok(()), |message| Err(Error::new(ErrorKind::Config, message)))
    }

    /// Whether a table has ever been adopted, which makes the record of them.
    pub async fn has_adoptions(&self) -> Result<bool> {
        Ok(!self.own_columns("_adoptions").await?.is_empty())
    }

    /// A problem for each adopted table that no longer feeds the outbox.
    pub(crate) async fn lost_triggers(&self) -> Result<Vec<String>> {
        if !self.has_adoptions().await? {
            return Ok(Vec::new());
        }
        let holes = holes![in_schema = self.table.schema()];
        let lost = self.select("lost_triggers", &holes, |record| {
            let table: String = record.get("source")?;
            let cause: String = record.get("cause")?;
            Ok(format!(
                "the adopted table {table} {cause}, so its new rows are not sent; run `outbox adopt {table}` again, or \
                 with --undo if it is out of use"
            ))
        });
        match lost.await {
            Err(error) if error.kind() == ErrorKind::Config => {
                Ok(vec![format!("cannot check the adopted tables: {error:#}")])
            }
            lost => lost,
        }
    }
}
