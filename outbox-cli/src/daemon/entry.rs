//! One relay, consumer or pattern of the config file, for as long as its settings stay the same.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use txoutbox::postgres::CdcStore;
use txoutbox::{ErrorKind, Health, Publisher, RelayHandle, Rotating, Store, within};

use super::pages::Pages;
use super::pattern::Pattern;
use super::sends::Sends;
use crate::config::Settings;
use crate::database::{Database, Matching, Purpose};
use crate::error::usage;
use crate::secrets::Watched;
use crate::values::Source;
use crate::worker::{self, Worker};
use crate::{brokers, publishers, sources};

const REFUSAL_INTERVAL: Duration = Duration::from_millis(500);
const TRIAL_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) type Entries = Vec<Arc<Entry>>;

pub(super) struct Entry {
    pub settings: Settings,
    pub pages: Option<Arc<Pages>>,
    pub pattern: Option<Pattern>,
    /// Sends are counted only with `until_empty`.
    pub sends: Sends,
    /// This changes with the secrets that a consumer's sources are built from.
    pub source_secrets: Rotating<()>,
    /// What the database's URL was when the pool was made.
    url: Option<String>,
    database: Database,
    publisher: Arc<dyn Publisher>,
    /// The handle of its relay or consumer, while that runs.
    running: Mutex<Option<RelayHandle>>,
}

/// Takes the handle back when a run ends, even by a panic.
struct Running<'a>(&'a Mutex<Option<RelayHandle>>);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.lock().take();
    }
}

impl Entry {
    /// Checks all that can be checked without a server.
    pub(super) async fn new(settings: Settings) -> Result<Self> {
        let purpose = if settings.consumer().is_some() { Purpose::General } else { Purpose::Relays };
        let database = Database::open_for(purpose, &settings).await?;
        let publisher = publishers::build(&settings).await?;
        Self::with_publisher(settings, database, publisher).await
    }

    pub(super) async fn with_publisher(
        settings: Settings,
        database: Database,
        mut publisher: Arc<dyn Publisher>,
    ) -> Result<Self> {
        let sends = Sends::default();
        if settings.until_empty() {
            publisher = sends.counting(publisher);
        }
        let mut entry = Self {
            source_secrets: follow_source_secrets(&settings).await?,
            pattern: Pattern::new(&settings, &database, &publisher)?,
            url: database_url(&settings),
            pages: None,
            running: Mutex::default(),
            settings,
            sends,
            database,
            publisher,
        };
        entry.worker().await?;
        if entry.settings.serving.listen.is_some() {
            entry.pages = Some(Arc::new(Pages::new(&entry.settings).await?));
        }
        Ok(entry)
    }

    pub(super) fn has(&self, settings: &Settings) -> bool {
        self.settings == *settings && self.url == database_url(settings)
    }

