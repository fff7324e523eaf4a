//! The operator's statements.

mod cleanup;
mod filter;
mod inspect;
mod repair;

use std::time::Duration;

use async_trait::async_trait;
use txoutbox_core::admin::{Entry, Filter, Progress, Repair, Status};
use txoutbox_core::{Admin, Error, ErrorKind, Event, Result, Uuid, limits};

use crate::SqlStore;
use crate::dialect::Dialect;

/// Rows per statement: a few milliseconds of work.
const BATCH: usize = 1000;

#[async_trait]
impl<D: Dialect> Admin for SqlStore<D> {
    async fn status(&self) -> Result<Status> {
        self.check_once().await?;
        inspect::status(&self.database, self.read_leases().await?).await
    }

    async fn list(&self, filter: &Filter, before: Option<i64>, limit: usize) -> Result<Vec<Entry>> {
        self.check_once().await?;
        inspect::list(&self.database, filter, before, limit).await
    }

    async fn event(&self, event_id: Uuid) -> Result<Option<Event>> {
        self.check_once().await?;
        inspect::event(&self.database, event_id).await
    }

    async fn preview(&self, repair: Repair, filter: &Filter) -> Result<u64> {
        self.check_once().await?;
        repair::preview(&self.database, repair, filter).await
    }

    async fn repair(&self, repair: Repair, filter: &Filter, progress: Progress<'_>) -> Result<u64> {
        self.check_once().await?;
        repair::run(self, repair, filter, progress).await
    }

    async fn set_paused(&self, topic: &str, paused: bool) -> Result<()> {
        if topic.is_empty() || topic.len() > limits::TEXT_BYTES {
            let message = format!("a topic has 1 to {} bytes", limits::TEXT_BYTES);
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.check_once().await?;
        let (pauses, topic) = (self.database.name("_pauses"), D::key(topic.as_bytes()));
        let sql = match paused {
            true => format!(
                "INSERT INTO {pauses} (topic) VALUES ({topic}) {}",
                D::upsert("topic", &format!("topic = {topic}"))
            ),
            false => format!("DELETE FROM {pauses} WHERE topic = {topic}"),
        };
        self.database.pool.execute(&sql).await
    }

    async fn cleanup(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        self.check_once().await?;
        cleanup::published(&self.database, retention, progress).await
    }

    async fn cleanup_inbox(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        self.check_once().await?;
        cleanup::markers(&self.database, retention, progress).await
    }
}
