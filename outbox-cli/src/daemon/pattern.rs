//! Keeps a set of relays equal to the outboxes that match a pattern.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::join_all;
use tokio::time::{sleep, timeout};
use txoutbox::store::{Change, Lease, Leases, Read, Row, RowRef, Scope};
use txoutbox::{ErrorKind, Health, Publisher, RelaySet, Store, async_trait};

use super::pages::Matches;
use super::work;
use crate::config::Settings;
use crate::database::{Database, fleet, on};
use crate::pools::shard_and_table;
use crate::usage;
use crate::values::Source;

pub(super) const SEARCH_INTERVAL: Duration = Duration::from_secs(4);
const SEARCH_TIMEOUT: Duration = Duration::from_secs(30);

type MakeStore = Box<dyn Fn(&str) -> Result<Box<dyn Store>> + Send + Sync>;

pub(super) async fn search(database: &Database, pattern: &str) -> txoutbox::Result<Vec<String>> {
    let silence = || {
        txoutbox::Error::new(
            ErrorKind::Unavailable,
            format!("the database did not answer within {SEARCH_TIMEOUT:?}"),
        )
    };
    timeout(SEARCH_TIMEOUT, database.find(pattern, false)).await.unwrap_or_else(|_| Err(silence()))
}

pub(super) struct Pattern {
    text: String,
    settings: Settings,
    database: Database,
    publisher: Arc<dyn Publisher>,
    store: MakeStore,
    set: RelaySet,
    /// Whether the last search succeeded.
    can_search: AtomicBool,
}

impl Pattern {
    /// `None` if the settings name one table.
    pub(super) fn new(
        settings: &Settings,
        database: &Database,
        publisher: &Arc<dyn Publisher>,
    ) -> Result<Option<Self>> {
        let Some(text) = settings.pattern() else { return Ok(None) };
        for (option, is_given) in [
            ("a consumer", settings.consumer.is_some()),
            ("--source cdc", settings.source == Some(Source::Cdc)),
            ("--notify", settings.notify == Some(true)),
        ] {
            ensure!(!is_given, usage(format!("{option} works on one table, and takes no pattern")));
        }
        let after_publish = work::after_publish(settings, database)?;
        let store: MakeStore = if shard_and_table(text).is_some() {
            // Each shard has a pool of its own, so there is nothing to gain by sleeping.
            let database = database.clone();
            Box::new(move |name| {
                Ok(on!(database.with_table(name)?, |outbox, pool| Box::new(
                    outbox.store(pool).after_publish(after_publish)
                )))
            })
        } else {
            on!(database, |outbox, pool| {
                let fleet = fleet(&outbox, pool);
                let database = database.clone();
                Box::new(move |table| {
                    Ok(Box::new(fleet.store(&database.outbox(table)?).after_publish(after_publish)))
                })
            })
        };
        Ok(Some(Self {
            text: text.to_owned(),
            settings: settings.clone(),
            database: database.clone(),
            publisher: Arc::clone(publisher),
            store,
            set: RelaySet::new(settings.name()),
            can_search: AtomicBool::new(false),
        }))
    }

    /// With an entry under its own text, which is not ready, if it cannot search.
    pub(super) fn health(&self) -> BTreeMap<String, Health> {
        let own = (!self.can_search.load(Relaxed)).then(|| (self.text.clone(), Health::default()));
        self.set.health().into_iter().chain(own).collect()
    }

    pub(super) fn matches(&self) -> Matches {
        let fault = (!self.can_search.load(Relaxed))
            .then(|| "the search for outboxes has not succeeded; see the log".to_owned());
        Matches { tables: self.outboxes(), fault }
    }

    fn outboxes(&self) -> Vec<String> {
        self.set.health().into_keys().collect()
    }

