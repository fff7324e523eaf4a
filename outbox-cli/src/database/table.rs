//! What the command does with an outbox, whichever database it is in.

use std::sync::Arc;

use txoutbox::admin::Actor;
use txoutbox::consumer::Received;
use txoutbox::postgres::{Adoption, AdoptionPlan, AfterPublish, Begin, Finding, Fleet, Outbox, Pool, Shape};
use txoutbox::reconcile::Written;
use txoutbox::{Admin, Intake, Publisher, Result, Source, Store, async_trait};
use txoutbox_sql::Dialect;

use crate::config::Settings;
use crate::worker::{self, Worker};

/// Makes the store of the outbox of this name.
pub(crate) type MakeStore = Box<dyn Fn(&str) -> anyhow::Result<Box<dyn Store>> + Send + Sync>;

/// Which outboxes a pattern stands for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Matching {
    Existing,
    /// The outboxes that should exist.
    ToMigrate,
}

/// An outbox and the pool that reaches it. A method that takes a `consumer` is about that one's events, if it is given.
#[async_trait]
pub(crate) trait Table: Send + Sync {
    fn name(&self) -> String;
    async fn ping(&self) -> Result<()>;
    async fn doctor(&self, consumer: Option<&str>) -> Result<Vec<Finding>>;
    fn admin(&self, consumer: Option<&str>) -> Arc<dyn Admin>;
    fn written(&self) -> Box<dyn Written>;

    async fn migrate(&self) -> Result<()>;
    fn migration_sql(&self, from: usize) -> Result<String>;
    fn migration_statements(&self, from: usize) -> Result<Vec<String>>;

    fn store(&self, after_publish: AfterPublish) -> Box<dyn Store>;
    /// Reads the leases, which fails where a relay or a consumer could not start.
    async fn try_leases(&self, consumer: Option<&str>) -> Result<()>;

    /// The outboxes on the same pool that match.
    async fn find(&self, pattern: &str, matching: Matching) -> Result<Vec<String>>;
    /// Stores for those, whose relays sleep while they are idle.
    fn fleet(&self, after_publish: AfterPublish) -> MakeStore;

    async fn consumers(&self) -> Result<Vec<String>>;
    async fn current_name(&self, consumer: &str) -> Result<Option<String>>;
    async fn rename_consumer(&self, by: &Actor, old: &str, new: &str) -> Result<()>;
    async fn remove_consumer(&self, by: &Actor, name: &str, force: bool) -> Result<()>;
    fn received(&self, consumer: &str) -> Arc<dyn Received>;
    fn intake(&self, consumers: &[&str]) -> Intake;
    fn consumer(
        &self,
        name: &str,
        settings: &Settings,
        sources: Vec<Box<dyn Source>>,
        publisher: Arc<dyn Publisher>,
    ) -> anyhow::Result<Box<dyn Worker>>;

    async fn plan_adoption(&self, adoption: &Adoption) -> Result<AdoptionPlan>;
    async fn adoption_sql(&self, adoption: &Adoption) -> Result<String>;
    async fn adopt(&self, adoption: &Adoption) -> Result<Shape>;
    async fn undo_adoption(&self, adoption: &Adoption) -> Result<()>;
}

/// The one [`Table`], for each database `D` and its pool `P`.
pub(crate) struct SqlTable<D, P> {
    pub outbox: Outbox<D>,
    pub pool: P,
    trusts_id_order: bool,
}

fn outbox<D: Dialect>(name: &str, trusts_id_order: bool) -> Result<Outbox<D>> {
    let outbox = Outbox::new(name)?;
    Ok(if trusts_id_order { outbox.trust_id_order() } else { outbox })
}

impl<D: Dialect, P> SqlTable<D, P> {
    pub(super) fn new(name: &str, pool: P, trusts_id_order: bool) -> Result<Self> {
        Ok(Self { outbox: outbox(name, trusts_id_order)?, pool, trusts_id_order })
    }
}

