//! Change data capture: fresh messages come from the log, and everything else from the table.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::sync::{Mutex, Notify};
use txoutbox_adopt::Adoption;
use txoutbox_core::store::{Change, Lease, Leases, Read, Row, RowId, RowRef, Scope, Shards};
use txoutbox_core::{Admin, Result, Rotating, Store};
use txoutbox_postgres::internal::{Mode, store_beside_the_log};
use txoutbox_postgres::{PgOutbox, PgStore, Postgres, Target};
use txoutbox_sql::database::Database;
use txoutbox_sql::drivers::{Begin, Pool};
use txoutbox_sql::operations::id_and_stamp;
use txoutbox_sql::record::Record;
use txoutbox_sql::{AfterPublish, holes};

use crate::database::database;
use crate::history::History;
use crate::reader::Reader;
use crate::session::{Session, is_from_log};
use crate::slot::{self, Slot};
use crate::{emitted, table};

const CAPTURE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A [`Store`] that reads new messages from PostgreSQL's log, so that a row may be deleted in the
/// transaction that inserts it. Give each relay its own. One relay reads; the others stand by.
///
/// It creates its publication and slot when it first runs. A slot keeps the log for as long as it
/// exists, so call [`remove_slot`](crate::remove_slot) when you stop using it.
///
#[cfg_attr(with_servers, doc = "```")]
#[cfg_attr(not(with_servers), doc = "```no_run")]
/// # mod txoutbox { pub use txoutbox_core::*; pub mod postgres { pub use {txoutbox_postgres::*, txoutbox_postgres_cdc::*}; } }
/// use txoutbox::postgres::{CdcStore, PgOutbox, create_slot, remove_slot, sqlx::PgPool};
/// use txoutbox::{Message, Relay, memory::MemoryPublisher};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # let url = &*std::env::var("TEST_POSTGRES_URL")?;
/// # let outbox = PgOutbox::new(&format!("t{}", txoutbox::Uuid::now_v7().simple()))?;
/// let pool = PgPool::connect(url).await?;
/// outbox.migrate(&pool).await?;
/// create_slot(&outbox, &pool, None).await?;
///
/// let mut tx = pool.begin().await?;
/// outbox.emit(&mut tx, Message::new("orders", "paid")).await?;
/// tx.commit().await?;
///
/// let (store, broker) = (CdcStore::new(&outbox, pool.clone(), url)?, MemoryPublisher::new());
/// Relay::new(store, broker.clone()).drain().await?;
/// assert_eq!(broker.events().len(), 1);
/// remove_slot(&outbox, &pool, true).await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct CdcStore {
    table: PgStore,
    database: Database<Postgres>,
    writer: Box<dyn table::Writer>,
    target: Target,
    source: Option<Adoption>,
    session: Mutex<Session>,
    as_text: Arc<AtomicBool>,
    arrived: Arc<Notify>,
    /// The log position that `has_caught_up` waits for, or 0.
    drain_to: AtomicI64,
}

impl CdcStore {
    /// `url` reaches the same database as `pool`, directly, as a role with `REPLICATION`. If it lists several
    /// hosts, the pool must follow the primary too.
    pub fn new(
        outbox: &PgOutbox,
        pool: impl Pool<Postgres> + Begin<Postgres> + Clone,
        url: &str,
    ) -> Result<Self> {
        Ok(Self::reading(outbox, pool, Target::parse(url)?))
    }

    /// Like [`new`](Self::new), and each new connection logs in as the latest URL says. That must keep its hosts
    /// and its database.
    pub fn rotating(
        outbox: &PgOutbox,
        pool: impl Pool<Postgres> + Begin<Postgres> + Clone,
        url: &Rotating<String>,
    ) -> Result<Self> {
        Ok(Self::reading(outbox, pool, Target::rotating(url)?))
    }

    fn reading(
        outbox: &PgOutbox,
        pool: impl Pool<Postgres> + Begin<Postgres> + Clone,
        target: Target,
    ) -> Self {
        Self {
            table: store_beside_the_log(outbox, pool.clone()),
            database: database(outbox, pool.clone()),
            writer: Box::new(pool),
            target,
            as_text: Arc::default(),
            source: None,
            session: Mutex::default(),
            arrived: Arc::default(),
            drain_to: AtomicI64::new(0),
        }
    }

    /// Chooses what becomes of a published row that is still in the outbox table.
    pub fn after_publish(self, after_publish: AfterPublish) -> Self {
        Self { table: self.table.after_publish(after_publish), ..self }
    }

    /// Also reads a table of another shape, such as Debezium's, with no trigger and without ever
    /// writing to it. Messages that must wait are copied to the outbox table.
    pub fn source_table(self, table: Adoption) -> Self {
        Self { source: Some(table), ..self }
    }

    async fn connect(&self, session: &mut Session) -> Result<()> {
        let database = &self.database;
        // The check comes before the slot is made, which would keep the log for nobody if it failed.
        let mode = Mode::Replication { raw_text: slot::check_settings(database).await? };
        let mut connection = self.target.open(mode).await?;
        let history = History::of(&mut connection).await?;
        history.check(database.column("primary_since", &[]).await?.pop())?;
        session.enter(history);
        let Slot { capture, backlog_to, source } = slot::prepare(database, self.source.as_ref()).await?;
        database.execute("evict_reader", &holes![slot = &*capture.slot]).await?;
        if database.exists("slot_could_fail_over", &holes![slot = &*capture.slot]).await? {
            connection.run(&format!("ALTER_REPLICATION_SLOT \"{}\" (FAILOVER)", capture.slot)).await?;
        }
        if session.is_new() {
            database.execute("remove_half_parked", &holes![backlog_to]).await?;
        }
        session.is_mixed |= capture.tables.len() > 1 || emitted::are_in_use(database).await?;
        session.is_binary = !self.as_text.load(Ordering::Relaxed);
        connection.stream(&capture.slot, session.is_binary).await?;
        session.backlog_to = Some(backlog_to);
        session.reader = Some(Reader::spawn(
            connection,
            source,
            capture.slot.clone(),
            Arc::clone(&self.as_text),
            Arc::clone(&self.arrived),
            session.secrets.current(),
        ));
        session.capture = capture;
        Ok(())
    }

