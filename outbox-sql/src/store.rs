//! The relay's side of a SQL outbox.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Mutex;
use tokio::time::Instant;
use txoutbox_core::admin::Status;
use txoutbox_core::store::{
    Change, Key, Lease, Leases, Lookout, Read, Rehearsal, Row, RowId, RowRef, Scope, Shards, Tails,
};
use txoutbox_core::{Admin, Error, ErrorKind, Result, Store, printable, tracing};

use crate::after_publish::AfterPublish;
use crate::database::Database;
use crate::dialect::Dialect;
use crate::fleet::watcher::Watcher;
use crate::operations::{Failure, References};
use crate::owner::Owner;
use crate::reader::Reader;
use crate::{names, schema};

/// Keeps a statement, with its error texts, well within a packet.
const FAILURES_PER_STATEMENT: usize = 1000;
/// A few milliseconds of work.
const KEYS_PER_STATEMENT: usize = 500;
const WATCH_INTERVAL: Duration = Duration::from_secs(5);

/// The [`Store`] and the [`Admin`] of a SQL outbox. Cheap to clone.
///
/// ```
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_sqlite as sqlite; }
/// use txoutbox::sqlite::AfterPublish;
/// use txoutbox::{Relay, memory::MemoryPublisher};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # let folder = tempfile::tempdir()?;
/// # let pool = txoutbox::sqlite::sqlx::SqlitePool::connect_with(txoutbox::sqlite::connect_options(folder.path().join("db"))).await?;
/// # let outbox = txoutbox::sqlite::SqliteOutbox::default();
/// # outbox.migrate(&pool).await?;
/// # txoutbox::sqlite::sqlx::query("INSERT INTO outbox (topic, payload) VALUES ('orders', 'paid')").execute(&pool).await?;
/// let (store, broker) = (outbox.store(pool).after_publish(AfterPublish::Delete), MemoryPublisher::new());
/// Relay::new(store, broker.clone()).drain().await?;
/// assert_eq!(broker.events().len(), 1);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SqlStore<D: Dialect> {
    pub(crate) database: Database<D>,
    pub(crate) after_publish: AfterPublish,
    memory: Arc<Memory<D>>,
    watcher: Option<Arc<Watcher<D>>>,
}

/// What the store remembers between calls. Losing it costs only time.
#[derive(Default)]
struct Memory<D: Dialect> {
    dialect: D::Memory,
    reader: Reader,
    checked: AtomicBool,
    has_claimed: AtomicBool,
    has_reported: AtomicBool,
    last_watch: Mutex<LastWatch>,
    /// Where a sweep that was cut short goes on.
    swept_to: Mutex<Option<Key>>,
}

/// The last look for problems.
#[derive(Default)]
struct LastWatch {
    at: Option<Instant>,
    /// What it found, which is not logged again.
    problems: Vec<String>,
}

impl<D: Dialect> SqlStore<D> {
    pub(crate) fn new(database: Database<D>) -> Self {
        Self { database, after_publish: AfterPublish::Mark, memory: Arc::default(), watcher: None }
    }

    pub(crate) fn watched_by(self, watcher: Watcher<D>) -> Self {
        Self { watcher: Some(Arc::new(watcher)), ..self }
    }

    /// Chooses what becomes of published rows. By default they are marked.
    #[must_use]
    pub fn after_publish(self, after_publish: AfterPublish) -> Self {
        Self { after_publish, ..self }
    }

    /// What it keeps for its database between calls.
    pub fn dialect_memory(&self) -> &D::Memory {
        &self.memory.dialect
    }

    /// The database, once it is known to have an outbox that this store can use.
    pub(crate) async fn checked(&self) -> Result<&Database<D>> {
        if !D::AFTER_PUBLISH.contains(&self.after_publish) {
            let message =
                format!("this database cannot {:?} published rows; mark or delete them", self.after_publish);
            return Err(Error::new(ErrorKind::Config, message.to_lowercase()));
        }
        if !self.memory.checked.load(Relaxed) {
            schema::check(&self.database).await?;
            names::resolve(&self.database).await?;
            self.memory.checked.store(true, Relaxed);
        }
        Ok(&self.database)
    }

    pub(crate) async fn forget_old_reports_once(&self) -> Result<()> {
        if self.memory.has_reported.swap(true, Relaxed) {
            Ok(())
        } else {
            self.database.execute("forget_old_reports", &[]).await
        }
    }

    /// Adds to `status` what the counts cannot show.
    pub(crate) async fn describe(&self, status: &mut Status) -> Result<()> {
        self.database.refusals(None, None).await?;
        if self.database.owner != Owner::Outbox {
            return Ok(());
        }
        status.problems = self.database.lost_triggers().await?;
        D::describe(&self.database, status).await
    }

    /// Fails if a later row may get a lower id. The engine comes first, because on some of them the schema cannot be checked.
    async fn check_id_order(&self) -> Result<()> {
        if let Some(fault) = D::engine_fault(&self.database).await? {
            return Err(refusal(format!(
                "{fault}. If ids do rise in commit order, say so with --trust-id-order"
            )));
        }
        match D::sequence_fault(self.checked().await?).await? {
            Some(fault) => Err(refusal(fault)),
            None => Ok(()),
        }
    }

