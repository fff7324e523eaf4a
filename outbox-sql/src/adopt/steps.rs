//! The statements of an adoption, and their order.

use std::time::Duration;

use txoutbox_core::{ErrorKind, Result};

use super::rows::Rows;
use super::{AdoptDialect, COLUMNS, Shape, Trigger, exists};
use crate::dialect::{Database, join, qualified};

const BATCH: i64 = 2000;
const NOTHING_COPIED: i64 = i64::MIN + 1;
/// Each try at the lock holds writers up for a second at most, and then lets them through.
const LOCK_TRIES: usize = 60;
const PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Steps<'a, D> {
    database: &'a Database<D>,
    shape: &'a Shape,
    rows: Rows<'a, D>,
    /// Starts the name of everything that this adoption creates.
    prefix: String,
}

impl<'a, D: AdoptDialect> Steps<'a, D> {
    pub(super) async fn new(database: &'a Database<D>, shape: &'a Shape) -> Result<Self> {
        let schema = D::distinguishing_schema(&database.table, shape);
        let name = database.select(&schema, |mut record| record.text()).await?.concat() + "." + &shape.name;
        // A hash, because the names together may be too long for one identifier.
        let hash = name.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        let mut rows = Rows { database, shape, cursor: None, version: 0 };
        // SQLite's tables have a row id unless they were made without one.
        if let Some(cursor) = D::row_cursor(shape) {
            let sql = format!("SELECT {cursor} FROM {} LIMIT 1", shape.quoted::<D>());
            rows.cursor = database.pool.query(&sql).await.ok().map(|_| cursor);
        }
        Ok(Self { database, shape, rows, prefix: format!("{}_adopt_{hash:08x}", database.table.name()) })
    }

    pub(super) async fn run(&self, skip_existing: bool) -> Result<()> {
        let before_feeding = if self.has_trigger("_feed").await? {
            // It is made again, since the mapping may have changed. Whatever is still staged was fed too.
            self.drop_trigger("_feed")
        } else {
            self.catch_up(skip_existing).await?;
            self.move_staged("1 = 1")
        };
        self.locked(&format!("{before_feeding}{}{}", self.feeding_trigger(), self.drop_trigger("_stage")))
            .await?;
        self.drop_tables().await
    }

    /// Stages new rows, and copies until only a few staged ones are left.
    async fn catch_up(&self, skip_existing: bool) -> Result<()> {
        let create = format!(
            "{}CREATE TABLE IF NOT EXISTS {} ({});\nCREATE TABLE IF NOT EXISTS {} (upto BIGINT);\n",
            D::helpers(&self.database.table),
            self.own("_rows"),
            D::STAGING_COLUMNS,
            self.own("_copied")
        );
        self.database.pool.script(&create).await?;
        if !self.has_trigger("_stage").await? {
            self.locked(&self.staging_trigger()).await?;
        }
        if !skip_existing {
            self.copy_waiting_rows().await?;
        }
        while self.move_staged_batch().await? {}
        Ok(())
    }

    /// An interrupted adoption's staged rows move to the outbox, since they may be nowhere else.
    pub(super) async fn undo(&self) -> Result<()> {
        let only_staged = self.has_trigger("_stage").await? && !self.has_trigger("_feed").await?;
        let staged = if only_staged { self.move_staged("1 = 1") } else { String::new() };
        self.locked(&format!("{staged}{}{}", self.drop_trigger("_stage"), self.drop_trigger("_feed")))
            .await?;
        self.drop_tables().await
    }

    pub(super) fn as_one_script(&self, skip_existing: bool) -> String {
        let copy = if skip_existing { String::new() } else { self.rows.copy("1 = 1") };
        let tables = self.tables(false);
        let script = D::locked(&self.shape.quoted::<D>(), &tables, &(copy + &self.feeding_trigger()));
        format!(
            "-- `outbox adopt` has this effect, but copies the waiting rows without the lock.\n{}",
            D::for_client(D::helpers(&self.database.table) + &script)
        )
    }

