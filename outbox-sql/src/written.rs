//! An outbox as the writer's side of a reconciliation.

use std::time::SystemTime;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use txoutbox_core::admin::{Actor, Filter, Repair};
use txoutbox_core::reconcile::{Written, WrittenEvent};
use txoutbox_core::{Admin, Result};

use crate::dialect::Dialect;
use crate::store::SqlStore;

const ROWS_PER_PAGE: usize = 4000;

/// Where the next page begins.
enum Cursor {
    Start,
    At(i64),
    End,
}

impl<D: Dialect> SqlStore<D> {
    async fn page(
        &self,
        cursor: Cursor,
        since: Option<SystemTime>,
    ) -> Result<Option<(Vec<WrittenEvent>, Cursor)>> {
        let database = self.checked().await?;
        let first_id = match (cursor, since) {
            (Cursor::Start, Some(since)) => database.first_written(since).await?,
            (Cursor::Start, None) => Some(i64::MIN + 1),
            (Cursor::At(id), _) => Some(id),
            (Cursor::End, _) => None,
        };
        let Some(first_id) = first_id else { return Ok(None) };
        let rows = database.written(first_id, since, ROWS_PER_PAGE).await?;
        let next_id =
            rows.last().filter(|_| rows.len() >= ROWS_PER_PAGE).and_then(|(id, _)| id.checked_add(1));
        let events = rows.into_iter().map(|(_, event)| event).collect();
        Ok(Some((events, next_id.map_or(Cursor::End, Cursor::At))))
    }
}

#[async_trait]
impl<D: Dialect> Written for SqlStore<D> {
    fn pages(&self, since: Option<SystemTime>) -> BoxStream<'_, Result<Vec<WrittenEvent>>> {
        Box::pin(stream::try_unfold(Cursor::Start, move |cursor| self.page(cursor, since)))
    }

    async fn now(&self) -> Result<Option<SystemTime>> {
        self.checked().await?.value("now", &[]).await
    }

    async fn replay(&self, by: &Actor, event_ids: &[String]) -> Result<u64> {
        self.repair_as(by, Repair::Replay, &Filter::events_named(event_ids), &|_| ()).await
    }
}
