use std::fmt;
use std::sync::Arc;

use txoutbox_core::{Error, ErrorKind, Result};

use crate::dialect::Dialect;
use crate::drivers::Pool;
use crate::record::{FromCell, Record};
use crate::statement::{Hole, quoted};
use crate::{Table, holes};

/// An outbox table, and a pool that reaches it. It runs the database's statements by their names.
#[derive(Clone)]
pub struct Database<D> {
    /// Runs the statements.
    pub pool: Arc<dyn Pool<D>>,
    /// The outbox table.
    pub table: Table,
    /// With one, the statements are those of its received rows, and not of the outbox.
    pub consumer: Option<Arc<str>>,
    /// Whether the user has said that ids rise in commit order, whatever the server's settings suggest.
    pub trusts_id_order: bool,
}

impl<D: Dialect> Database<D> {
    /// The quoted name of the table, or of its companion with this suffix.
    pub fn name(&self, suffix: &str) -> String {
        quoted::<D>(&self.table, suffix)
    }

    /// The text of a statement.
    pub fn sql(&self, name: &str, holes: &[Hole<'_>]) -> Result<String> {
        let statements = if self.consumer.is_some() { D::received_statements() } else { D::statements() };
        let consumer = self.consumer.as_deref();
        statements.fill_for::<D>(
            name,
            &self.table,
            &[holes, &holes![consumer, owner = consumer.unwrap_or_default()]],
        )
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

impl<D> fmt::Debug for Database<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Database({})", self.table)
    }
}
