//! The operator's side of a SQL outbox.

mod amend;
mod cleanup;
mod positions;
mod repair;
mod scans;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use txoutbox_core::admin::{
    Action, Actor, AuditRecord, Entry, Failure, Filter, Positions, Progress, Receipt, RelayStatus, Repair,
    Report, Reports, State, Status, TopicStatus,
};
use txoutbox_core::store::Key;
use txoutbox_core::{Admin, Error, ErrorKind, Event, Result, Store, Uuid, limits, tracing};

use self::scans::scans;
use crate::dialect::Dialect;
use crate::holes;
use crate::names::Names;
use crate::owner::Owner;
use crate::store::SqlStore;

const SKIPPED_TYPES: usize = 100;

impl<D: Dialect> SqlStore<D> {
    fn check_can(&self, repair: Repair) -> Result<()> {
        if repair == Repair::Replay && self.database.owner != Owner::Outbox {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a consumer keeps no handled event, so it has none to replay",
            ));
        }
        Ok(())
    }

    async fn read_event(&self, event_id: &str) -> Result<Option<Event>> {
        let event = self.checked().await?.event(event_id).await?;
        event.transpose().map_err(|reason| Error::new(ErrorKind::InvalidInput, reason))
    }

    /// Whether the record failed for a role that may only read, or on a standby, and not by a passing fault.
    async fn can_never_record(&self, error: &Error) -> Result<bool> {
        match error.kind() {
            ErrorKind::Config | ErrorKind::Schema => Ok(true),
            ErrorKind::Unavailable if !D::ONE_WRITER => self.database.exists("check_primary", &[]).await,
            _ => Ok(false),
        }
    }

    async fn record_reveal(&self, by: &Actor, event: &Event) -> Result<()> {
        let target = Filter::events_named([event.id()]).topic(event.topic()).summary();
        self.database.end_trail(self.database.begin_trail(by, Action::Reveal, target).await?, 1).await
    }
}

#[async_trait]
impl<D: Dialect> Admin for SqlStore<D> {
    async fn status(&self) -> Result<Status> {
        let leases = self.lease(None).await?;
        let mut status = Status::default();
        let mut topics = BTreeMap::<String, TopicStatus>::new();
        self.describe(&mut status).await?;
        if let Owner::Consumer(name) = &self.database.owner {
            status.consumer = Some(name.given.to_string());
            (status.skipped, status.skipped_types) = self.database.skipped(SKIPPED_TYPES).await?;
            positions::describe(&self.database, &name.given, &mut status).await?;
        }
        for (topic, more) in self.database.backlog().await? {
            for backlog in [&mut topics.entry(topic).or_default().backlog, &mut status.backlog] {
                *backlog += more;
            }
        }
        for topic in leases.paused_topics {
            topics.entry(topic).or_default().paused = true;
        }
        for (name, mut topic) in topics {
            topic.topic = name;
            status.topics.push(topic);
        }
        for lease in leases.live {
            let mut relay = RelayStatus::default();
            relay.id = lease.relay;
            relay.shards = lease.shards.len();
            status.relays.push(relay);
        }
        status.relays.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(status)
    }

    async fn list(&self, filter: &Filter, before: Option<i64>, limit: usize) -> Result<Vec<Entry>> {
        let database = self.checked().await?;
        let mut entries = Vec::<Entry>::new();
        for mut scan in scans(database, filter, &[]) {
            let first =
                entries.last().filter(|_| entries.len() == limit).map_or(*scan.ids.start(), |last| last.id);
            scan.ids = first..=before.map_or(i64::MAX, |before| before.saturating_sub(1));
            // A row that has moved on since an earlier scan is shown as it is now.
            entries
                .splice(..0, database.list(&scan, limit, true).await?.into_iter().map(|listed| listed.entry));
            entries.sort_by_key(|entry| std::cmp::Reverse(entry.id));
            entries.dedup_by(|a, b| (a.id, &a.event_id) == (b.id, &b.event_id));
            entries.truncate(limit);
        }
        Ok(entries)
    }

    async fn reveal(&self, by: &Actor, event_id: &str) -> Result<Option<Event>> {
        let Some(event) = self.read_event(event_id).await? else { return Ok(None) };
        if let Err(error) = self.record_reveal(by, &event).await {
            if !by.has_database_access || !self.can_never_record(&error).await? {
                return Err(error);
            }
            tracing::warn!(error = format!("{error:#}"), "this reading of a payload is not recorded");
        }
        Ok(Some(event))
    }

    async fn header_names(&self, event_id: &str) -> Result<Vec<String>> {
        Ok(self
            .read_event(event_id)
            .await?
            .iter()
            .flat_map(|event| event.headers().keys().cloned())
            .collect())
    }

