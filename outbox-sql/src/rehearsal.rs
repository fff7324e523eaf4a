//! What a test of a service does to its tables.

use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use txoutbox_core::admin::{Filter, State};
use txoutbox_core::store::Rehearsal;
use txoutbox_core::{Admin, Event, Result};

use crate::dialect::Dialect;
use crate::holes;
use crate::operations::micros;
use crate::store::SqlStore;

#[async_trait]
impl<D: Dialect> Rehearsal for SqlStore<D> {
    async fn place(&self) -> Result<String> {
        let database = self.checked().await?;
        let mut home: String = database.value("home", &[]).await?;
        // SQLite has no name for a database in memory.
        if home.is_empty() {
            home = format!("{:p}", database.pool);
        }
        Ok(format!("{:?}", (home, &database.table, database.owner.consumer_name())))
    }

    async fn pass_time(&self, time: Duration) -> Result<()> {
        self.checked().await?.execute("pass_time", &holes![time = micros(time)]).await
    }

    async fn next_due(&self, state: State) -> Result<Option<Duration>> {
        let entries = self.list(&Filter::default().states(&[state]), None, usize::MAX).await?;
        let now: SystemTime = self.database.value("now", &[]).await?;
        Ok(entries
            .iter()
            .map(|entry| entry.due_at.unwrap_or(now).duration_since(now).unwrap_or_default())
            .min())
    }

    async fn events_in(&self, state: State) -> Result<Vec<(Event, String)>> {
        let mut events = Vec::new();
        for entry in self.list(&Filter::default().states(&[state]), None, usize::MAX).await?.into_iter().rev()
        {
            let Some(event) = self.database.event(&entry.event_id).await? else { continue };
            let event = event.unwrap_or_else(|_| Event::new(entry.event_id, entry.topic));
            events.push((event, entry.last_error.unwrap_or_default()));
        }
        Ok(events)
    }
}