    pub(super) async fn run(
        &self,
        stop: impl Future<Output = ()>,
        hand_over: impl Future<Output = ()>,
    ) -> Result<()> {
        let (mut stop, mut hand_over) = (std::pin::pin!(stop), std::pin::pin!(hand_over));
        tokio::select! {
            found = self.search_until_it_succeeds(true) => found?,
            () = &mut stop => return Ok(()),
            () = &mut hand_over => return Ok(()),
        }
        if self.outboxes().is_empty() {
            let fault = format!(
                "no outbox matches {}; check its letter case and the grants, or run `outbox migrate`",
                self.text
            );
            ensure!(self.settings.until_empty != Some(true), fault);
            tracing::warn!("{fault}");
        }
        if self.settings.until_empty == Some(true) {
            return Ok(self.set.run_until_empty(stop).await.map(drop)?);
        }
        let searching = async {
            loop {
                sleep(SEARCH_INTERVAL).await;
                let _ = self.search_until_it_succeeds(false).await;
            }
        };
        let handing_over = async {
            tokio::select! { () = hand_over => {}, () = searching => pending().await }
            join_all(self.outboxes().iter().map(|name| self.set.remove(name))).await;
        };
        self.set
            .run_until(async {
                tokio::select! { () = stop => {}, () = handing_over => {} }
            })
            .await?;
        Ok(())
    }

    /// Like a relay, it gives up on a wrong setting only `at_first`.
    async fn search_until_it_succeeds(&self, at_first: bool) -> Result<()> {
        let mut logged = false;
        loop {
            let error = match search(&self.database, &self.text).await {
                Ok(names) => return self.keep_only(names),
                Err(error)
                    if at_first && matches!(error.kind(), ErrorKind::Config | ErrorKind::InvalidInput) =>
                {
                    return Err(error.into());
                }
                Err(error) => {
                    if error.kind() == ErrorKind::Config {
                        self.database.pools.refused();
                    }
                    format!("{error:#}")
                }
            };
            self.can_search.store(false, Relaxed);
            if !std::mem::replace(&mut logged, true) {
                tracing::warn!(outbox = self.settings.name(), error, "cannot search for outboxes; retrying");
            }
            sleep(SEARCH_INTERVAL / 8).await;
        }
    }

    fn keep_only(&self, names: Vec<String>) -> Result<()> {
        let (found, running) = (BTreeSet::from_iter(names), BTreeSet::from_iter(self.outboxes()));
        for name in running.difference(&found) {
            tracing::info!(outbox = name, "the outbox is gone");
            drop(self.set.remove(name));
        }
        for name in found.difference(&running) {
            let store = (self.store)(name).unwrap_or_else(|cause| Box::new(Unusable(cause.to_string())));
            self.set.insert(work::relay(&self.settings, store, Arc::clone(&self.publisher))?.name(name))?;
            tracing::info!(outbox = name, "found an outbox");
        }
        self.can_search.store(true, Relaxed);
        Ok(())
    }
}

/// Stands for a match whose name cannot be used, so that it shows wherever an outbox that fails does.
struct Unusable(String);

impl Unusable {
    fn fail<T>(&self) -> txoutbox::Result<T> {
        Err(txoutbox::Error::new(ErrorKind::Schema, &self.0))
    }
}

#[async_trait]
impl Store for Unusable {
    async fn lease(&self, _: Option<&Lease>) -> txoutbox::Result<Leases> {
        self.fail()
    }

    async fn fresh(&self, _: &Read) -> txoutbox::Result<Vec<Row>> {
        self.fail()
    }

    async fn due(&self, _: &Read) -> txoutbox::Result<Vec<Row>> {
        self.fail()
    }

    async fn settle(&self, _: &[(RowRef, Change)]) -> txoutbox::Result<()> {
        self.fail()
    }

    async fn unblock(&self, _: &Scope) -> txoutbox::Result<()> {
        self.fail()
    }

    async fn is_drained(&self) -> txoutbox::Result<bool> {
        self.fail()
    }
}