    async fn copy_waiting_rows(&self) -> Result<()> {
        let (database, source, progress) = (self.database, self.shape.quoted::<D>(), self.own("_copied"));
        let unstaged = format!(
            "NOT EXISTS (SELECT 1 FROM {} s WHERE s.source_id = {})",
            self.own("_rows"),
            self.rows.source_id("a")
        );
        loop {
            let done =
                database.int(&format!("SELECT max(upto) FROM {progress}")).await?.unwrap_or(NOTHING_COPIED);
            if done == i64::MAX {
                return Ok(());
            }
            let not_copied = format!("NOT EXISTS (SELECT 1 FROM {progress} WHERE upto > {done})");
            let (mut upto, mut condition) = (i64::MAX, format!("{unstaged} AND {not_copied}"));
            if let Some(cursor) = &self.rows.cursor {
                let sql = format!(
                    "SELECT a.{cursor} FROM {source} a WHERE a.{cursor} > {done} AND {} ORDER BY 1 LIMIT 1 OFFSET {BATCH}",
                    self.rows.waiting()
                );
                upto = database.int(&sql).await?.unwrap_or(i64::MAX);
                // The first batch and the last are open-ended, so that no value is left out.
                if done > NOTHING_COPIED {
                    condition += &format!(" AND a.{cursor} > {done}");
                }
                if upto < i64::MAX {
                    condition += &format!(" AND (a.{cursor} <= {upto} OR a.{cursor} IS NULL)");
                }
            }
            let record = format!(
                "INSERT INTO {progress} SELECT {upto} FROM (SELECT 1 AS n) one WHERE {not_copied};\n"
            );
            self.atomically(&(self.rows.copy(&condition) + &record)).await?;
            // Writers that poll for the lock need a gap.
            tokio::time::sleep(PAUSE / 20).await;
        }
    }

    /// Returns whether more may be staged than the final lock should move.
    async fn move_staged_batch(&self) -> Result<bool> {
        let sql = format!("SELECT seq FROM {} ORDER BY seq LIMIT {BATCH}", self.own("_rows"));
        let staged = self.database.select(&sql, |mut record| record.int()).await?;
        if staged.len() < BATCH as usize {
            return Ok(false);
        }
        self.atomically(&self.move_staged(&format!("seq IN ({})", join(staged)))).await.map(|()| true)
    }

    fn move_staged(&self, condition: &str) -> String {
        let staging = self.own("_rows");
        let rows = format!("SELECT seq, {COLUMNS} FROM {staging} WHERE {condition}");
        format!("{}DELETE FROM {staging} WHERE {condition};\n", self.rows.insert_in_order(&rows, "1 = 1"))
    }

    fn staging_trigger(&self) -> String {
        let (staging, id) = (self.own("_rows"), self.rows.source_id("NEW"));
        let insert = format!(
            "INSERT INTO {staging} (source_id, {COLUMNS}) VALUES ({id}, {})",
            join(self.rows.values("NEW"))
        );
        self.trigger("_stage", insert, None)
    }

    fn feeding_trigger(&self) -> String {
        let [event_id, rest @ ..] = self.rows.values("NEW");
        let insert = |id: &str| {
            format!("INSERT INTO {} ({COLUMNS}) VALUES ({id}, {})", self.database.name(""), join(&rest))
        };
        self.trigger(
            "_feed",
            insert(&format!("coalesce({event_id}, {})", D::NEW_UUID)),
            Some(insert(D::NEW_UUID)),
        )
    }

    fn trigger(&self, suffix: &str, insert: String, on_repeat: Option<String>) -> String {
        let name = self.prefix.clone() + suffix;
        D::create_trigger(&Trigger {
            table: &self.database.table,
            source: self.shape,
            name,
            insert,
            on_repeat,
        })
    }

    fn drop_trigger(&self, suffix: &str) -> String {
        D::drop_trigger(&self.database.table, self.shape, &(self.prefix.clone() + suffix))
    }

    async fn has_trigger(&self, suffix: &str) -> Result<bool> {
        exists(self.database, &D::trigger_exists(self.shape, &(self.prefix.clone() + suffix))).await
    }

    async fn drop_tables(&self) -> Result<()> {
        let sql = format!(
            "DROP TABLE IF EXISTS {};\nDROP TABLE IF EXISTS {}",
            self.own("_rows"),
            self.own("_copied")
        );
        self.database.pool.script(&sql).await
    }

    fn own(&self, suffix: &str) -> String {
        qualified::<D>(self.database.table.schema(), &(self.prefix.clone() + suffix))
    }

    fn tables(&self, staging: bool) -> Vec<String> {
        let outbox = self.database.name("");
        let aliased =
            [format!("{outbox} e"), format!("{outbox} f"), format!("{} a", self.shape.quoted::<D>())];
        aliased.into_iter().chain([outbox]).chain(staging.then(|| self.own("_rows"))).collect()
    }

    /// The server may still be running the last script of a command that was killed, so these take turns.
    async fn atomically(&self, script: &str) -> Result<()> {
        let turn = format!("UPDATE {} SET version = version;\n", self.database.name("_schema"));
        self.database.pool.script(&format!("{}{turn}{script}{}", D::TRANSACTION.0, D::TRANSACTION.1)).await
    }

    async fn locked(&self, script: &str) -> Result<()> {
        let tables = self.tables(script.contains(&self.own("_rows")));
        let script = D::locked(&self.shape.quoted::<D>(), &tables, script);
        for _ in 1..LOCK_TRIES {
            match self.database.pool.script(&script).await {
                Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Conflict) => {
                    tokio::time::sleep(PAUSE).await;
                }
                result => return result,
            }
        }
        self.database.pool.script(&script).await
    }
}
