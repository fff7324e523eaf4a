//! `relay`, `consume` and `run`: the entries of the config file, until a signal.

pub(crate) mod dashboard;
mod drain;
mod entry;
mod listen;
mod pages;
mod pattern;
mod signals;
mod work;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::StreamExt;
use futures::future::join_all;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::entry::{Entry, Orders};
use crate::config::Settings;
use crate::{secrets, stdout, usage};

type Entries = Vec<Arc<Entry>>;

struct Daemon {
    entries: watch::Sender<Entries>,
    orders: Arc<Orders>,
    tasks: JoinSet<Result<()>>,
}

/// `load` gives the settings. If it reads a file, it is called again at each SIGHUP.
pub(crate) async fn run(load: impl Fn() -> Result<Vec<Settings>>, reads_a_file: bool) -> Result<()> {
    let all = load()?;
    let Some(process) = all.first().cloned() else { return Ok(()) };
    let until_empty = process.until_empty == Some(true);
    if process.max_runtime.is_some() && !until_empty {
        return Err(usage("--max-runtime needs --until-empty"));
    }
    let (terminated, mut hang_ups) =
        (signals::termination()?, signals::hang_ups(reads_a_file && !until_empty)?);
    let mut ending = pin!(async {
        tokio::select! {
            () = terminated => until_empty.then(|| anyhow!("stopped before the outbox was empty")),
            () = stdout::CLOSED.notified() => Some(anyhow!("stdout was closed")),
            () = tokio::time::sleep(process.max_runtime.unwrap_or(Duration::MAX)) => {
                Some(anyhow!("--max-runtime is up, and messages remain"))
            }
        }
    });
    let mut daemon =
        Daemon { entries: watch::Sender::default(), orders: Arc::default(), tasks: JoinSet::new() };
    // The start can wait for a secret's command.
    tokio::select! {
        cause = &mut ending => return cause.map_or(Ok(()), Err),
        started = daemon.start(all, &process) => started?,
    }

    let mut result = Ok(());
    let cause = loop {
        tokio::select! {
            cause = &mut ending => break cause,
            ended = daemon.tasks.join_next() => match ended {
                Some(ended) => result = result.and(ended?),
                None => break None,
            },
            Some(()) = hang_ups.next() => tokio::select! {
                cause = &mut ending => break cause,
                () = daemon.reload(&load, &process) => {}
            },
        }
    };
    daemon.orders.stop.send_replace(true);
    while let Some(ended) = daemon.tasks.join_next().await {
        result = result.and(ended?);
    }
    let entries = daemon.entries.borrow().clone();
    join_all(entries.iter().map(|entry| entry.close())).await;
    result.and(cause.map_or(Ok(()), Err))
}

impl Daemon {
    async fn start(&mut self, all: Vec<Settings>, process: &Settings) -> Result<()> {
        let mut entries = Entries::new();
        for settings in all {
            entries.push(Arc::new(Entry::new(settings).await?));
        }
        if let Some(address) = &process.listen {
            listen::start(address, process, self.entries.subscribe()).await?;
        }
        if process.until_empty == Some(true) {
            self.entries.send_replace(entries.clone());
            self.tasks.spawn(drain::run(entries, Arc::clone(&self.orders)));
        } else {
            self.orders.keep_trying.store(entries.len() > 1, Relaxed);
            self.switch_to(entries);
        }
        Ok(())
    }

    /// Starts those that are new, and has those that are gone hand over.
    fn switch_to(&mut self, entries: Entries) {
        let former = self.entries.send_replace(entries.clone());
        let is_among = |entry: &Arc<Entry>, all: &Entries| all.iter().any(|other| Arc::ptr_eq(entry, other));
        former.iter().filter(|entry| !is_among(entry, &entries)).for_each(|entry| entry.replace());
        for entry in entries.into_iter().filter(|entry| !is_among(entry, &former)) {
            let namesake =
                former.iter().find(|other| other.settings.name() == entry.settings.name()).cloned();
            self.tasks.spawn(entry.run_after(namesake, &self.orders));
        }
    }

    async fn reload(&mut self, load: impl Fn() -> Result<Vec<Settings>>, process: &Settings) {
        secrets::expire();
        let running = self.entries.borrow().clone();
        let mut new_or_changed = 0;
        let prepared = async {
            let mut entries = Entries::new();
            for settings in load()? {
                ensure!(
                    settings.listen == process.listen
                        && settings.mask == process.mask
                        && settings.until_empty != Some(true)
                        && settings.max_runtime.is_none(),
                    "listen, mask, until_empty and max_runtime change only at a restart"
                );
                if let Some(same) = running.iter().find(|entry| entry.has(&settings)) {
                    entries.push(Arc::clone(same));
                    continue;
                }
                let name = settings.name().to_owned();
                let entry = Arc::new(Entry::new(settings).await.with_context(|| format!("in {name}"))?);
                new_or_changed += 1;
                entry.try_out().await.with_context(|| format!("in {name}"))?;
                entries.push(entry);
            }
            Ok(entries)
        };
        match prepared.await {
            Ok(entries) => {
                tracing::info!(new_or_changed, in_all = entries.len(), "the config is reloaded");
                self.orders.keep_trying.store(true, Relaxed);
                self.switch_to(entries);
            }
            Err(error) => {
                tracing::error!(
                    error = format!("{error:#}"),
                    "the new config is refused; the old one stays in force"
                );
            }
        }
    }
}
