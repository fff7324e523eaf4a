//! One relay, consumer or pattern of the config file, for as long as its settings stay the same.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::FutureExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use txoutbox::consumer::Received;
use txoutbox::{ErrorKind, Health, Publisher, RelayHandle, Rotating, Store};

use super::drain::Sends;
use super::pages::Pages;
use super::pattern::Pattern;
use super::work::{self, Work};
use crate::config::Settings;
use crate::database::{Database, Table, on};
use crate::pools::{Pools, Purpose};
use crate::secrets::{Secret, Watched};
use crate::{brokers, publishers};

/// One of several that cannot start, or has failed, is tried again this often.
const RESTART_INTERVAL: Duration = Duration::from_secs(10);
const REFUSAL_INTERVAL: Duration = Duration::from_millis(500);
const TRIAL_TIMEOUT: Duration = Duration::from_secs(5);

/// What the process asks of every entry.
#[derive(Default)]
pub(super) struct Orders {
    pub stop: watch::Sender<bool>,
    /// Whether an entry that fails starts again. Otherwise it ends, and the process with the last one.
    pub keep_trying: AtomicBool,
}

pub(super) async fn is_set(flag: &watch::Sender<bool>) {
    let _ = flag.subscribe().wait_for(|&set| set).await;
}

pub(super) struct Entry {
    pub settings: Settings,
    pub pages: Option<Arc<Pages>>,
    pub pattern: Option<Pattern>,
    /// They are counted only with `until_empty`.
    pub sends: Sends,
    /// As it read when the pool was made.
    url: Option<String>,
    database: Database,
    publisher: Arc<dyn Publisher>,
    /// A consumer's sources are built from these.
    sources_secrets: Rotating<()>,
    current: watch::Sender<Option<RelayHandle>>,
    /// Tells it to hand over. Its task keeps a receiver until it has.
    replaced: watch::Sender<bool>,
}

fn url_of(settings: &Settings) -> Option<String> {
    settings.database.as_ref().map(Secret::reveal)?.ok()
}

impl Entry {
    /// Checks all that can be checked without a server.
    pub(super) async fn new(settings: Settings) -> Result<Self> {
        let purpose = if settings.consumer.is_some() { Purpose::General } else { Purpose::Relays };
        let database = Database::open_for(purpose, &settings).await?;
        let publisher = publishers::build(&settings).await?;
        Self::with_publisher(settings, database, publisher).await
    }

    async fn with_publisher(
        settings: Settings,
        database: Database,
        mut publisher: Arc<dyn Publisher>,
    ) -> Result<Self> {
        let sends = Sends::default();
        if settings.until_empty == Some(true) {
            publisher = sends.counting(publisher);
        }
        let mut watched = Watched::default();
        if let Some(from) = settings.from.as_ref().filter(|_| settings.consumer.is_some()) {
            brokers::watch(&settings.route_to(from), &mut watched).await?;
        }
        let checked = settings.clone();
        let connect = move || {
            let settings = checked.clone();
            async move {
                if settings.consumer.is_some() {
                    crate::sources::connect(&settings).await.map_err(crate::usage)?;
                }
                Ok(())
            }
        };
        let sources_secrets = watched.follow(connect).await?;
        let pattern = Pattern::new(&settings, &database, &publisher)?;
        work::build(&settings, &database, Arc::clone(&publisher)).await?;
        let pages =
            if settings.listen.is_some() { Some(Arc::new(Pages::new(&settings).await?)) } else { None };
        Ok(Self {
            url: url_of(&settings),
            settings,
            pages,
            pattern,
            sends,
            database,
            publisher,
            sources_secrets,
            current: watch::Sender::default(),
            replaced: watch::Sender::default(),
        })
    }

    pub(super) fn has(&self, settings: &Settings) -> bool {
        self.settings == *settings && self.url == url_of(settings)
    }

    /// Fails if the database says that this cannot work. An outage says nothing.
    pub(super) async fn try_out(&self) -> Result<()> {
        self.database.check_file_exists()?;
        let trial = async {
            on!(self.database, |outbox, pool| match (self.settings.pattern(), &self.settings.consumer) {
                (Some(pattern), _) => self.database.find(pattern, false).await.map(drop),
                (_, Some(name)) => outbox.received(pool, name).store().lease(None).await.map(drop),
                _ => outbox.store(pool).lease(None).await.map(drop),
            })
        };
        match timeout(TRIAL_TIMEOUT, trial).await {
            Ok(Err(error)) if matches!(error.kind(), ErrorKind::Config | ErrorKind::Schema) => {
                Err(error.into())
            }
            _ => Ok(()),
        }
    }

    /// Of its relay or consumer, or of each outbox that its pattern has found.
    pub(super) fn health(&self) -> BTreeMap<String, Health> {
        let own = || self.current.borrow().as_ref().map_or_else(Health::default, RelayHandle::health);
        self.pattern
            .as_ref()
            .map_or_else(|| [(self.settings.name().to_owned(), own())].into(), Pattern::health)
    }

    /// Has it finish what is in flight, and stop.
    pub(super) fn replace(&self) {
        self.replaced.send_replace(true);
    }

    /// Closes the pools that it shares with others, so it is for the end of the process.
    pub(super) async fn close(&self) {
        self.database.pools.close().await;
    }

