//! The steps of an adoption, and their order.

use std::time::Duration;

use txoutbox_core::{ErrorKind, Result};

use crate::adoption::Field;
use crate::rows::Rows;
use crate::shape::Shape;
use txoutbox_sql::database::Database;
use txoutbox_sql::dialect::Dialect;
use txoutbox_sql::holes;
use txoutbox_sql::statement::Hole;

const BATCH: usize = 2000;
/// Each try at the lock holds writers up for a second at most, and then lets them through.
const LOCK_TRIES: usize = 60;
const PAUSE: Duration = Duration::from_secs(1);

/// The trigger that copies new rows to the staging table, and the one that copies them to the outbox.
const STAGE: &str = "_stage";
const FEED: &str = "_feed";

pub(crate) struct Steps<'a, D> {
    database: &'a Database<D>,
    rows: Rows<'a, D>,
    /// Starts the name of everything that this adoption creates.
    prefix: String,
    /// What every statement of it may use.
    holes: Vec<Hole<'a>>,
    /// An integer column that rises with each insert, where one long statement would block writers.
    cursor: Option<String>,
}

impl<'a, D: Dialect> Steps<'a, D> {
    pub(crate) async fn new(database: &'a Database<D>, shape: &'a Shape) -> Result<Self> {
        let mut holes = Vec::from(holes![
            source = shape.quoted::<D>(),
            source_schema = shape.schema.as_deref(),
            source_name = &*shape.name,
            in_schema = database.table.schema(),
        ]);
        let schema: String = database.value("distinguishing_schema", &holes).await?;
        // A hash, because the names together may be too long for one identifier.
        let hash = format!("{schema}.{}", shape.name)
            .bytes()
            .fold(0u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        let prefix = format!("{}_adopt_{hash:08x}", database.table.name());
        let own = |suffix| D::SYNTAX.qualified(database.table.schema(), &format!("{prefix}{suffix}"));
        // An adoption that an older release began has no delivery times in its staging table.
        let staged = database.columns(database.table.schema(), &format!("{prefix}_rows")).await?;
        let timed = staged.is_empty() || staged.iter().any(|column| column.name == "deliver_at");
        holes.extend(holes![
            distinguishing_schema = schema,
            staging = own("_rows"),
            progress = own("_copied"),
            timed
        ]);

        let integer_id =
            shape.whole(Field::Id, &["integer"]).map(|column| D::SYNTAX.identifier(&column.name));
        let cursor = database.column("row_cursor", &[&holes[..], &holes![integer_id]].concat()).await?.pop();
        Ok(Self { database, rows: Rows { database, shape }, prefix, holes, cursor })
    }

    pub(crate) async fn is_feeding(&self) -> Result<bool> {
        self.has_trigger(FEED).await
    }

    /// Where DDL is not atomic, one of the two triggers exists at every point, so no row is missed.
    pub(crate) async fn run(&self, skip_existing: bool) -> Result<()> {
        self.script(&[self.sql("prepare_adoption", &[])?, self.sql("create_staging", &[])?]).await?;
        let mut script = if self.is_feeding().await? {
            // The trigger is made again, since the mapping may have changed. Whatever is still staged was fed too.
            self.script(&[self.sql("record_progress", &holes![upto = i64::MAX, done = i64::MAX - 1])?])
                .await?;
            [vec![self.sql("delete_staged", &holes![seq = None::<i64>])?], self.replace_trigger(STAGE)?]
                .concat()
        } else {
            self.catch_up(skip_existing).await?;
            self.move_staged(None)?
        };
        script.extend(self.replace_trigger(FEED)?);
        script.push(self.trigger_sql("drop_trigger", STAGE, &[])?);
        self.locked(script, true).await?;
        self.script(&[self.trigger_sql("record_adoption", FEED, &[])?, self.sql("drop_staging", &[])?]).await
    }

    /// Stages new rows, and copies until only a few staged ones are left.
    async fn catch_up(&self, skip_existing: bool) -> Result<()> {
        if !self.has_trigger(STAGE).await? {
            self.script(&[self.sql("forget_progress", &[])?]).await?;
            self.locked(self.replace_trigger(STAGE)?, true).await?;
        }
        if !skip_existing {
            self.copy_waiting_rows().await?;
        }
        loop {
            let staged: Vec<i64> = self.database.column("staged", &self.with(&holes![limit = BATCH])).await?;
            if staged.len() < BATCH {
                return Ok(());
            }
            self.atomically(self.move_staged(Some(staged))?).await?;
        }
    }

    /// An interrupted adoption's staged rows move to the outbox, since they may be nowhere else.
    pub(crate) async fn undo(&self) -> Result<()> {
        let only_staged = self.has_trigger(STAGE).await? && !self.is_feeding().await?;
        let mut script = if only_staged { self.move_staged(None)? } else { Vec::new() };
        script.extend([
            self.trigger_sql("drop_trigger", STAGE, &[])?,
            self.trigger_sql("drop_trigger", FEED, &[])?,
        ]);
        self.locked(script, only_staged).await?;
        let forget = self.trigger_sql("forget_adoption", FEED, &[])?;
        self.script(&[self.sql("prepare_adoption", &[])?, forget, self.sql("drop_staging", &[])?]).await
    }

    pub(crate) fn as_one_script(&self, copies: bool) -> Result<String> {
        let mut script = self.replace_trigger(FEED)?;
        if copies {
            script.insert(0, self.rows.copy(&self.rows.values("a")?, "1 = 1", self.cursor.as_deref(), 0)?);
        }
        let [prepare, record] =
            [self.sql("prepare_adoption", &[])?, self.trigger_sql("record_adoption", FEED, &[])?];
        let statement = [vec![prepare], self.under_lock(script, false)?, vec![record]].concat();
        let script = self.sql("for_client", &holes![statement])?;
        Ok(format!(
            "-- `outbox adopt` has this effect, but copies the waiting rows without the lock.\n{script};\n"
        ))
    }

    async fn copy_waiting_rows(&self) -> Result<()> {
        let values = self.with(&self.rows.values("a")?);
        loop {
            let done: Option<i64> = self.database.value("copy_progress", &self.holes).await?;
            if done == Some(i64::MAX) {
                return Ok(());
            }
            let mut range =
                [&values[..], &holes![cursor = self.cursor.as_deref(), done, limit = BATCH]].concat();
            let upto = match self.cursor {
                Some(_) => self.database.column::<i64>("end_of_batch", &range).await?.pop(),
                None => None,
            };
            range.extend(holes![upto]);
            let copy = self.rows.copy(
                &values,
                &self.database.sql("in_batch", &range)?,
                self.cursor.as_deref(),
                0,
            )?;
            let record = self.sql("record_progress", &holes![upto = upto.unwrap_or(i64::MAX), done])?;
            self.atomically(vec![copy, record]).await?;
            // Writers that poll for the lock need a gap.
            tokio::time::sleep(PAUSE / 20).await;
        }
    }

    /// Moves these staged rows, or all of them.
    fn move_staged(&self, seq: Option<Vec<i64>>) -> Result<Vec<String>> {
        let which = holes![seq];
        Ok(vec![
            self.rows.insert_in_order(self.sql("staged_rows", &which)?, false, 0)?,
            self.sql("delete_staged", &which)?,
        ])
    }

    /// A trigger of that name may be on a table that was renamed to make way for this one.
    fn replace_trigger(&self, suffix: &str) -> Result<Vec<String>> {
        let mut values = self.rows.values("NEW")?;
        values.extend(holes![stages = suffix == STAGE, new_uuid = self.sql("new_uuid", &[])?]);
        let body = self.sql("trigger_body", &values)?;
        values.extend(holes![body]);
        Ok(vec![
            self.trigger_sql("drop_trigger", suffix, &[])?,
            self.trigger_sql("create_trigger", suffix, &values)?,
        ])
    }

    async fn has_trigger(&self, suffix: &str) -> Result<bool> {
        self.database.exists("has_trigger", &self.with(&holes![trigger = self.prefix.clone() + suffix])).await
    }

    fn with<'h>(&'h self, more: &[Hole<'h>]) -> Vec<Hole<'h>> {
        [&self.holes[..], more].concat()
    }

    fn sql(&self, name: &str, more: &[Hole<'_>]) -> Result<String> {
        self.database.sql(name, &self.with(more))
    }

    fn trigger_sql(&self, name: &str, suffix: &str, more: &[Hole<'_>]) -> Result<String> {
        let trigger = self.prefix.clone() + suffix;
        let quoted = holes![
            beside_source = D::SYNTAX.qualified(self.rows.shape.schema.as_deref(), &trigger),
            bare_source = D::SYNTAX.identifier(&self.rows.shape.name),
            trigger,
        ];
        self.sql(name, &[&quoted, more].concat())
    }

    async fn script(&self, statements: &[String]) -> Result<()> {
        self.database.pool.script(&statements.join(";\n")).await
    }

    async fn atomically(&self, statement: Vec<String>) -> Result<()> {
        self.script(&[self.sql("take_turns", &holes![statement])?]).await
    }

    fn under_lock(&self, script: Vec<String>, uses_staging: bool) -> Result<Vec<String>> {
        let mut script = [
            vec![self.sql("lock_source", &holes![uses_staging, is_named_a = self.rows.shape.name == "a"])?],
            script,
            vec![self.sql("unlock_source", &[])?],
        ]
        .concat();
        script.retain(|statement| !statement.is_empty());
        Ok(script)
    }

    async fn locked(&self, script: Vec<String>, uses_staging: bool) -> Result<()> {
        let script = self.under_lock(script, uses_staging)?;
        for _ in 1..LOCK_TRIES {
            match self.script(&script).await {
                Err(error) if error.kind() == ErrorKind::Conflict => tokio::time::sleep(PAUSE).await,
                result => return result,
            }
        }
        self.script(&script).await
    }
}
