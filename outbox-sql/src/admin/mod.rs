//! The operator's side of a SQL outbox.

mod cleanup;
mod repair;

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use txoutbox_core::admin::{Entry, Filter, Progress, RelayStatus, Repair, State, Status, TopicStatus};
use txoutbox_core::{Admin, Error, ErrorKind, Event, Result, Store, Uuid, limits};

use crate::SqlStore;
use crate::backend::Backend;
use crate::database::Database;
use crate::operations::Scan;

/// Rows per statement: a few milliseconds of work.
const BATCH: usize = 1000;

/// The scans that together find the rows that match `filter` and are in one of `allowed`. Fresh rows come
/// first and dead ones last, because that is the way that rows move.
fn scans<'a, D>(database: &Database<D>, filter: &'a Filter, allowed: &[State]) -> Vec<Scan<'a>> {
    let is_received = database.consumer.is_some();
    let among = |states: &[State], state| {
        states.is_empty()
            || states.contains(&state)
            || (matches!(state, State::Failing | State::Held) && states.contains(&State::Pending))
    };
    let wanted =
        State::ALL.iter().copied().filter(|&state| among(&filter.states, state) && among(allowed, state));
    let states: Vec<_> = wanted.collect();
    let stored_as = |stored| {
        states.iter().any(|state| match state {
            State::Dead => stored == 2,
            State::Failing => stored == 1,
            _ => stored < 2,
        })
    };
    let named = filter.event_names.as_ref().filter(|_| is_received).map(Vec::len);
    let stored_states = match named.or(filter.event_ids.as_ref().map(Vec::len)) {
        Some(ids) if ids == 0 || states.is_empty() => Vec::new(),
        None if is_received || !states.contains(&State::Published) => {
            (0..3).filter(|&stored| stored_as(stored)).map(Some).collect()
        }
        _ => vec![None],
    };
    let scan =
        |stored_state| Scan { filter, states: states.clone(), stored_state, ids: i64::MIN + 1..=i64::MAX };
    stored_states.into_iter().map(scan).collect()
}

impl<D: Backend> SqlStore<D> {
    fn check_can(&self, repair: Repair) -> Result<()> {
        if repair == Repair::Replay && self.database.consumer.is_some() {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a consumer keeps no handled event, so it has none to replay",
            ));
        }
        Ok(())
    }
}

#[async_trait]
impl<D: Backend> Admin for SqlStore<D> {
    async fn status(&self) -> Result<Status> {
        let leases = self.lease(None).await?;
        let (mut status, mut topics) = (Status::default(), BTreeMap::<String, TopicStatus>::new());
        self.describe(&mut status).await?;
        for (topic, more) in self.database.backlog().await? {
            for backlog in [&mut topics.entry(topic).or_default().backlog, &mut status.backlog] {
                (backlog.pending, backlog.held) = (backlog.pending + more.pending, backlog.held + more.held);
                (backlog.scheduled, backlog.dead) =
                    (backlog.scheduled + more.scheduled, backlog.dead + more.dead);
                backlog.oldest_pending_seconds =
                    backlog.oldest_pending_seconds.max(more.oldest_pending_seconds);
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
            (relay.id, relay.shards) = (lease.relay, lease.shards.len());
            status.relays.push(relay);
        }
        status.relays.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(status)
    }

    async fn list(&self, filter: &Filter, before: Option<i64>, limit: usize) -> Result<Vec<Entry>> {
        let (database, mut entries) = (self.checked().await?, Vec::<Entry>::new());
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

    async fn event(&self, event_id: Uuid) -> Result<Option<Event>> {
        self.event_named(&event_id.to_string()).await
    }

    async fn event_named(&self, event_id: &str) -> Result<Option<Event>> {
        let event = match (self.checked().await?, event_id.parse::<Uuid>()) {
            (database, _) if database.consumer.is_some() => database.event(event_id).await?,
            (database, Ok(event_id)) => database.event(&event_id.to_string()).await?,
            (_, Err(_)) => None,
        };
        event.transpose().map_err(|reason| Error::new(ErrorKind::InvalidInput, reason))
    }

    async fn preview(&self, repair: Repair, filter: &Filter) -> Result<u64> {
        let (database, mut count) = (self.checked().await?, 0);
        self.check_can(repair)?;
        for scan in scans(database, filter, repair.states(filter)) {
            count += database.count(&scan).await?;
        }
        Ok(count)
    }

    async fn repair(&self, repair: Repair, filter: &Filter, progress: Progress<'_>) -> Result<u64> {
        self.checked().await?;
        self.check_can(repair)?;
        repair::run(self, repair, filter, progress).await
    }

    async fn set_paused(&self, topic: &str, paused: bool) -> Result<()> {
        if topic.is_empty() || topic.len() > limits::TEXT_BYTES {
            let message = format!("a topic has 1 to {} bytes", limits::TEXT_BYTES);
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.checked().await?.set_paused(topic, paused).await
    }

    async fn cleanup(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        let database = self.checked().await?;
        if database.consumer.is_some() {
            Ok(0)
        } else {
            cleanup::published(database, retention, progress).await
        }
    }

    async fn cleanup_inbox(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        cleanup::markers(self.checked().await?, retention, progress).await
    }

    async fn cleanup_versions(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        cleanup::versions(self.checked().await?, retention, progress).await
    }
}
