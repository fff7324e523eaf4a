//! `relay` and `consume`, for one outbox or several.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use tokio::sync::watch;
use txoutbox::postgres::CdcStore;
use txoutbox::{Publisher, Relay, RelayHandle, Store};

use crate::config::Settings;
use crate::database::{Database, on};
use crate::listen::{self, Current};
use crate::values::{self, AfterPublish, Source};
use crate::{publishers, stdout, usage};

/// One of several outboxes that cannot start, or has failed, is tried again this often.
const RESTART_INTERVAL: Duration = Duration::from_secs(10);

/// A relay or a consumer whose settings are checked. It runs until the future that it is given resolves.
pub(super) struct Work {
    pub handle: RelayHandle,
    pub run: Box<Run>,
}

type Run = dyn for<'a> FnOnce(BoxFuture<'a, ()>) -> BoxFuture<'a, txoutbox::Result<()>> + Send;

/// Gives a relay or a consumer the options that they share, and makes it a [`Work`].
macro_rules! work {
    ($worker:expr, $settings:expr) => {{
        let (mut worker, settings): (_, &Settings) = ($worker, $settings);
        work!(@apply worker settings lease publish_timeout max_attempts poll_interval window window_bytes shutdown_grace);
        if settings.on_dead == Some($crate::values::OnDead::Skip) {
            worker = worker.on_dead(txoutbox::OnDead::Skip);
        }
        let worker = (worker.name(settings.name()).backlog_metrics(settings.listen.is_some()))
            .inbox_retention($crate::values::finite(settings.inbox_retention))
            .version_retention($crate::values::finite(settings.version_retention));
        worker.check().map_err($crate::usage)?;
        let (handle, until_empty) = (worker.handle(), settings.until_empty == Some(true));
        Work {
            handle,
            run: Box::new(move |stopped| {
                Box::pin(async move { if until_empty { worker.run_until_empty(stopped).await.map(drop) } else { worker.run_until(stopped).await } })
            }),
        }
    }};
    (@apply $worker:ident $settings:ident $($option:ident)*) => {$(
        if let Some(value) = $settings.$option {
            $worker = $worker.$option(value);
        }
    )*};
}
pub(super) use work;

struct Outbox {
    settings: Settings,
    database: Database,
    publisher: Arc<dyn Publisher>,
    current: Current,
}

pub(super) async fn run(all: &[Settings]) -> Result<()> {
    let Some(process) = all.first() else { return Ok(()) };
    let until_empty = process.until_empty == Some(true);
    if process.max_runtime.is_some() && !until_empty {
        return Err(usage("--max-runtime needs --until-empty"));
    }
    let terminated = termination()?;
    let mut outboxes = Vec::new();
    for settings in all {
        let (database, publisher) = (Database::open(settings, false)?, publishers::build(settings).await?);
        let outbox = Outbox { settings: settings.clone(), database, publisher, current: Current::default() };
        outbox.work().await?;
        outboxes.push(outbox);
    }
    if let Some(address) = &process.listen {
        let served: Vec<_> =
            outboxes.iter().map(|outbox| (&outbox.settings, outbox.current.clone())).collect();
        listen::start(address, &served).await?;
    }

    let stop = watch::Sender::new(false);
    let keep_trying = all.len() > 1 && !until_empty;
    let tasks = outboxes.into_iter().map(|outbox| tokio::spawn(outbox.run(stop.subscribe(), keep_trying)));
    let mut finished = join_all(tasks);
    let (results, cause) = tokio::select! {
        results = &mut finished => (Some(results), None),
        () = terminated => (None, until_empty.then(|| anyhow!("stopped before the outbox was empty"))),
        () = stdout::CLOSED.notified() => (None, Some(anyhow!("stdout was closed"))),
        () = tokio::time::sleep(process.max_runtime.unwrap_or(Duration::MAX)) => {
            (None, Some(anyhow!("--max-runtime is up, and messages remain")))
        }
    };
    stop.send_replace(true);
    let results = match results {
        Some(results) => results,
        None => finished.await,
    };
    results.into_iter().try_for_each(|result| result?)?;
    cause.map_or(Ok(()), Err)
}

/// Installs the handlers at once, so that an early signal is not missed.
#[cfg(unix)]
fn termination() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move { drop(futures::future::select(terminate.recv().boxed(), interrupt.recv().boxed()).await) })
}

#[cfg(not(unix))]
fn termination() -> Result<impl Future<Output = ()>> {
    Ok(tokio::signal::ctrl_c().map(drop))
}

