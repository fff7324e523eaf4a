//! From settings to a relay or a consumer.

use std::sync::Arc;

use anyhow::{Result, ensure};
use futures::future::BoxFuture;
use txoutbox::postgres::CdcStore;
use txoutbox::{DeadLetters, OnDead, Publisher, Relay, RelayHandle, Store};

use crate::config::Settings;
use crate::database::{Database, Table, on};
use crate::pools::Pools;
use crate::values::{self, AfterPublish, Source};
use crate::{sources, usage};

/// A relay or a consumer whose settings are checked. It runs until the future that it is given resolves.
pub(super) struct Work {
    pub handle: RelayHandle,
    pub run: Box<Run>,
}

type Run = dyn for<'a> FnOnce(BoxFuture<'a, ()>) -> BoxFuture<'a, txoutbox::Result<()>> + Send;

macro_rules! apply {
    ($worker:ident $settings:ident $($option:ident)*) => {$(
        if let Some(value) = $settings.$option {
            $worker = $worker.$option(value);
        }
    )*};
}

/// Gives a relay or a consumer the options that they share.
macro_rules! configured {
    ($worker:expr, $settings:ident, $publisher:ident) => {{
        let mut worker = $worker;
        if let Some(topic) = $settings.dead_letter_topic.as_deref().map(str::trim) {
            txoutbox::limits::check_name("dead-letter topic", topic).map_err(usage)?;
            worker = worker.death_hook(DeadLetters::new($publisher, topic));
        }
        apply!(worker $settings lease publish_timeout max_attempts poll_interval window window_bytes shutdown_grace);
        if $settings.on_dead == Some(values::OnDead::Skip) {
            worker = worker.on_dead(OnDead::Skip);
        }
        let worker = worker.backlog_metrics($settings.listen.is_some())
            .inbox_retention(values::finite($settings.inbox_retention))
            .version_retention(values::finite($settings.version_retention));
        worker.check().map_err(usage)?;
        worker
    }};
}

macro_rules! work {
    ($worker:expr, $settings:ident) => {{
        let (worker, until_empty) = ($worker, $settings.until_empty == Some(true));
        Work {
            handle: worker.handle(),
            run: Box::new(move |stopped| {
                Box::pin(async move {
                    if until_empty {
                        worker.run_until_empty(stopped).await.map(drop)
                    } else {
                        worker.run_until(stopped).await
                    }
                })
            }),
        }
    }};
}

pub(super) async fn build(
    settings: &Settings,
    database: &Database,
    publisher: Arc<dyn Publisher>,
) -> Result<Work> {
    match &settings.consumer {
        Some(name) => consumer(name, settings, database, publisher).await,
        None => Ok(work!(relay(settings, store(settings, database)?, publisher)?, settings)),
    }
}

pub(super) fn relay(
    settings: &Settings,
    store: Box<dyn Store>,
    publisher: Arc<dyn Publisher>,
) -> Result<Relay> {
    let retention = values::finite(settings.retention.or(Some(Relay::DEFAULT_RETENTION)));
    let relay = Relay::new(store, Arc::clone(&publisher)).name(settings.name()).retention(retention);
    Ok(configured!(
        settings.outbox_header.iter().map(|name| name.trim()).fold(relay, Relay::outbox_header),
        settings,
        publisher
    ))
}

async fn consumer(
    name: &str,
    settings: &Settings,
    database: &Database,
    publisher: Arc<dyn Publisher>,
) -> Result<Work> {
    let sources = sources::connect(settings).await.map_err(usage)?;
    Ok(on!(database, |outbox, pool| {
        let consumer =
            outbox.consumer(pool, name).forward(Arc::clone(&publisher)).outbox_name(settings.name());
        let mut consumer = sources.into_iter().fold(consumer, |consumer, source| consumer.from(source));
        if let Some(header) = &settings.id_header {
            consumer = consumer.id_header(header.trim());
        }
        apply!(consumer settings concurrency backlog hard_backlog hard_backlog_bytes);
        work!(configured!(consumer, settings, publisher), settings)
    }))
}

pub(super) fn after_publish(settings: &Settings, database: &Database) -> Result<txoutbox_sql::AfterPublish> {
    Ok(match settings.after_publish {
        Some(AfterPublish::Archive) => {
            database.postgres("--after-publish archive").map(|_| txoutbox_sql::AfterPublish::Archive)?
        }
        Some(AfterPublish::Delete) => txoutbox_sql::AfterPublish::Delete,
        Some(AfterPublish::Mark) | None => txoutbox_sql::AfterPublish::Mark,
    })
}

fn store(settings: &Settings, database: &Database) -> Result<Box<dyn Store>> {
    if settings.notify == Some(true) {
        database.postgres("--notify")?;
    }
    ensure!(
        settings.converter.is_none() || settings.preset.is_some(),
        usage("--converter needs --preset debezium")
    );
    let after_publish = after_publish(settings, database)?;
    if settings.source != Some(Source::Cdc) {
        ensure!(
            settings.source_table.is_none(),
            usage("--source-table needs --source cdc; to poll, use `outbox adopt`")
        );
        return Ok(on!(database, |outbox, pool| Box::new(outbox.store(pool).after_publish(after_publish))));
    }
    let (Table::Postgres(outbox, pool), Pools::Postgres { url, .. }) = (&database.table, &*database.pools)
    else {
        return Err(usage("--source cdc needs PostgreSQL"));
    };
    let store = CdcStore::rotating(outbox, pool.clone(), url).map_err(usage)?.after_publish(after_publish);
    Ok(Box::new(match &settings.source_table {
        Some(table) => store.source_table(settings.adoption(table)?),
        None => store,
    }))
}