    /// What was true at the start can change under a running relay.
    async fn watch(&self) -> Result<()> {
        let mut last = self.memory.last_watch.lock().await;
        if last.at.is_none_or(|at| at.elapsed() >= WATCH_INTERVAL) {
            if !self.database.trusts_id_order {
                self.check_id_order().await?;
            }
            self.checked().await?;
            let mut status = Status::default();
            self.describe(&mut status).await?;
            if let Some(fault) = D::refusal(&self.memory.dialect, &status) {
                return Err(refusal(fault));
            }
            for problem in status.problems.iter().filter(|problem| !last.problems.contains(problem)) {
                tracing::error!("{}", printable(problem));
            }
            *last = LastWatch { at: Some(Instant::now()), problems: status.problems };
        }
        Ok(())
    }

    /// Unblocks every held key of `shards`, a page at a time.
    async fn sweep(&self, shards: Shards) -> Result<()> {
        let mut swept_to = self.memory.swept_to.lock().await;
        loop {
            let heads = self.database.heads(swept_to.as_ref(), KEYS_PER_STATEMENT).await?;
            let blocked =
                heads.iter().filter(|head| head.parked && !head.timed && shards.contains(head.shard));
            self.database.unblock(blocked.map(|head| head.id).collect()).await?;
            *swept_to = heads.get(KEYS_PER_STATEMENT - 1).map(|head| head.key.clone());
            if swept_to.is_none() {
                return Ok(());
            }
        }
    }
}

/// Makes an error of kind `Schema`, which ends the relay.
fn refusal(fault: String) -> Error {
    Error::new(ErrorKind::Schema, fault)
}

#[async_trait]
impl<D: Dialect> Store for SqlStore<D> {
    /// It reads the schema's version too, so that a relay stops when a newer release migrates under it.
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases> {
        // A relay that is leaving must be able to give up its shards.
        if claim.is_some_and(|claim| !claim.ttl.is_zero()) {
            self.watch().await?;
        }
        let database = self.checked().await?;
        if let Some(claim) = claim {
            if !self.memory.has_claimed.load(Relaxed) {
                if let Owner::Consumer(_) = database.owner {
                    database.execute("register", &[]).await?;
                }
                // Every start adds a row, so every start removes those that are long gone.
                database.forget_old_relays().await?;
                self.memory.has_claimed.store(true, Relaxed);
            }
            database.claim(claim).await?;
        }
        let (leases, version) = database.leases().await?;
        if version.number == 0 {
            database.refusals(None, None).await?;
        }
        version.check_usable(&database.table, D::MIGRATIONS.len()).map(|()| leases)
    }

    async fn fresh(&self, read: &Read) -> Result<Vec<Row>> {
        D::fresh(&self.database, &self.memory.dialect, &self.memory.reader, read).await
    }

    async fn due(&self, read: &Read) -> Result<Vec<Row>> {
        self.memory.reader.due(&self.database, read).await
    }

    /// A key's published rows come before its failed row, and that before its parked ones. So this
    /// order of statements applies a prefix of each key's changes wherever it stops.
    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        let mut published = Vec::new();
        let mut failures = Vec::new();
        let mut parks = Vec::new();
        for &(row, ref change) in changes {
            match *change {
                Change::Published => published.push((row, ())),
                Change::Park { due } => parks.push((row, due)),
                Change::Retry { after, counted, ref error } => {
                    failures.push((row, Failure { after: Some(after), counted, holds: true, error }));
                }
                Change::Dead { hold, ref error } => {
                    failures.push((row, Failure { after: None, counted: true, holds: hold, error }));
                }
            }
        }
        if let Some(rows) = References::new(published) {
            D::published(&self.database, &self.memory.dialect, self.after_publish, &rows).await?;
        }
        let mut failures = failures.into_iter();
        while let Some(rows) = References::new(failures.by_ref().take(FAILURES_PER_STATEMENT)) {
            self.database.record_failures(&rows).await?;
        }
        if let Some(rows) = References::new(parks) {
            self.database.park(&rows).await?;
        }
        Ok(())
    }

    /// It finds the heads with a read and updates them by id, so that it locks no range.
    async fn unblock(&self, scope: &Scope) -> Result<()> {
        match scope {
            Scope::Shards(shards) => self.sweep(*shards).await,
            Scope::Keys(keys) => {
                for keys in keys.chunks(KEYS_PER_STATEMENT) {
                    self.database.unblock(self.database.held_ids(keys, 1).await?).await?;
                }
                Ok(())
            }
        }
    }

    /// Fresh rows are asked for first, because a row can become parked between the questions.
    async fn is_drained(&self) -> Result<bool> {
        // A relay may ask this before its first claim.
        self.watch().await?;
        self.database.refusals(None, None).await?;
        if self.database.any_fresh_to_send().await? {
            return Ok(false);
        }
        let mut after = None;
        loop {
            let mut heads = self.database.heads(after.as_ref(), KEYS_PER_STATEMENT).await?;
            if heads.iter().any(|head| head.parked) {
                return Ok(false);
            } else if heads.len() < KEYS_PER_STATEMENT {
                return Ok(!self.database.any_keyless_to_send().await?);
            }
            after = heads.pop().map(|head| head.key);
        }
    }

    async fn deleted(&self, rows: &[RowId]) -> Result<Vec<RowId>> {
        self.database.deleted(rows).await
    }

    fn admin(&self) -> Option<&dyn Admin> {
        Some(self)
    }

    fn tails(&self) -> Option<&dyn Tails> {
        (self.database.owner == Owner::Outbox).then_some(self)
    }

    fn rehearsal(&self) -> Option<&dyn Rehearsal> {
        Some(self)
    }

    fn lookout(&self) -> Option<&dyn Lookout> {
        Some(self.watcher.as_deref()?)
    }
}

impl<D: Dialect> fmt::Debug for SqlStore<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlStore")
            .field("table", &self.database.table)
            .field("after_publish", &self.after_publish)
            .finish_non_exhaustive()
    }
}
