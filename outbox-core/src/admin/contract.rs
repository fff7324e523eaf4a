use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use auto_impl::auto_impl;
use uuid::Uuid;

use super::{Actor, AuditRecord, Entry, Failure, Filter, Receipt, Repair, Reports, Rewind, State, Status};
use crate::{Error, ErrorKind, Event, Result};

/// The operator's queries. They are safe beside running relays and writers.
///
/// A store with an [audit trail](Self::audit) records each repair, pause and reading of a payload. The methods that
/// take an [`Actor`] say who it was; the others record the [default](Actor::default).
///
/// Every SQL store is one. Here the broker has rejected a message:
///
/// ```
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_sqlite as sqlite; }
/// use txoutbox::Admin;
/// use txoutbox::admin::{Actor, Filter, NO_PROGRESS, Repair, State};
/// # use txoutbox::{Event, Layered, PublishError, Relay, memory::MemoryPublisher};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # let folder = tempfile::tempdir()?;
/// # let pool = txoutbox::sqlite::sqlx::SqlitePool::connect_with(txoutbox::sqlite::connect_options(folder.path().join("db"))).await?;
/// # let outbox = txoutbox::sqlite::SqliteOutbox::default();
/// # outbox.migrate(&pool).await?;
/// # txoutbox::sqlite::sqlx::query("INSERT INTO outbox (topic, payload) VALUES ('orders', 'paid')").execute(&pool).await?;
/// let admin = outbox.store(pool);
/// # let rejecting = Layered::new(MemoryPublisher::new()).layer(async |_: Event| Err(PublishError::rejected("too large")));
/// # Relay::new(admin.clone(), rejecting).drain().await?;
/// let dead = Filter::default().topic("orders").states(&[State::Dead]);
/// let entries = admin.list(&dead, None, 100).await?;
/// assert_eq!(entries[0].last_error.as_deref(), Some("too large"));
///
/// let by = Actor::new("on-call").reason("the broker's limit is raised");
/// assert_eq!(admin.repair_as(&by, Repair::Retry, &dead, NO_PROGRESS).await?, 1);
/// assert_eq!(admin.status().await?.backlog.dead, 0);
/// # Ok(()) }
/// ```
#[async_trait]
#[auto_impl(Arc, Box)]
pub trait Admin: Send + Sync {
    /// The backlog and the live relays. It reads no published row.
    async fn status(&self) -> Result<Status>;

    /// Up to `limit` matching rows, newest first. To get the next page, pass the last
    /// [`Entry::id`] as `before`.
    async fn list(&self, filter: &Filter, before: Option<i64>, limit: usize) -> Result<Vec<Entry>>;

    /// One event, with its payload and headers. It fails for a row that cannot be read.
    async fn reveal(&self, by: &Actor, event_id: &str) -> Result<Option<Event>>;

    /// How many rows [`repair`](Self::repair) would change.
    async fn preview(&self, repair: Repair, filter: &Filter) -> Result<u64>;

    /// Repairs the rows that match when it begins, in short batches, and returns how many it changed. After each batch
    /// it reports the count so far.
    async fn repair_as(
        &self,
        by: &Actor,
        repair: Repair,
        filter: &Filter,
        progress: Progress<'_>,
    ) -> Result<u64>;

    /// Replaces the payload of a dead, failing or skipped event, and retries it. It keeps its id and its place in its key's
    /// order. Returns whether there was such an event. The audit trail gets its id, and neither payload.
    async fn amend(&self, by: &Actor, event_id: &str, payload: &[u8]) -> Result<bool> {
        let _ = (by, event_id, payload);
        Err(Error::new(ErrorKind::Config, "this store cannot amend a payload"))
    }

    /// Pauses or resumes a topic for every relay. Its messages wait, and hold their keys.
    async fn set_paused_as(&self, by: &Actor, topic: &str, paused: bool) -> Result<()>;

