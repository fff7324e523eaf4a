//! Feeds an outbox table of another shape into ours, without touching its writers.
//!
//! A trigger first copies new rows to a staging table, while the rows that were waiting are copied
//! to the outbox. The staged rows follow. Then one short lock moves the last of them and points the
//! trigger at the outbox. So every row arrives once, and in order.

mod adoption;
mod names;
mod plan;
mod rows;
mod shape;
mod steps;

use txoutbox_core::{ErrorKind, Result};

pub use self::adoption::{Adoption, Field};
pub use self::plan::AdoptionPlan;
pub use self::rows::Rows;
pub use self::shape::{Shape, Source, Waiting};
use self::steps::Steps;
use crate::backend::Backend;
use crate::database::Database;
use crate::dialect::Dialect;
use crate::drivers::Pool;
use crate::{Outbox, holes};

impl<D: Backend> Outbox<D> {
    /// Says what [`adopt`](Self::adopt) would do, or why it would refuse. It changes nothing.
    pub async fn plan_adoption(
        &self,
        pool: &(impl Pool<D> + Clone),
        adoption: &Adoption,
    ) -> Result<AdoptionPlan> {
        Ok(plan(self.database(pool.clone()), adoption).await?.1)
    }

    /// Adopts a table, and returns how its columns are read. If it is interrupted, run it again.
    /// Running it on an adopted table changes the mapping of rows to come.
    pub async fn adopt(&self, pool: &(impl Pool<D> + Clone), adoption: &Adoption) -> Result<Shape> {
        crate::schema::check(&self.database(pool.clone())).await?;
        let (database, plan) = plan(self.database(pool.clone()), adoption).await?;
        Steps::new(&database, &plan.shape).await?.run(adoption.skips_existing()).await?;
        Ok(plan.shape)
    }

    /// SQL that has the effect of [`adopt`](Self::adopt), under one lock. It changes nothing.
    pub async fn adoption_sql(&self, pool: &(impl Pool<D> + Clone), adoption: &Adoption) -> Result<String> {
        let (database, plan) = plan(self.database(pool.clone()), adoption).await?;
        let steps = Steps::new(&database, &plan.shape).await?;
        steps.as_one_script(!adoption.skips_existing() && !steps.is_feeding().await?)
    }

    /// Removes the trigger. Rows that were fed stay in the outbox.
    pub async fn undo_adoption(&self, pool: &(impl Pool<D> + Clone), adoption: &Adoption) -> Result<()> {
        let database = self.database(pool.clone());
        if let Some(shape) = Shape::find(&database, &adoption.table).await? {
            return Steps::new(&database, &shape).await?.undo().await;
        }
        let name = adoption.table.rsplit('.').next();
        let recorded = has_record(&database).await?
            && database.change("forget_dropped", &holes![source_name = name]).await? > 0;
        if recorded { Ok(()) } else { Err(shape::no_table(&adoption.table)) }
    }
}

/// The plan, and the outbox under the name by which a trigger on the adopted table finds it.
async fn plan<D: Dialect>(
    mut database: Database<D>,
    adoption: &Adoption,
) -> Result<(Database<D>, AdoptionPlan)> {
    database.misconnection_for(true).await?;
    let shape = Shape::discover(&database, adoption).await?;
    if let Some(child) =
        database.column::<String>("unfed_children", &holes![source = shape.quoted::<D>()]).await?.pop()
    {
        return Err(adoption::invalid(format!(
            "{child} inherits from {}, and a trigger would miss its rows; adopt each child table, or use --source cdc",
            shape.name
        )));
    }
    if database.table.schema().is_none()
        && let Some(schema) = database
            .column::<String>("schema_for_trigger", &holes![source_schema = shape.schema.as_deref()])
            .await?
            .pop()
    {
        database.table = format!("{schema}.{}", database.table).parse().map_err(|_| {
            adoption::invalid(format!(
                "a trigger in another database cannot reach an outbox in {schema:?}, whose name needs quoting; \
                 keep the outbox in the old table's database"
            ))
        })?;
    }
    let fed = Steps::new(&database, &shape).await?.is_feeding().await?;
    let plan = AdoptionPlan::make(&database, shape, adoption, fed).await?;
    Ok((database, plan))
}

async fn has_record<D: Dialect>(database: &Database<D>) -> Result<bool> {
    Ok(!database.own_columns("_adoptions").await?.is_empty())
}

/// A problem for each adopted table that no longer feeds the outbox.
pub(crate) async fn lost_triggers<D: Dialect>(database: &Database<D>) -> Result<Vec<String>> {
    if !has_record(database).await? {
        return Ok(Vec::new());
    }
    let holes = holes![in_schema = database.table.schema()];
    let lost = database.select("lost_triggers", &holes, |record| {
        let (table, cause): (String, String) = (record.get("source")?, record.get("cause")?);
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
