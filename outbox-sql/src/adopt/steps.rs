//! The statements of an adoption, and their order.

use std::time::Duration;

use txoutbox_core::{ErrorKind, Result};

use super::{AdoptDialect, Adoption, COLUMNS, Field, Shape, Trigger, exists};
use crate::dialect::{Database, identifier, join, qualified};

const BATCH: i64 = 2000;
/// Each try at the lock holds writers up for a second at most, and then lets them through.
const LOCK_TRIES: usize = 60;
const PAUSE: Duration = Duration::from_secs(1);

/// A script that copies the waiting rows at once, unless the adoption skips them.
pub fn copy_waiting_rows<D: AdoptDialect>(
    database: &Database<D>,
    adoption: &Adoption,
    shape: &Shape,
) -> String {
    if adoption.skip_existing {
        String::new()
    } else {
        D::helpers(&database.table) + &Steps::new(database, shape).copy("1 = 1")
    }
}

pub(super) struct Steps<'a, D> {
    database: &'a Database<D>,
    shape: &'a Shape,
    /// Starts the name of everything that this adoption creates.
    prefix: String,
}

impl<'a, D: AdoptDialect> Steps<'a, D> {
    pub(super) fn new(database: &'a Database<D>, shape: &'a Shape) -> Self {
        // A hash, because the two names together may be too long for one identifier.
        let hash =
            shape.name.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        Self { database, shape, prefix: format!("{}_adopt_{hash:08x}", database.table.name()) }
    }

    pub(super) async fn run(&self, skip_existing: bool) -> Result<()> {
        let (staging, progress) = (self.own("_rows"), self.own("_copied"));
        if !self.has_trigger("_feed").await? {
            let create = format!(
                "{}CREATE TABLE IF NOT EXISTS {staging} ({});\nCREATE TABLE IF NOT EXISTS {progress} (upto BIGINT);\n",
                D::helpers(&self.database.table),
                D::STAGING_COLUMNS
            );
            self.database.pool.script(&create).await?;
            if !self.has_trigger("_stage").await? {
                self.locked(&self.staging_trigger()).await?;
            }
            if !skip_existing {
                self.copy_waiting_rows().await?;
            }
            while self.move_staged_batch().await? {}
            let switch = format!(
                "{}{}{}",
                self.move_staged("1 = 1"),
                self.feeding_trigger(),
                self.drop_trigger("_stage")
            );
            self.locked(&switch).await?;
        }
        self.drop_tables().await
    }

    /// An interrupted adoption's staged rows move to the outbox, since they may be nowhere else.
    pub(super) async fn undo(&self) -> Result<()> {
        let staged =
            if self.has_trigger("_stage").await? { self.move_staged("1 = 1") } else { String::new() };
        self.locked(&format!("{staged}{}{}", self.drop_trigger("_stage"), self.drop_trigger("_feed")))
            .await?;
        self.drop_tables().await
    }