    async fn preview(&self, repair: Repair, filter: &Filter) -> Result<u64> {
        let database = self.checked().await?;
        self.check_can(repair)?;
        repair::preview(database, repair, filter).await
    }

    async fn repair_as(
        &self,
        by: &Actor,
        repair: Repair,
        filter: &Filter,
        progress: Progress<'_>,
    ) -> Result<u64> {
        let database = self.checked().await?;
        self.check_can(repair)?;
        let mut trail = database.begin_trail(by, repair.into(), filter.summary()).await?;
        let done = repair::run(self, repair, filter, progress, &mut trail).await?;
        database.end_trail(trail, done).await.map(|()| done)
    }

    async fn amend(&self, by: &Actor, event_id: &str, payload: &[u8]) -> Result<bool> {
        amend::run(self, by, event_id, payload).await
    }

    async fn set_paused_as(&self, by: &Actor, topic: &str, paused: bool) -> Result<()> {
        if topic.is_empty() || topic.len() > limits::TEXT_BYTES {
            let message = format!("a topic has 1 to {} bytes", limits::TEXT_BYTES);
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let database = self.checked().await?;
        let action = if paused { Action::Pause } else { Action::Resume };
        let mut trail = database.begin_trail(by, action, Filter::default().topic(topic).summary()).await?;
        database.change_on_record(action.as_str(), &holes![topic], &mut trail).await.map(drop)
    }

    async fn audit(&self, before: Option<Uuid>, limit: usize) -> Result<Vec<AuditRecord>> {
        self.checked().await?.require_trail().await?;
        self.database.audit(before, limit).await
    }

    async fn failures(&self, limit: usize) -> Result<Vec<Failure>> {
        self.checked().await?.failures(limit).await
    }

    async fn blocker(&self, key: &str) -> Result<Option<Entry>> {
        let database = self.checked().await?;
        let Some(head) = database.held_ids(&[Key::new(key.as_bytes())], 1).await?.pop() else {
            return Ok(None);
        };
        for mut scan in scans(database, &Filter::default(), &[State::Dead, State::Failing]) {
            scan.ids = head..=head;
            if let Some(listed) = database.list(&scan, 1, false).await?.pop() {
                return Ok(Some(listed.entry));
            }
        }
        Ok(None)
    }

    async fn local_consumers(&self) -> Result<Vec<(String, Arc<dyn Admin>)>> {
        let database = self.checked().await?;
        // MySQL hides the table from a role that has no right on it.
        if database.owner != Owner::Outbox || database.own_columns("_consumers").await?.is_empty() {
            return Ok(Vec::new());
        }
        let of = |name: String| {
            let store = Self::new(database.for_owner(Owner::Consumer(name.as_str().into())));
            (name, Arc::new(store) as _)
        };
        Ok(Names::read(database).await?.all_current().into_iter().map(of).collect())
    }

    async fn receipts(&self, event_ids: &[&str]) -> Result<Vec<Receipt>> {
        if event_ids.is_empty() {
            return Ok(Vec::new());
        }
        let database = self.checked().await?;
        let mut receipts = database.receipts(event_ids).await?;
        let names = match Names::read(database).await {
            // A role that may not see the later names gets the first ones.
            Err(error) if matches!(error.kind(), ErrorKind::Config | ErrorKind::Schema) => {
                return Ok(receipts);
            }
            names => names?,
        };
        for receipt in &mut receipts {
            receipt.consumer = names.current(&receipt.consumer).unwrap_or(&receipt.consumer).to_owned();
        }
        Ok(receipts)
    }

    fn reports(&self) -> Option<&dyn Reports> {
        Some(self)
    }

    fn positions(&self) -> Option<&dyn Positions> {
        (self.database.owner != Owner::Outbox).then_some(self)
    }

    async fn cleanup(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        let database = self.checked().await?;
        match database.owner {
            Owner::Outbox => cleanup::published(database, retention, progress).await,
            Owner::Consumer(_) => Ok(0),
        }
    }

    async fn cleanup_inbox(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        cleanup::markers(self.checked().await?, retention, progress).await
    }

    async fn cleanup_versions(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        cleanup::versions(self.checked().await?, retention, progress).await
    }
}

#[async_trait]
impl<D: Dialect> Reports for SqlStore<D> {
    async fn record(&self, report: &Report) -> Result<()> {
        self.checked().await?.report(report).await?;
        self.forget_old_reports_once().await
    }

    async fn latest(&self) -> Result<Vec<Report>> {
        self.checked().await?.reports().await
    }
}
