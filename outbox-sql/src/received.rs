//! A consumer's side of the received table.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use tokio::sync::OnceCell;
use txoutbox_core::admin::{Gap, Outcome};
use txoutbox_core::consumer::{
    Batch, EarlyEvents, Fingerprint, History, Load, Received, SkippedLimits, TopicLoad,
};
use txoutbox_core::{Admin, Error, ErrorKind, Event, Result, Store, Uuid, limits};

use crate::after_publish::AfterPublish;
use crate::database::Database;
use crate::dialect::Dialect;
use crate::drivers::ending::give_up;
use crate::drivers::{Begin, Transaction};
use crate::finding::Finding;
use crate::names::Names;
use crate::operations::micros;
use crate::owner::{ConsumerName, Owner};
use crate::record::Record;
use crate::statement::{Hole, Value};
use crate::store::SqlStore;
use crate::{doctor, holes};

/// Every server takes a statement of this size.
const SMALL_STATEMENT: usize = 1 << 20;

const TRIMMED_AT_ONCE: usize = 20_000;
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

/// The stream and the topic of the row that tests a write.
const PROBE: &str = "outbox.probe";

/// The [`Received`] rows of one consumer in a SQL database. Cheap to clone.
///
/// ```
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_sqlite as sqlite; }
/// use txoutbox::{Admin, Event, Publisher};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # let folder = tempfile::tempdir()?;
/// # let pool = txoutbox::sqlite::sqlx::SqlitePool::connect_with(txoutbox::sqlite::connect_options(folder.path().join("db"))).await?;
/// # let outbox = txoutbox::sqlite::SqliteOutbox::default();
/// # outbox.migrate(&pool).await?;
/// outbox.intake(pool.clone(), ["shipping"]).publish(&Event::new("1", "orders")).await?;
/// let status = outbox.received(pool, "shipping").admin().status().await?;
/// assert_eq!(status.backlog.pending, 1);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SqlReceived<D: Dialect, P> {
    store: SqlStore<D>,
    pool: P,
    registered: Arc<OnceCell<()>>,
}

impl<D: Dialect, P> SqlReceived<D, P> {
    pub(crate) fn new(database: Database<D>, pool: P) -> Self {
        Self {
            store: SqlStore::new(database).after_publish(AfterPublish::Delete),
            pool,
            registered: Arc::default(),
        }
    }

    /// The operator's queries, on this consumer's events. A handled event is deleted, so none can be replayed.
    pub fn admin(&self) -> impl Admin + use<D, P> {
        self.store.clone()
    }

    /// Checks the schema, the indexes, the grants and the database's health, for this consumer.
    pub async fn doctor(&self) -> Result<Vec<Finding>> {
        doctor::diagnose(self.store.database.clone()).await
    }

    fn ids<'a>(event_ids: &[&'a str]) -> [Hole<'a>; 2] {
        holes![event_id = Value::each(event_ids, |&id| id), count = event_ids.len()]
    }
}

