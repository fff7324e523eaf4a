//! Runs a database's statements by their names.

use std::fmt;
use std::sync::Arc;

use txoutbox_core::{Error, ErrorKind, Result};

use crate::drivers::Pool;
use crate::holes;
use crate::owner::Owner;
use crate::record::{FromCell, Record};
use crate::statement::{Hole, Statements};
use crate::table::Table;

/// One owner's rows, and a pool that reaches them. It runs that owner's statements by their names.
pub struct Database<D> {
    /// Runs the statements.
    pub pool: Arc<dyn Pool<D>>,
    /// The outbox table, after which the others are named.
    pub table: Table,
    /// Whose rows the statements are about.
    pub owner: Owner,
    /// Whether the user has said that ids rise in commit order, whatever the server's settings suggest.
    pub trusts_id_order: bool,
    pub(crate) outbox_statements: &'static Statements,
    pub(crate) received_statements: &'static Statements,
}

impl<D: 'static> Database<D> {
    /// The same tables and pool, for another owner's rows.
    #[must_use]
    pub fn for_owner(&self, owner: Owner) -> Self {
        Self { owner, ..self.clone() }
    }

    /// Replaces the outbox's statements with some that [add to them](Statements::with_more).
    #[must_use]
    pub fn with_statements(self, outbox_statements: &'static Statements) -> Self {
        Self { outbox_statements, ..self }
    }

    /// The owner's statements.
    pub fn statements(&self) -> &'static Statements {
        match self.owner {
            Owner::Outbox => self.outbox_statements,
            Owner::Consumer(_) => self.received_statements,
        }
    }

    /// The quoted name of the table, or of its companion with this suffix.
    pub fn name(&self, suffix: &str) -> String {
        self.statements().syntax().table(&self.table, suffix)
    }

    /// The text of a statement. For the outbox, the hole `consumer` is NULL and `owner` is empty.
    pub fn sql(&self, name: &str, holes: &[Hole<'_>]) -> Result<String> {
        let consumer = self.owner.consumer_name();
        let whose = holes![consumer, owner = consumer.unwrap_or_default()];
        Ok(self.statements().render(name, &self.table, &[holes, &whose], None)?.sql)
    }

    /// Runs a query, and decodes each record.
    pub async fn select<T>(
        &self,
        name: &str,
        holes: &[Hole<'_>],
        mut decode: impl FnMut(&mut Record) -> Result<T>,
    ) -> Result<Vec<T>> {
        let records = self.pool.query(&self.sql(name, holes)?).await?;
        let decoded: Result<_> = records.into_iter().map(|mut record| decode(&mut record)).collect();
        decoded.map_err(|cause| {
            Error::new(cause.kind(), format!("cannot read the result of {name}")).with_source(cause)
        })
    }

    /// Runs a query of one column.
    pub async fn column<T: FromCell>(&self, name: &str, holes: &[Hole<'_>]) -> Result<Vec<T>> {
        self.select(name, holes, Record::first).await
    }

    /// Runs a query that always has one value.
    pub async fn value<T: FromCell>(&self, name: &str, holes: &[Hole<'_>]) -> Result<T> {
        let value = self.column(name, holes).await?.pop();
        value.ok_or_else(|| Error::new(ErrorKind::Other, format!("the statement {name} returned no row")))
    }

    /// Whether a query has a row.
    pub async fn exists(&self, name: &str, holes: &[Hole<'_>]) -> Result<bool> {
        Ok(!self.select(name, holes, |_| Ok(())).await?.is_empty())
    }

    /// Runs a statement that returns nothing.
    pub async fn execute(&self, name: &str, holes: &[Hole<'_>]) -> Result<()> {
        self.pool.execute(&self.sql(name, holes)?).await
    }

    /// Runs a statement, and returns how many rows it changed.
    pub async fn change(&self, name: &str, holes: &[Hole<'_>]) -> Result<u64> {
        self.pool.change(&self.sql(name, holes)?).await
    }
}

impl<D> Clone for Database<D> {
    fn clone(&self) -> Self {
        Self { pool: Arc::clone(&self.pool), table: self.table.clone(), owner: self.owner.clone(), ..*self }
    }
}

impl<D> fmt::Debug for Database<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Database({})", self.table)
    }
}