    /// Fails if the database says that this cannot work. An outage says nothing.
    pub(super) async fn try_out(&self) -> Result<()> {
        self.database.server.check_exists()?;
        let trial = async {
            match self.settings.pattern() {
                Some(pattern) => self.database.find(pattern, Matching::Existing).await.map(drop),
                None => self.database.table.try_leases(self.settings.consumer()).await,
            }
        };
        match within(TRIAL_TIMEOUT, "the database", trial).await {
            Err(error) if matches!(error.kind(), ErrorKind::Config | ErrorKind::Schema) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// The health of its relay or consumer, or of each outbox that its pattern has found.
    pub(super) fn health(&self) -> BTreeMap<String, Health> {
        if let Some(pattern) = &self.pattern {
            return pattern.health();
        }
        let health = self.running.lock().as_ref().map(RelayHandle::health).unwrap_or_default();
        [(self.settings.name().to_owned(), health)].into()
    }

    /// Closes the pools that it shares with others, so it is for the end of the process.
    pub(super) async fn close(&self) {
        self.database.close().await;
    }

    /// Runs until it fails, is stopped or has handed over, or with `until_empty` until it is empty.
    pub(super) async fn run_once(
        &self,
        stop: &CancellationToken,
        hand_over: impl Future<Output = ()> + Send,
    ) -> Result<()> {
        tracing::info!(outbox = self.settings.name(), database = self.database.server.address(), "starting");
        self.database.server.check_exists()?;
        if let Some(pattern) = &self.pattern {
            return pattern.run(stop, hand_over).await;
        }
        // Building a source can wait for a cloud's credentials.
        let Some(worker) = stop.run_until_cancelled(self.worker()).await.transpose()? else { return Ok(()) };
        let handle = worker.handle();
        *self.running.lock() = Some(handle.clone());
        let _running = Running(&self.running);
        let handing_over = async {
            hand_over.await;
            // The worker ends by itself once it has handed over.
            handle.hand_over();
            pending().await
        };
        let stopped = async {
            tokio::select! {
                () = stop.cancelled() => {}
                () = self.wake_on_notify(&handle) => {}
                () = handing_over => {}
            }
        };
        Ok(worker.run(stopped.boxed(), self.settings.until_empty()).await?)
    }

    async fn wake_on_notify(&self, handle: &RelayHandle) {
        if self.settings.capture.notify == Some(true)
            && let Ok(table) = self.database.postgres("--notify")
        {
            table.target.wake_on_notify(&table.outbox, handle.clone()).await;
        }
        pending().await
    }

    async fn worker(&self) -> Result<Box<dyn Worker>> {
        let publisher = Arc::clone(&self.publisher);
        match self.settings.consumer() {
            Some(name) => {
                let sources = sources::connect(&self.settings).await.map_err(usage)?;
                self.database.table.consumer(name, &self.settings, sources, publisher)
            }
            None => Ok(Box::new(worker::relay(&self.settings, self.store()?, publisher)?)),
        }
    }

    fn store(&self) -> Result<Box<dyn Store>> {
        let Self { settings, database, .. } = self;
        if settings.capture.notify == Some(true) {
            database.postgres("--notify")?;
        }
        ensure!(
            settings.publishing.converter.is_none() || settings.shape.preset.is_some(),
            usage("--converter needs --preset debezium")
        );
        let after_publish = database.after_publish(settings)?;
        if settings.capture.source != Some(Source::Cdc) {
            ensure!(
                settings.capture.source_table.is_none(),
                usage("--source-table needs --source cdc; to poll, use `outbox adopt`")
            );
            return Ok(database.table.store(after_publish));
        }
        let table = database.postgres("--source cdc")?;
        let mut store = CdcStore::rotating(&table.outbox, table.pool, table.url).map_err(usage)?;
        if let Some(name) = &settings.capture.source_table {
            store = store.source_table(settings.adoption(name)?);
        }
        Ok(Box::new(store.after_publish(after_publish)))
    }

    /// After a failure, which a refused login may have caused.
    pub(super) fn read_secrets_again(&self) {
        self.database.server.refused();
        self.source_secrets.refused();
    }

    /// sqlx's pool and the sources do not tell their secrets of a refusal themselves.
    pub(super) async fn pass_on_refusals(&self) -> Infallible {
        loop {
            sleep(REFUSAL_INTERVAL).await;
            let health = self.health();
            if health.values().any(|health| health.refused_for.is_some() && !health.store_available) {
                self.database.server.refused();
            }
            if health.values().any(|health| health.unavailable_sources > 0) {
                self.source_secrets.refused();
            }
        }
    }
}

fn database_url(settings: &Settings) -> Option<String> {
    settings.target.database.as_ref()?.reveal().ok()
}

/// A new secret counts as a change only once sources can be built from it.
async fn follow_source_secrets(settings: &Settings) -> Result<Rotating<()>> {
    let mut watched = Watched::default();
    if let Some(from) = &settings.receiving.from
        && settings.consumer().is_some()
    {
        brokers::watch(&settings.route_to(from), &mut watched).await?;
    }
    let settings = settings.clone();
    let try_sources = move || {
        let settings = settings.clone();
        async move {
            if settings.consumer().is_some() {
                sources::connect(&settings).await.map_err(usage)?;
            }
            Ok(())
        }
    };
    watched.follow(try_sources).await
}