    /// Runs once the `former` entry of its name has stopped.
    pub(super) fn run_after(
        self: Arc<Self>,
        former: Option<Arc<Self>>,
        orders: &Arc<Orders>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let orders = Arc::clone(orders);
        let running = self.replaced.subscribe();
        async move {
            if let Some(former) = former {
                former.replaced.closed().await;
            }
            let result = self.run(&orders).await;
            drop(running);
            result
        }
    }

    /// Runs until it is stopped or replaced, or with `until_empty` until it is empty.
    pub(super) async fn run(&self, orders: &Orders) -> Result<()> {
        let result = tokio::select! {
            result = self.keep_running(orders) => result,
            never = self.pass_on_refusals() => match never {},
        };
        result.with_context(|| match &self.settings.consumer {
            Some(consumer) => format!("cannot run the consumer {consumer:?}"),
            None => format!("cannot relay {}", self.settings.name()),
        })
    }

    async fn keep_running(&self, orders: &Orders) -> Result<()> {
        let mut has_rotated = false;
        while !*orders.stop.borrow() && !*self.replaced.borrow() {
            tracing::info!(outbox = self.settings.name(), database = self.database.address(), "starting");
            let rotated = self.sources_secrets.changed().shared();
            let over = || async {
                tokio::select! { () = is_set(&self.replaced) => {}, () = rotated.clone() => {} }
            };
            let ended = AssertUnwindSafe(self.run_once(&orders.stop, over())).catch_unwind().await;
            self.current.send_replace(None);
            has_rotated |= rotated.peek().is_some();
            match ended.unwrap_or_else(|_| Err(anyhow!("the relay panicked"))) {
                Ok(()) if rotated.peek().is_some() => continue,
                Err(error) if has_rotated || orders.keep_trying.load(Relaxed) => {
                    tracing::error!(
                        outbox = self.settings.name(),
                        error = format!("{error:#}"),
                        "cannot relay; will try again"
                    );
                }
                result => return result,
            }
            self.database.pools.refused();
            self.sources_secrets.refused();
            tokio::select! { () = sleep(RESTART_INTERVAL) => {}, () = is_set(&orders.stop) => {}, () = over() => {} }
        }
        Ok(())
    }

    async fn run_once(
        &self,
        stop: &watch::Sender<bool>,
        hand_over: impl Future<Output = ()> + Send,
    ) -> Result<()> {
        self.database.check_file_exists()?;
        if let Some(pattern) = &self.pattern {
            return pattern.run(is_set(stop), hand_over).await;
        }
        // Building a source can wait for a cloud's credentials.
        let Work { handle, run } = tokio::select! {
            built = work::build(&self.settings, &self.database, Arc::clone(&self.publisher)) => built?,
            () = is_set(stop) => return Ok(()),
        };
        self.current.send_replace(Some(handle.clone()));
        let waking = async {
            match (&self.database.table, &*self.database.pools) {
                (Table::Postgres(outbox, _), Pools::Postgres { target, .. })
                    if self.settings.notify == Some(true) =>
                {
                    target.wake_on_notify(outbox, handle.clone()).await;
                }
                _ => pending().await,
            }
        };
        let handing_over = hand_over.map(|()| handle.hand_over()).then(|()| pending::<()>());
        let stopped = async {
            tokio::select! { () = is_set(stop) => {}, () = waking => {}, () = handing_over => {} }
        };
        Ok(run(stopped.boxed()).await?)
    }

    /// sqlx's pool and the sources do not tell their secrets of a refusal themselves.
    async fn pass_on_refusals(&self) -> Infallible {
        loop {
            sleep(REFUSAL_INTERVAL).await;
            let health = self.health();
            if health.values().any(|health| health.refused_for.is_some() && !health.store_available) {
                self.database.pools.refused();
            }
            if health.values().any(|health| health.unavailable_sources > 0) {
                self.sources_secrets.refused();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use txoutbox::{Event, PublishError, async_trait};

    use super::*;

    /// A panic in `publish` would fail only its message. This one unwinds the relay.
    #[derive(Default)]
    struct PanicsOnce(AtomicBool);

    #[async_trait]
    impl Publisher for PanicsOnce {
        async fn publish(&self, _: &Event) -> Result<(), PublishError> {
            Ok(())
        }

        fn limits(&self, _topic: &str) -> txoutbox::publisher::Limits {
            assert!(self.0.swap(true, Relaxed), "an injected bug");
            Default::default()
        }
    }

    /// Relays one message until the outbox is empty.
    async fn relay_with_a_panic(keep_trying: bool) -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let url = format!("sqlite://{}/outbox.db", folder.path().display());
        let settings: Settings = toml::from_str(&format!("database = {url:?}\nuntil_empty = true")).unwrap();
        let database = Database::open(&settings, true).await.unwrap();
        let Table::Sqlite(table, pool) = &database.table else { unreachable!() };
        table.migrate(pool).await.unwrap();
        sqlx::raw_sql("INSERT INTO outbox (topic) VALUES ('t')").execute(pool).await.unwrap();
        let entry = Entry::with_publisher(settings, database, Arc::new(PanicsOnce::default())).await.unwrap();
        entry.run(&Orders { keep_trying: keep_trying.into(), ..Orders::default() }).await
    }

    #[tokio::test]
    async fn a_relay_that_panics_ends_the_command_or_starts_again_beside_others() {
        let error = relay_with_a_panic(false).await.unwrap_err();
        assert!(format!("{error:#}").contains("the relay panicked"), "{error:#}");
        relay_with_a_panic(true).await.unwrap();
    }
}