    pub(super) fn as_one_script(&self, skip_existing: bool) -> String {
        let copy = if skip_existing { String::new() } else { self.copy("1 = 1") };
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
            self.source_id("a")
        );
        loop {
            let done =
                database.int(&format!("SELECT max(upto) FROM {progress}")).await?.unwrap_or(i64::MIN + 1);
            if done == i64::MAX {
                return Ok(());
            }
            let (mut upto, mut condition) = (i64::MAX, unstaged.clone());
            if let Some(cursor) = self.row_cursor().await {
                let sql = format!(
                    "SELECT {cursor} FROM {source} WHERE {cursor} > {done} ORDER BY {cursor} LIMIT 1 OFFSET {BATCH}"
                );
                upto = database.int(&sql).await?.unwrap_or(i64::MAX);
                condition += &format!(" AND a.{cursor} > {done} AND a.{cursor} <= {upto}");
            }
            self.atomically(&format!("{}INSERT INTO {progress} VALUES ({upto});\n", self.copy(&condition)))
                .await?;
            // Writers that poll for the lock need a gap.
            tokio::time::sleep(PAUSE / 20).await;
        }
    }

    /// SQLite's tables have a row id unless they were made without one.
    async fn row_cursor(&self) -> Option<&'static str> {
        let cursor = D::ROW_CURSOR?;
        let sql = format!("SELECT {cursor} FROM {} LIMIT 1", self.shape.quoted::<D>());
        self.database.pool.query(&sql).await.ok().map(|_| cursor)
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
        let rows = format!("SELECT seq AS first, seq AS second, {COLUMNS} FROM {staging} WHERE {condition}");
        format!("{}DELETE FROM {staging} WHERE {condition};\n", self.insert_in_order(&rows, "1 = 1"))
    }

    /// Copies the waiting rows, except those that an earlier adoption has fed.
    fn copy(&self, condition: &str) -> String {
        let column = |field| {
            self.shape.columns.get(&field).map(|column| format!("a.{}", identifier::<D>(&column.name)))
        };
        let id = column(Field::Id).unwrap_or_default();
        let first = column(Field::CreatedAt).filter(|_| !self.shape.columns[&Field::Id].is_integer());
        let waiting =
            column(Field::PublishedAt).map_or("1 = 1".to_owned(), |column| format!("{column} IS NULL"));
        let names = COLUMNS.split(", ");
        let values =
            self.values("a").into_iter().zip(names).map(|(value, name)| format!("{value} AS {name}"));
        let (first, second) =
            match D::ROW_CURSOR.filter(|cursor| condition.contains(&format!("a.{cursor} >"))) {
                Some(cursor) => (format!("a.{cursor}"), id),
                None => (first.unwrap_or(id.clone()), id),
            };
        let rows = format!(
            "SELECT {first} AS first, {second} AS second, {} FROM {} a WHERE {waiting} AND {condition}",
            join(values),
            self.shape.quoted::<D>()
        );
        let fed = format!(
            "SELECT 1 FROM {} f WHERE f.event_id = r.event_id AND f.topic = r.topic AND f.payload = r.payload",
            self.database.name("")
        );
        self.insert_in_order(&rows, &format!("NOT EXISTS ({fed})"))
    }

    fn insert_in_order(&self, rows: &str, condition: &str) -> String {
        let outbox = self.database.name("");
        format!(
            "INSERT INTO {outbox} ({COLUMNS})
SELECT CASE WHEN r.event_id IS NULL OR r.occurrence > 1 OR EXISTS (SELECT 1 FROM {outbox} e WHERE e.event_id = r.event_id)
       THEN {} ELSE r.event_id END, r.topic, r.message_key, r.order_key, r.event_type, r.headers, r.payload
FROM (SELECT q.*, row_number() OVER (PARTITION BY q.event_id ORDER BY q.first, q.second) AS occurrence FROM ({rows}) q) r
WHERE {condition} ORDER BY r.first, r.second;\n",
            D::NEW_UUID
        )
    }

    /// The value of each of [`COLUMNS`] for `row`. The event id may be NULL.
    fn values(&self, row: &str) -> [String; 7] {
        let table = &self.database.table;
        let read = |field, convert: &dyn Fn(&str, &super::SourceColumn) -> String| {
            let column = self.shape.columns.get(&field)?;
            Some(convert(&format!("{row}.{}", identifier::<D>(&column.name)), column))
        };
        let text = |field| read(field, &D::to_text);
        let null = || D::cast("NULL".to_owned(), "topic");
        let raw_id = text(Field::EventId)
            .or_else(|| read(Field::Payload, &|value, column| D::embedded_event_id(table, value, column)))
            .unwrap_or_else(null);
        let mut topic = text(Field::Topic).unwrap_or_else(null);
        let mut headers = read(Field::Headers, &|value, column| D::to_headers(table, value, column));
        if self.shape.debezium {
            topic = D::concat(&format!("'{}'", Shape::DEBEZIUM_TOPIC_PREFIX), &topic);
            headers.get_or_insert_with(|| D::json_object("id", &format!("coalesce({raw_id}, '')")));
        } else if self.shape.columns[&Field::Payload].kind.contains("json") {
            headers.get_or_insert_with(|| D::json_object("content-type", "'application/json'"));
        }
        [
            D::to_uuid(&raw_id),
            format!("coalesce({topic}, '')"),
            text(Field::Key).unwrap_or_else(null),
            text(Field::OrderKey).unwrap_or_else(null),
            text(Field::EventType).unwrap_or_else(null),
            headers.unwrap_or_else(|| D::cast("NULL".to_owned(), "headers")),
            read(Field::Payload, &D::to_bytes).unwrap_or_else(null),
        ]
    }

    fn source_id(&self, row: &str) -> String {
        let column = &self.shape.columns[&Field::Id];
        D::to_bytes(&format!("{row}.{}", identifier::<D>(&column.name)), column)
    }

    fn staging_trigger(&self) -> String {
        let (staging, id) = (self.own("_rows"), self.source_id("NEW"));
        let insert = format!(
            "INSERT INTO {staging} (source_id, {COLUMNS}) VALUES ({id}, {})",
            join(self.values("NEW"))
        );
        self.trigger("_stage", insert, None)
    }

    fn feeding_trigger(&self) -> String {
        let [event_id, rest @ ..] = self.values("NEW");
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

    async fn atomically(&self, script: &str) -> Result<()> {
        self.database.pool.script(&format!("{}{script}{}", D::TRANSACTION.0, D::TRANSACTION.1)).await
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