impl<D: Dialect, P: Begin<D>> SqlReceived<D, P> {
    /// Writes the batch in one transaction, which a trial rolls back.
    async fn write(&self, database: &Database<D>, batch: &Batch, is_trial: bool) -> Result<()> {
        let stage = D::stage_arrivals(database, batch)?;
        if stage.size() > SMALL_STATEMENT
            && let largest = database.value::<usize>("largest_statement", &[]).await?
            && stage.size() + 1024 > largest
        {
            let message = format!(
                "it is over the {largest} bytes that the server takes at once (max_allowed_packet on MySQL)"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let (names, positions): (Vec<_>, Vec<_>) = batch.streams().unzip();
        let (checked, expected): (Vec<_>, Vec<_>) =
            names.iter().filter_map(|&name| Some((name, batch.expected(name)?))).unzip();
        let turns = holes![
            stream = Some(names).filter(|names| !names.is_empty()),
            position = positions,
            checked = Some(checked).filter(|names| !names.is_empty()),
            expected,
            is_trial
        ];

        let mut transaction = self.pool.begin_writing().await?;
        let [before, after] = ["before_arrivals", "after_arrivals"].map(|name| database.sql(name, &turns));
        let stored = async {
            transaction.run_if_any(&before?).await?;
            transaction.run(stage).await?;
            transaction.run_if_any(&after?).await
        };
        match stored.await {
            Ok(()) if is_trial => {
                P::roll_back(transaction).await;
                Ok(())
            }
            Ok(()) => P::commit(transaction).await,
            Err(error) => Err(give_up::<D, P>(transaction, error).await),
        }
    }

    /// The database, once it lists this consumer.
    async fn registered(&self) -> Result<&Database<D>> {
        let database = self.store.checked().await?;
        self.registered.get_or_try_init(|| database.execute("register", &[])).await?;
        Ok(database)
    }
}

#[async_trait]
impl<D: Dialect, P: Begin<D> + Clone + 'static> Received for SqlReceived<D, P> {
    fn consumer(&self) -> &str {
        self.store.database.owner.consumer_name().unwrap_or_default()
    }

    fn formerly(&self, former: &str) -> Result<Arc<dyn Received>> {
        limits::check_name("former name", former).map_err(|fault| Error::new(ErrorKind::Config, fault))?;
        let name = ConsumerName { former: Some(former.into()), ..self.consumer().into() };
        Ok(Arc::new(Self::new(self.store.database.for_owner(Owner::Consumer(name)), self.pool.clone())))
    }

    async fn other_readers(&self, streams: &[&str]) -> Result<Vec<String>> {
        let database = self.store.checked().await?;
        let readers: Vec<String> =
            database.column("other_readers", &holes![stream = streams.to_vec()]).await?;
        let names = Names::read(database).await?;
        Ok(readers.iter().map(|reader| names.current(reader).unwrap_or(reader).to_owned()).collect())
    }

    fn store(&self) -> Arc<dyn Store> {
        Arc::new(self.store.clone())
    }

    fn early(&self) -> &dyn EarlyEvents {
        &self.store
    }

    async fn insert(&self, batch: &Batch) -> Result<()> {
        self.write(self.registered().await?, batch, false).await
    }

    /// It writes a row and takes it back, because a full disk can refuse rows and still commit an empty batch.
    async fn try_writing(&self) -> Result<()> {
        let database = self.registered().await?;
        let mut batch = Batch::new();
        batch.push(PROBE, Event::new(Uuid::now_v7().to_string(), PROBE));
        match self.write(database, &batch, true).await {
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
            // Any other error may come from a constraint or a trigger that refuses just this row.
            _ => self.write(database, &Batch::new(), false).await,
        }
    }

    async fn positions(&self) -> Result<BTreeMap<String, String>> {
        self.store.checked().await?.positions().await
    }

    async fn was_read_without_position(&self, stream: &str) -> Result<bool> {
        self.store.checked().await?.was_read_without_position(stream).await
    }

    async fn history(&self) -> Result<History> {
        self.store.checked().await?.history().await
    }

    async fn record_gap(&self, gap: &Gap) -> Result<()> {
        self.store.checked().await?.record_gap(gap).await
    }

    async fn claim(&self, claims: &[(&str, Fingerprint)]) -> Result<()> {
        self.store.checked().await?.claim_ids(claims).await
    }

    async fn claims(&self, event_ids: &[&str]) -> Result<HashMap<String, Fingerprint>> {
        self.store.checked().await?.claims(event_ids).await
    }

    async fn load(&self) -> Result<Load> {
        let mut all = [0; 2];
        let mut early = [0; 2];
        let decode = |record: &mut Record| {
            // The early rows have no topic here.
            let topic: Option<String> = record.get("topic")?;
            let [rows, bytes] = if topic.is_some() { &mut all } else { &mut early };
            *rows += record.get::<u64>("all_rows")?;
            *bytes += record.get::<u64>("all_bytes")?;
            Ok(TopicLoad::new(
                topic.unwrap_or_default(),
                record.get("runnable_rows")?,
                record.get("runnable_bytes")?,
            ))
        };
        let runnable = self.store.checked().await?.select("load", &[], decode).await?;
        let mut load = Load::new(all[0], all[1], runnable);
        [load.early_rows, load.early_bytes] = early;
        Ok(load)
    }

    async fn applied(&self, event_ids: &[&str]) -> Result<Vec<String>> {
        if event_ids.is_empty() {
            Ok(Vec::new())
        } else {
            self.store.checked().await?.column("applied", &Self::ids(event_ids)).await
        }
    }

    async fn outcomes(&self, event_ids: &[&str]) -> Result<HashMap<String, Outcome>> {
        let database = self.store.checked().await?;
        let outcomes = database.outcomes(self.consumer(), event_ids).await?;
        Ok(outcomes.into_iter().map(|(event_id, (outcome, _))| (event_id, outcome)).collect())
    }

    async fn now(&self) -> Result<SystemTime> {
        self.store.database.value("now", &[]).await
    }

    async fn mark(&self, event_ids: &[&str]) -> Result<()> {
        if event_ids.is_empty() {
            Ok(())
        } else {
            self.store.checked().await?.execute("mark", &Self::ids(event_ids)).await
        }
    }

    async fn skip(&self, event_ids: &[&str]) -> Result<()> {
        // One statement cannot meet the same row twice, and two that lock rows in the same order cannot deadlock.
        let event_ids = Vec::from_iter(BTreeSet::from_iter(event_ids.iter().copied()));
        if event_ids.is_empty() {
            Ok(())
        } else {
            self.store.database.execute("note_skipped", &Self::ids(&event_ids)).await
        }
    }

    async fn keep_skipped(&self, event_ids: &[&str]) -> Result<()> {
        if event_ids.is_empty() {
            Ok(())
        } else {
            self.store.database.execute("keep_skipped", &Self::ids(event_ids)).await
        }
    }

    async fn trim_skipped(&self, limits: &SkippedLimits) -> Result<u64> {
        let database = self.store.checked().await?;
        let [rows, bytes] = [limits.rows, limits.bytes].map(|most| i64::try_from(most).unwrap_or(i64::MAX));
        let retention = limits.retention.map(|retention| micros(retention.min(CENTURY)));
        let holes = holes![rows, bytes, retention, limit = TRIMMED_AT_ONCE];
        let mut deleted = 0;
        loop {
            let ids: Vec<i64> = database.column("skipped_past_limits", &holes).await?;
            let has_more = ids.len() == TRIMMED_AT_ONCE;
            for ids in ids.chunks(TRIMMED_AT_ONCE / 10) {
                deleted += database.change("delete_skipped", &holes![id = ids.to_vec()]).await?;
            }
            if !has_more {
                return Ok(deleted);
            }
        }
    }

    async fn record_runs(&self, event_ids: &[&str], runs: u32) -> Result<()> {
        let holes = [&Self::ids(event_ids)[..], &holes![runs = i64::from(runs)]].concat();
        if event_ids.is_empty() { Ok(()) } else { self.store.database.execute("record_runs", &holes).await }
    }
}

impl<D: Dialect, P> fmt::Debug for SqlReceived<D, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlReceived").field("owner", &self.store.database.owner).finish_non_exhaustive()
    }
}
