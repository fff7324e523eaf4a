//! Keeps a set of relays equal to the outboxes that match a pattern.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures::future::join_all;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use txoutbox::store::{Change, Lease, Leases, Read, Row, RowRef, Scope};
use txoutbox::{ErrorKind, Health, Publisher, RelaySet, Store, async_trait};

use super::search::{self, Search};
use crate::config::Settings;
use crate::database::{Database, MakeStore, shard_and_table};
use crate::error::usage;
use crate::values::Source;
use crate::worker;

pub(super) struct Pattern {
    pub search: Search,
    settings: Settings,
    publisher: Arc<dyn Publisher>,
    store: MakeStore,
    set: RelaySet,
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
            ("a consumer", settings.consumer().is_some()),
            ("--source cdc", settings.capture.source == Some(Source::Cdc)),
            ("--notify", settings.capture.notify == Some(true)),
        ] {
            ensure!(!is_given, usage(format!("{option} works on one table, and takes no pattern")));
        }
        let after_publish = database.after_publish(settings)?;
        let store: MakeStore = if shard_and_table(text).is_some() {
            // Each shard has a pool of its own, so there is nothing to gain by sleeping.
            let database = database.clone();
            Box::new(move |name| Ok(database.with_table(name)?.table.store(after_publish)))
        } else {
            database.table.fleet(after_publish)
        };
        Ok(Some(Self {
            search: Search::new(text, database),
            settings: settings.clone(),
            publisher: Arc::clone(publisher),
            store,
            set: RelaySet::new(settings.name()),
        }))
    }

    /// The health of each outbox. Unless its last search succeeded, the pattern itself is listed too, as not ready.
    pub(super) fn health(&self) -> BTreeMap<String, Health> {
        let mut all = self.set.health();
        let matches = self.search.matches();
        // An outbox that has only just been found has no relay yet.
        for table in matches.tables {
            all.entry(table).or_default();
        }
        if matches.succeeded != Some(true) {
            all.insert(self.search.pattern.clone(), Health::default());
        }
        all
    }

    fn outboxes(&self) -> Vec<String> {
        self.set.health().into_keys().collect()
    }

    pub(super) async fn run(
        &self,
        stop: &CancellationToken,
        hand_over: impl Future<Output = ()>,
    ) -> Result<()> {
        let mut hand_over = pin!(hand_over);
        tokio::select! {
            found = self.search.first() => self.keep_only(found?)?,
            () = stop.cancelled() => return Ok(()),
            () = &mut hand_over => return Ok(()),
        }
        if self.outboxes().is_empty() {
            let fault = format!(
                "no outbox matches {}; check its letter case and the grants, or run `outbox migrate`",
                self.search.pattern
            );
            ensure!(!self.settings.until_empty(), fault);
            tracing::warn!("{fault}");
        }
        if self.settings.until_empty() {
            self.set.run_until_empty(stop.cancelled()).await?;
            return Ok(());
        }
        let handed_over = async {
            tokio::select! {
                () = hand_over => {}
                () = self.keep_searching() => {}
            }
            join_all(self.outboxes().iter().map(|name| self.set.remove(name))).await;
        };
        let stopped = async {
            stop.run_until_cancelled(handed_over).await;
        };
        Ok(self.set.run_until(stopped).await?)
    }

    async fn keep_searching(&self) {
        loop {
            sleep(search::INTERVAL).await;
            if let Err(error) = self.keep_only(self.search.next().await) {
                tracing::error!(error = format!("{error:#}"), "cannot take up an outbox");
            }
        }
    }

    fn keep_only(&self, names: Vec<String>) -> Result<()> {
        let found = BTreeSet::from_iter(names);
        let running = BTreeSet::from_iter(self.outboxes());
        for name in running.difference(&found) {
            tracing::info!(outbox = name, "the outbox is gone");
            drop(self.set.remove(name));
        }
        for name in found.difference(&running) {
            let store = (self.store)(name).unwrap_or_else(|cause| Box::new(Unusable(cause.to_string())));
            self.set.insert(worker::relay(&self.settings, store, Arc::clone(&self.publisher))?.name(name))?;
            tracing::info!(outbox = name, "found an outbox");
        }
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