#[async_trait]
impl<D: Dialect, P: Pool<D> + Begin<D, Transaction: 'static> + Clone> Table for SqlTable<D, P> {
    fn name(&self) -> String {
        self.outbox.table().to_string()
    }

    async fn ping(&self) -> Result<()> {
        self.pool.query_as_it_is("SELECT 1").await.map(drop)
    }

    async fn doctor(&self, consumer: Option<&str>) -> Result<Vec<Finding>> {
        match consumer {
            Some(name) => self.outbox.received(self.pool.clone(), name).doctor().await,
            None => self.outbox.doctor(&self.pool).await,
        }
    }

    fn admin(&self, consumer: Option<&str>) -> Arc<dyn Admin> {
        match consumer {
            Some(name) => Arc::new(self.outbox.received(self.pool.clone(), name).admin()),
            None => Arc::new(self.outbox.store(self.pool.clone())),
        }
    }

    fn written(&self) -> Box<dyn Written> {
        Box::new(self.outbox.store(self.pool.clone()))
    }

    async fn migrate(&self) -> Result<()> {
        self.outbox.migrate(&self.pool).await
    }

    fn migration_sql(&self, from: usize) -> Result<String> {
        self.outbox.migration_sql(from)
    }

    fn migration_statements(&self, from: usize) -> Result<Vec<String>> {
        self.outbox.migration_statements(from)
    }

    fn store(&self, after_publish: AfterPublish) -> Box<dyn Store> {
        Box::new(self.outbox.store(self.pool.clone()).after_publish(after_publish))
    }

    async fn try_leases(&self, consumer: Option<&str>) -> Result<()> {
        match consumer {
            Some(name) => self.received(name).store().lease(None).await.map(drop),
            None => self.outbox.store(self.pool.clone()).lease(None).await.map(drop),
        }
    }

    async fn find(&self, pattern: &str, matching: Matching) -> Result<Vec<String>> {
        let fleet = Fleet::<D>::new(self.pool.clone());
        match matching {
            Matching::Existing => fleet.find(pattern).await,
            Matching::ToMigrate => fleet.find_to_migrate(pattern).await,
        }
    }

    fn fleet(&self, after_publish: AfterPublish) -> MakeStore {
        let fleet = Fleet::<D>::new(self.pool.clone());
        let trusts_id_order = self.trusts_id_order;
        Box::new(move |name| {
            Ok(Box::new(fleet.store(&outbox(name, trusts_id_order)?).after_publish(after_publish)))
        })
    }

    async fn consumers(&self) -> Result<Vec<String>> {
        self.outbox.consumers(&self.pool).await
    }

    async fn current_name(&self, consumer: &str) -> Result<Option<String>> {
        self.outbox.current_name(&self.pool, consumer).await
    }

    async fn rename_consumer(&self, by: &Actor, old: &str, new: &str) -> Result<()> {
        self.outbox.rename_consumer(&self.pool, by, old, new).await
    }

    async fn remove_consumer(&self, by: &Actor, name: &str, force: bool) -> Result<()> {
        self.outbox.remove_consumer(&self.pool, by, name, force).await
    }

    fn received(&self, consumer: &str) -> Arc<dyn Received> {
        Arc::new(self.outbox.received(self.pool.clone(), consumer))
    }

    fn intake(&self, consumers: &[&str]) -> Intake {
        self.outbox.intake(self.pool.clone(), consumers)
    }

    fn consumer(
        &self,
        name: &str,
        settings: &Settings,
        sources: Vec<Box<dyn Source>>,
        publisher: Arc<dyn Publisher>,
    ) -> anyhow::Result<Box<dyn Worker>> {
        worker::consumer(self.outbox.consumer(self.pool.clone(), name), settings, sources, publisher)
    }

    async fn plan_adoption(&self, adoption: &Adoption) -> Result<AdoptionPlan> {
        self.outbox.plan_adoption(&self.pool, adoption).await
    }

    async fn adoption_sql(&self, adoption: &Adoption) -> Result<String> {
        self.outbox.adoption_sql(&self.pool, adoption).await
    }

    async fn adopt(&self, adoption: &Adoption) -> Result<Shape> {
        self.outbox.adopt(&self.pool, adoption).await
    }

    async fn undo_adoption(&self, adoption: &Adoption) -> Result<()> {
        self.outbox.undo_adoption(&self.pool, adoption).await
    }
}