    /// Deletes rows that were published longer ago than `retention`, in short batches, and returns
    /// how many.
    async fn cleanup(&self, retention: Duration, progress: Progress<'_>) -> Result<u64>;

    /// Forgets inbox markers older than `retention`, and returns how many. An event that comes again
    /// after its marker has gone is applied again.
    async fn cleanup_inbox(&self, retention: Duration, progress: Progress<'_>) -> Result<u64>;

    /// Forgets version gates that have not moved for `retention`, and returns how many.
    async fn cleanup_versions(&self, retention: Duration, progress: Progress<'_>) -> Result<u64>;

    /// [`reveal`](Self::reveal), in this program's name.
    async fn event(&self, event_id: Uuid) -> Result<Option<Event>> {
        self.reveal(&Actor::default(), &event_id.to_string()).await
    }

    /// [`repair_as`](Self::repair_as), in this program's name.
    async fn repair(&self, repair: Repair, filter: &Filter, progress: Progress<'_>) -> Result<u64> {
        self.repair_as(&Actor::default(), repair, filter, progress).await
    }

    /// [`set_paused_as`](Self::set_paused_as), in this program's name.
    async fn set_paused(&self, topic: &str, paused: bool) -> Result<()> {
        self.set_paused_as(&Actor::default(), topic, paused).await
    }

    /// The names of an event's headers. A store with an audit trail overrides this, since it reveals nothing.
    async fn header_names(&self, event_id: &str) -> Result<Vec<String>> {
        let event = self.reveal(&Actor::default(), event_id).await?;
        Ok(event.iter().flat_map(|event| event.headers().keys().cloned()).collect())
    }

    /// Up to `limit` records of the audit trail, newest first. To get the next page, pass the last
    /// [`AuditRecord::id`] as `before`. It fails with [`ErrorKind::Schema`] where actions are not recorded.
    async fn audit(&self, before: Option<Uuid>, limit: usize) -> Result<Vec<AuditRecord>> {
        let _ = (before, limit);
        Err(Error::new(ErrorKind::Schema, "this store keeps no audit trail"))
    }

    /// The `limit` largest groups of dead and of failing rows, the dead first. A store that gives any must heed
    /// [`Filter::error`].
    async fn failures(&self, limit: usize) -> Result<Vec<Failure>> {
        let _ = limit;
        Ok(Vec::new())
    }

    /// The dead or failing row that holds this order key.
    async fn blocker(&self, key: &str) -> Result<Option<Entry>> {
        let filter = Filter::default().key(key).states(&[State::Dead, State::Failing]);
        let holds = |entry: &Entry| entry.held > 0 && entry.order_key.as_deref().is_none_or(|own| own == key);
        Ok(self.list(&filter, None, 1000).await?.into_iter().rfind(holds))
    }

    /// The consumers that have run in the same database, each with the queries on its own events.
    async fn local_consumers(&self) -> Result<Vec<(String, Arc<dyn Admin>)>> {
        Ok(Vec::new())
    }

    /// Which consumers in the same database have applied, skipped or discarded these events, and when.
    async fn receipts(&self, event_ids: &[&str]) -> Result<Vec<Receipt>> {
        let _ = event_ids;
        Ok(Vec::new())
    }

    /// Where the relays leave their reports. Without them, a dashboard lacks the rates and the outages.
    fn reports(&self) -> Option<&dyn Reports> {
        None
    }

    /// What an operator can do to a consumer's positions. An outbox has none.
    fn positions(&self) -> Option<&dyn Positions> {
        None
    }
}

/// An operator's acts on a consumer's positions, which [`Admin::status`] shows. Each is recorded in the audit trail.
#[async_trait]
pub trait Positions: Send + Sync {
    /// Has the consumer read one log again, or with `None` all of them, and returns their names. It is safe while the
    /// consumer runs, which then does so within a few seconds. Markers still drop the events that were applied.
    async fn rewind(&self, by: &Actor, stream: Option<&str>, to: &Rewind) -> Result<Vec<String>>;

    /// Closes the gap with this id, or with `None` all of them, and returns how many it closed.
    async fn close_gaps(&self, by: &Actor, id: Option<&str>) -> Result<u64>;
}

/// Hears how many rows a long operation has done so far.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);

/// A [`Progress`] that does nothing.
pub const NO_PROGRESS: Progress<'static> = &|_| ();