    /// Ends the relay if a table has left the publication, once what came before that is sent.
    async fn check_capture(&self, session: &mut Session) -> Result<()> {
        if session.capture_checked.is_some_and(|at| at.elapsed() < CAPTURE_CHECK_INTERVAL) {
            return Ok(());
        }
        session.capture_checked = Some(Instant::now());
        session.check_history(self.database.column("primary_since", &[]).await?.pop())?;
        match slot::uncaptured(&self.database, &session.capture).await? {
            Some(error) if self.has_caught_up().await? => Err(error),
            _ => Ok(()),
        }
    }

    /// Whether the log is confirmed up to where it was when this was first asked.
    async fn has_caught_up(&self) -> Result<bool> {
        let database = &self.database;
        let slot: String = database.value("slot_name", &[]).await?;
        let decode = |record: &mut Record| Ok((record.get("written")?, record.get::<i64>("confirmed")?));
        let positions = database.select("log_positions", &holes![slot], decode).await?.pop();
        let Some((written, confirmed)) = positions else { return Ok(false) };
        let awaited = self.drain_to.compare_exchange(0, written, Ordering::Relaxed, Ordering::Relaxed).err();
        if confirmed < awaited.unwrap_or(written) {
            return Ok(false);
        }
        self.drain_to.store(0, Ordering::Relaxed);
        Ok(true)
    }
}

/// The same read, of the whole table.
fn of_table(read: &Read, session: &Session) -> Read {
    let mut read = read.clone();
    read.shards = Shards::ALL;
    read.skip =
        read.skip.iter().filter_map(|&id| Some(session.in_table(RowRef { id, version: 0 })?.id)).collect();
    read
}

fn in_one_shard(mut rows: Vec<Row>) -> Vec<Row> {
    rows.iter_mut().for_each(|row| row.shard = 0);
    rows
}

#[async_trait]
impl Store for CdcStore {
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases> {
        if claim.is_some_and(|claim| claim.shards.is_empty()) {
            let ended = self.session.lock().await.end();
            ended.close(&self.database).await;
        }
        let leases = self.table.lease(claim).await;
        // A server that is shutting down waits for its replication connections.
        if leases.is_err()
            && let Ok(mut session) = self.session.try_lock()
        {
            session.reader = None;
        }
        leases
    }

    async fn fresh(&self, read: &Read) -> Result<Vec<Row>> {
        let mut session = self.session.lock().await;
        if session.reader.is_none() {
            self.connect(&mut session).await?;
        }
        self.check_capture(&mut session).await?;
        if let Some(backlog_to) = session.backlog_to {
            let mut rows = self.table.fresh(&of_table(read, &session)).await?;
            rows.retain(|row| id_and_stamp(row.reference.id).0 <= backlog_to);
            if !rows.is_empty() {
                return Ok(in_one_shard(rows));
            }
            // The relay may yet drop a row that it has, and would then need it again.
            if read.skip.iter().all(|&id| is_from_log(id)) {
                session.backlog_to = None;
            }
        }
        match session.fresh(&self.database, read).await {
            Err(_)
                if session.is_binary && session.reader.is_none() && self.as_text.load(Ordering::Relaxed) =>
            {
                self.arrived.notify_one();
                Ok(Vec::new())
            }
            rows => rows,
        }
    }

    async fn due(&self, read: &Read) -> Result<Vec<Row>> {
        let read = of_table(read, &*self.session.lock().await);
        self.table.due(&read).await.map(in_one_shard)
    }

    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        let mut session = self.session.lock().await;
        session.park_in_table(&self.database, &*self.writer, changes).await?;
        let in_table: Vec<_> = changes
            .iter()
            .filter_map(|(reference, change)| Some((session.in_table(*reference)?, change.clone())))
            .collect();
        drop(session);
        self.table.settle(&in_table).await?;
        self.session.lock().await.settled(changes);
        Ok(())
    }

    async fn unblock(&self, scope: &Scope) -> Result<()> {
        self.table
            .unblock(if let Scope::Shards(_) = scope { &Scope::Shards(Shards::ALL) } else { scope })
            .await
    }

    async fn is_drained(&self) -> Result<bool> {
        if !self.has_caught_up().await? {
            return Ok(false);
        }
        let capture = self.session.lock().await.capture.clone();
        match slot::uncaptured(&self.database, &capture).await? {
            Some(error) => Err(error),
            None => self.table.is_drained().await,
        }
    }

    async fn deleted(&self, rows: &[RowId]) -> Result<Vec<RowId>> {
        let session = self.session.lock().await;
        let by_row: HashMap<_, _> =
            rows.iter().filter_map(|&id| Some((session.only_in_table(id)?, id))).collect();
        drop(session);
        let deleted = self.table.deleted(&Vec::from_iter(by_row.keys().copied())).await?;
        Ok(deleted.iter().filter_map(|row| by_row.get(row).copied()).collect())
    }

    fn shard_count(&self) -> u8 {
        1
    }

    async fn notified(&self) {
        self.arrived.notified().await;
    }

    fn admin(&self) -> Option<&dyn Admin> {
        Some(&self.table)
    }
}

impl fmt::Debug for CdcStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CdcStore").field("table", &self.table).finish_non_exhaustive()
    }
}
