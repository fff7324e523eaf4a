use std::time::Duration;

use async_trait::async_trait;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteRow};
use sqlx::{Row, SqliteConnection, SqlitePool, TypeInfo, ValueRef};
use txoutbox_core::Result;
use txoutbox_sql::drivers::sqlx::{SqlxDialect, fetch};
use txoutbox_sql::drivers::{Begin, Pool, Record, Value};

use crate::Sqlite;

/// The settings under which writers and a relay share a file: WAL, and a busy timeout of 30 s. The
/// file is created if it is missing. Writers also begin with `pool.begin_with("BEGIN IMMEDIATE")`.
pub fn connect_options(file: impl AsRef<std::path::Path>) -> SqliteConnectOptions {
    SqliteConnectOptions::new()
        .filename(file)
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .busy_timeout(Duration::from_secs(30))
        // With the usual 50, a large read is mostly two threads waking each other.
        .row_buffer_size(1024)
}

impl SqlxDialect for Sqlite {
    type Sqlx = sqlx::Sqlite;

    // A deferred transaction that reads first cannot wait for the write lock.
    const BEGIN: &str = "BEGIN IMMEDIATE";

    fn value(row: &SqliteRow, index: usize) -> sqlx::Result<Value> {
        let raw = row.try_get_raw(index)?;
        if raw.is_null() {
            Ok(Value::Null)
        } else if raw.type_info().name() == "INTEGER" {
            row.try_get_unchecked(index).map(Value::Int)
        } else {
            row.try_get_unchecked(index).map(Value::Bytes)
        }
    }
}

#[cfg(feature = "sea-orm")]
impl txoutbox_sql::drivers::sea_orm::SeaOrmDialect for Sqlite {
    const BACKEND: sea_orm::DbBackend = sea_orm::DbBackend::Sqlite;
}

txoutbox_sql::sqlx_connection!(Sqlite, SqliteConnection, |_| true);

/// A connection is kept after an error: it cannot stall, and may be all that keeps an in-memory
/// database alive.
#[async_trait]
impl Pool<Sqlite> for SqlitePool {
    async fn query(&self, sql: &str) -> Result<Vec<Record>> {
        fetch::<Sqlite>(self, sql).await
    }

    async fn execute(&self, sql: &str) -> Result<()> {
        self.query(sql).await.map(drop)
    }

    async fn script(&self, sql: &str) -> Result<()> {
        let mut transaction = Begin::<Sqlite>::begin_writing(self).await?;
        fetch::<Sqlite>(&mut *transaction, sql).await?;
        <Self as Begin<Sqlite>>::commit(transaction).await
    }
}
