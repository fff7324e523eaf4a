//! Feeds an outbox table of another shape into ours, without touching its writers.
//!
//! A trigger first copies new rows to a staging table, while the rows that were waiting are copied
//! to the outbox. The staged rows follow. Then one short lock moves the last of them and points the
//! trigger at the outbox. So every row arrives once, and in order.

pub(crate) mod rows;
mod shape;
mod steps;

use std::fmt;

use txoutbox_core::{Error, ErrorKind, Result};

pub use self::shape::{Field, Shape, SourceColumn};
use self::steps::Steps;
use crate::dialect::{Database, Dialect};
use crate::drivers::Pool;
use crate::{Outbox, Table};

/// Which table to adopt, and how to read it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Adoption {
    table: String,
    map: Vec<(Field, String)>,
    debezium: bool,
    skip_existing: bool,
}

impl Adoption {
    /// Adopts `table`, which is `name` or `schema.name`. Common shapes need no [`map`](Self::map).
    pub fn new(table: impl Into<String>) -> Self {
        Self { table: table.into(), map: Vec::new(), debezium: false, skip_existing: false }
    }

    /// Takes `field` from `column`.
    pub fn map(mut self, field: Field, column: impl Into<String>) -> Self {
        self.map.push((field, column.into()));
        self
    }

    /// Routes as Debezium's outbox router does, even if the columns have other names.
    pub fn debezium(self) -> Self {
        Self { debezium: true, ..self }
    }

    /// Feeds only new rows, for a table whose rows have all been sent already.
    pub fn skip_existing(self) -> Self {
        Self { skip_existing: true, ..self }
    }

    #[doc(hidden)]
    pub fn skips_existing(&self) -> bool {
        self.skip_existing
    }
}

impl<D: AdoptDialect> Outbox<D> {
    /// Adopts a table, and returns how its columns are read. If it is interrupted, run it again.
    /// Running it on an adopted table changes the mapping of rows to come.
    pub async fn adopt(&self, pool: &(impl Pool<D> + Clone), adoption: &Adoption) -> Result<Shape> {
        let database = self.database(pool.clone());
        crate::schema::check(&database).await?;
        let shape = Shape::discover(&database, adoption).await?;
        let database = as_named_from(&shape, database).await?;
        Steps::new(&database, &shape).await?.run(adoption.skip_existing).await?;
        Ok(shape)
    }

    /// SQL that has the effect of [`adopt`](Self::adopt), under one lock. It changes nothing.
    pub async fn adoption_sql(&self, pool: &(impl Pool<D> + Clone), adoption: &Adoption) -> Result<String> {
        let database = self.database(pool.clone());
        let shape = Shape::discover(&database, adoption).await?;
        let database = as_named_from(&shape, database).await?;
        Ok(Steps::new(&database, &shape).await?.as_one_script(adoption.skip_existing))
    }

    /// Removes the trigger. Rows that were fed stay in the outbox.
    pub async fn undo_adoption(&self, pool: &(impl Pool<D> + Clone), adoption: &Adoption) -> Result<()> {
        let database = self.database(pool.clone());
        let (schema, name, _) = shape::find_table(&database, &adoption.table).await?;
        Steps::new(&database, &Shape::unmapped(schema, name)).await?.undo().await
    }
}

/// The SQL of adoption that differs between databases. No expression may fail, whatever the value.
pub trait AdoptDialect: Dialect {
    /// A new UUID.
    const NEW_UUID: &str;
    /// The column definitions of the staging table: `seq`, which counts up, then `source_id` with an
    /// index, then [`COLUMNS`].
    const STAGING_COLUMNS: &str;
    /// Sorts rows `a` roughly as they were inserted, by what the database itself records.
    const PHYSICAL_ORDER: Option<&str> = None;
    /// What begins and ends a transaction in a [`Pool::script`].
    const TRANSACTION: (&str, &str) = ("", "");

    /// An integer column that rises with each insert, where one long statement would block writers.
    fn row_cursor(_source: &Shape) -> Option<String> {
        None
    }

    /// A value of any type as text, of a length that the outbox's columns take.
    fn to_text(value: &str, column: &SourceColumn) -> String;
    /// A value of any type as a payload.
    fn to_bytes(value: &str, column: &SourceColumn) -> String;
    /// Text as a UUID, or NULL.
    fn to_uuid(text: &str) -> String;
    /// A value as JSON for `headers`, or NULL.
    fn to_headers(table: &Table, value: &str, column: &SourceColumn) -> String;
    /// The `eventId` of a JSON object, as text, or NULL.
    fn embedded_event_id(table: &Table, value: &str, column: &SourceColumn) -> String;
    /// A JSON object with one member.
    fn json_object(name: &str, value: &str) -> String;
    /// Two texts, joined.
    fn concat(first: &str, second: &str) -> String {
        format!("{first} || {second}")
    }

    /// Selects what tells `source` from a table of the same name in another schema, however it was typed.
    fn distinguishing_schema(_table: &Table, _source: &Shape) -> String {
        "SELECT ''".to_owned()
    }
    /// Selects the outbox's schema, if a trigger on `source` would not find the outbox without it.
    fn schema_for_trigger(_source: &Shape) -> Option<String> {
        None
    }
    /// Creates what the expressions above call.
    fn helpers(_table: &Table) -> String {
        String::new()
    }
    /// Creates a trigger that runs after each insert.
    fn create_trigger(trigger: &Trigger<'_>) -> String;
    /// Drops it, if it exists.
    fn drop_trigger(table: &Table, source: &Shape, name: &str) -> String;
    /// Selects a row if the trigger exists.
    fn trigger_exists(source: &Shape, name: &str) -> String;
    /// Runs `script` while nobody writes to `source`, and gives up quickly if it would have to wait.
    /// The script writes to `tables`, with their aliases.
    fn locked(source: &str, tables: &[String], script: &str) -> String;
    /// Rewrites a script for the database's command-line client.
    fn for_client(script: String) -> String {
        script
    }
}

/// The outbox's columns that adoption fills.
pub const COLUMNS: &str = "event_id, topic, message_key, order_key, event_type, headers, payload";

/// What [`AdoptDialect::create_trigger`] is to create.
#[derive(Debug)]
#[non_exhaustive]
pub struct Trigger<'a> {
    /// The outbox.
    pub table: &'a Table,
    /// The adopted table.
    pub source: &'a Shape,
    /// The trigger's name, unquoted.
    pub name: String,
    /// The `INSERT` to run.
    pub insert: String,
    /// The `INSERT` to run instead if that one repeats an event id.
    pub on_repeat: Option<String>,
}

/// The outbox, under the name by which a trigger on `source` finds it.
async fn as_named_from<D: AdoptDialect>(source: &Shape, mut database: Database<D>) -> Result<Database<D>> {
    if let Some(sql) = D::schema_for_trigger(source).filter(|_| database.table.schema().is_none())
        && let Some(schema) = database.select(&sql, |mut record| record.text()).await?.pop()
    {
        database.table = format!("{schema}.{}", database.table).parse().map_err(|_| {
            invalid(format!(
                "a trigger in another database cannot reach an outbox in {schema:?}, whose name needs quoting; \
                 keep the outbox in the old table's database"
            ))
        })?;
    }
    Ok(database)
}

fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, message.to_string())
}

async fn exists<D: Dialect>(database: &Database<D>, sql: &str) -> Result<bool> {
    Ok(!database.pool.query(sql).await?.is_empty())
}
