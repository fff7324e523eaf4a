use std::time::Duration;

use async_trait::async_trait;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteQueryResult, SqliteRow};
use sqlx::{Row, SqliteConnection, SqlitePool, TypeInfo, ValueRef};
use txoutbox_core::Result;
use txoutbox_sql::drivers::sqlx::{SqlxDialect, fetch, run};
use txoutbox_sql::drivers::{Begin, Pool, Transaction};
use txoutbox_sql::record::{Cell, Record};
use txoutbox_sql::statement::Statement;

use crate::dialect::Sqlite;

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

    fn cell(row: &SqliteRow, index: usize) -> sqlx::Result<Cell> {
        let raw = row.try_get_raw(index)?;
        if raw.is_null() {
            Ok(Cell::Null)
        } else if raw.type_info().name() == "INTEGER" {
            row.try_get_unchecked(index).map(Cell::Int)
        } else {
            row.try_get_unchecked(index).map(Cell::Bytes)
        }
    }

    /// The low byte of an extended result code is the primary one.
    fn codes(answer: &dyn sqlx::error::DatabaseError) -> Vec<String> {
        let extended = answer.code().and_then(|code| code.parse::<u32>().ok());
        extended.map_or_else(Vec::new, |extended| vec![extended.to_string(), (extended & 0xff).to_string()])
    }

    fn rows_affected(done: &SqliteQueryResult) -> u64 {
        done.rows_affected()
    }
}

#[cfg(feature = "sea-orm")]
impl txoutbox_sql::drivers::sea_orm::SeaOrmDialect for Sqlite {
    const BACKEND: sea_orm::DbBackend = sea_orm::DbBackend::Sqlite;

    fn pool(connection: &sea_orm::DatabaseConnection) -> Option<&SqlitePool> {
        let is_ours =
            matches!(connection.inner, sea_orm::DatabaseConnectionType::SqlxSqlitePoolConnection(_));
        is_ours.then(|| connection.get_sqlite_connection_pool())
    }
}

#[async_trait]
impl Transaction<Sqlite> for SqliteConnection {
    async fn run(&mut self, statement: Statement) -> Result<u64> {
        run::<Sqlite, _>(self, statement, true).await
    }
}

/// A connection is kept after an error: it cannot stall, and may be all that keeps an in-memory
/// database alive.
#[async_trait]
impl Pool<Sqlite> for SqlitePool {
    async fn query(&self, sql: &str) -> Result<Vec<Record>> {
        Ok(fetch::<Sqlite>(self, sql).await?.0)
    }

    async fn change(&self, sql: &str) -> Result<u64> {
        Ok(fetch::<Sqlite>(self, sql).await?.1)
    }

    async fn script(&self, sql: &str) -> Result<()> {
        let mut transaction = Begin::<Sqlite>::begin_writing(self).await?;
        fetch::<Sqlite>(&mut *transaction, sql).await?;
        <Self as Begin<Sqlite>>::commit(transaction).await
    }
}