impl Outbox {
    async fn run(self, mut stop: watch::Receiver<bool>, keep_trying: bool) -> Result<()> {
        let name = self.settings.name();
        tracing::info!(outbox = name, database = self.database.address(), "starting");
        let result = loop {
            let ended = AssertUnwindSafe(self.run_once(stop.clone())).catch_unwind().await;
            self.current.send_replace(None);
            match ended.unwrap_or_else(|_| Err(anyhow!("the relay panicked"))) {
                Err(error) if keep_trying => tracing::error!(
                    outbox = name,
                    error = format!("{error:#}"),
                    "cannot relay; will try again"
                ),
                result => break result,
            }
            if tokio::time::timeout(RESTART_INTERVAL, stop.wait_for(|stop| *stop).map(drop)).await.is_ok() {
                break Ok(());
            }
        };
        self.database.close().await;
        result.with_context(|| match &self.settings.consumer {
            Some(consumer) => format!("cannot run the consumer {consumer:?}"),
            None => format!("cannot relay {name}"),
        })
    }

    async fn run_once(&self, mut stop: watch::Receiver<bool>) -> Result<()> {
        self.database.check_file_exists()?;
        let Work { handle, run } = self.work().await?;
        self.current.send_replace(Some(handle.clone()));
        let stopped = async {
            tokio::select! {
                () = stop.wait_for(|stop| *stop).map(drop) => {}
                () = async {
                    match &self.database {
                        Database::Postgres(outbox, _, target) if self.settings.notify == Some(true) => target.wake_on_notify(outbox, handle).await,
                        _ => std::future::pending().await,
                    }
                } => {}
            }
        };
        Ok(run(stopped.boxed()).await?)
    }

    async fn work(&self) -> Result<Work> {
        let (settings, publisher) = (&self.settings, Arc::clone(&self.publisher));
        if let Some(name) = &settings.consumer {
            return super::consume::work(name, settings, &self.database, publisher).await;
        }
        let retention = values::finite(settings.retention.or(Some(Relay::DEFAULT_RETENTION)));
        Ok(work!(Relay::new(self.store()?, publisher).retention(retention), settings))
    }

    fn store(&self) -> Result<Box<dyn Store>> {
        let settings = &self.settings;
        if settings.notify == Some(true) {
            self.database.postgres("--notify")?;
        }
        ensure!(
            settings.converter.is_none() || settings.preset.is_some(),
            usage("--converter needs --preset debezium")
        );
        let after_publish = match settings.after_publish {
            Some(AfterPublish::Archive) => self
                .database
                .postgres("--after-publish archive")
                .map(|_| txoutbox::postgres::AfterPublish::Archive)?,
            Some(AfterPublish::Delete) => txoutbox::postgres::AfterPublish::Delete,
            Some(AfterPublish::Mark) | None => txoutbox::postgres::AfterPublish::Mark,
        };
        if settings.source != Some(Source::Cdc) {
            ensure!(
                settings.source_table.is_none(),
                usage("--source-table needs --source cdc; to poll, use `outbox adopt`")
            );
            return Ok(on!(&self.database, |outbox, pool| Box::new(
                outbox.store(pool.clone()).after_publish(after_publish)
            )));
        }
        let (outbox, pool) = self.database.postgres("--source cdc")?;
        let url = settings.database.as_ref().map(|url| url.url()).transpose()?.unwrap_or_default().0;
        let store = CdcStore::new(outbox, pool.clone(), &url).map_err(usage)?.after_publish(after_publish);
        Ok(Box::new(match &settings.source_table {
            Some(table) => store.source_table(settings.adoption(table)?),
            None => store,
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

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

        fn max_in_flight(&self, _topic: &str) -> usize {
            assert!(self.0.swap(true, Relaxed), "an injected bug");
            1
        }
    }

    /// Relays one message until the outbox is empty.
    async fn relay_with_a_panic(keep_trying: bool) -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let url = format!("sqlite://{}/outbox.db", folder.path().display());
        let settings: Settings = toml::from_str(&format!("database = {url:?}\nuntil_empty = true")).unwrap();
        let database = Database::open(&settings, true).unwrap();
        let Database::Sqlite(table, pool) = &database else { unreachable!() };
        table.migrate(pool).await.unwrap();
        sqlx::raw_sql("INSERT INTO outbox (topic) VALUES ('t')").execute(pool).await.unwrap();
        let (publisher, stop) = (Arc::new(PanicsOnce::default()), watch::Sender::new(false));
        let outbox = Outbox { settings, database, publisher, current: Current::default() };
        outbox.run(stop.subscribe(), keep_trying).await
    }

    #[tokio::test]
    async fn a_relay_that_panics_ends_the_command_or_starts_again_beside_others() {
        let error = relay_with_a_panic(false).await.unwrap_err();
        assert!(format!("{error:#}").contains("the relay panicked"), "{error:#}");
        relay_with_a_panic(true).await.unwrap();
    }
}
