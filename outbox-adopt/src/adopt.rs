//! Planning, doing and undoing an adoption.
//!
//! A trigger first copies new rows to a staging table, while the rows that were waiting are copied
//! to the outbox. The staged rows follow. Then one short lock moves the last of them and points the
//! trigger at the outbox. So every row arrives once, and in order.

use async_trait::async_trait;
use txoutbox_core::Result;
use txoutbox_sql::database::Database;
use txoutbox_sql::{Adoptable, Dialect, holes, schema};

use crate::adoption::{Adoption, invalid};
use crate::plan::AdoptionPlan;
use crate::shape::{Shape, no_table};
use crate::statements::statements;
use crate::steps::Steps;

#[async_trait]
impl<D: Dialect> Adoptable<D> for Adoption {
    type Plan = AdoptionPlan;
    type Shape = Shape;

    async fn plan(&self, outbox: Database<D>) -> Result<AdoptionPlan> {
        let (_, plan) = plan(outbox, self).await?;
        Ok(plan)
    }

    async fn adopt(&self, outbox: Database<D>) -> Result<Shape> {
        schema::check(&outbox).await?;
        let (database, plan) = plan(outbox, self).await?;
        Steps::new(&database, &plan.shape).await?.run(self.skips_existing()).await?;
        Ok(plan.shape)
    }

    async fn sql(&self, outbox: Database<D>) -> Result<String> {
        let (database, plan) = plan(outbox, self).await?;
        let steps = Steps::new(&database, &plan.shape).await?;
        steps.as_one_script(!self.skips_existing() && !steps.is_feeding().await?)
    }

    async fn undo(&self, outbox: Database<D>) -> Result<()> {
        let database = outbox.with_statements(statements::<D>());
        if let Some(shape) = Shape::find(&database, &self.table).await? {
            return Steps::new(&database, &shape).await?.undo().await;
        }
        let name = self.table.rsplit('.').next();
        let recorded = database.has_adoptions().await?
            && database.change("forget_dropped", &holes![source_name = name]).await? > 0;
        if recorded { Ok(()) } else { Err(no_table(&self.table)) }
    }
}

/// The plan, and the outbox under the name by which a trigger on the adopted table finds it.
async fn plan<D: Dialect>(outbox: Database<D>, adoption: &Adoption) -> Result<(Database<D>, AdoptionPlan)> {
    let mut database = outbox.with_statements(statements::<D>());
    database.misconnection_for(true).await?;
    let shape = Shape::discover(&database, adoption).await?;
    if let Some(child) =
        database.column::<String>("unfed_children", &holes![source = shape.quoted::<D>()]).await?.pop()
    {
        return Err(invalid(format!(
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
            invalid(format!(
                "a trigger in another database cannot reach an outbox in {schema:?}, whose name needs quoting; \
                 keep the outbox in the old table's database"
            ))
        })?;
    }
    let fed = Steps::new(&database, &shape).await?.is_feeding().await?;
    let plan = AdoptionPlan::make(&database, shape, adoption, fed).await?;
    Ok((database, plan))
}
