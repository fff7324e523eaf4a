//! Gives the config file's entries to the supervisor, again at each reload, until a signal.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::StreamExt;

use super::entry::{Entries, Entry};
use super::supervisor::{OnFailure, Supervisor};
use super::{listen, signals};
use crate::config::Settings;
use crate::error::usage;
use crate::{secrets, stdout};

/// `load` gives the settings. If it reads a file, it is called again at each SIGHUP.
pub(crate) async fn run(load: impl Fn() -> Result<Vec<Settings>>, reads_a_file: bool) -> Result<()> {
    let all = load()?;
    // Every entry has the same settings of the process.
    let Some(process) = all.first().cloned() else { return Ok(()) };
    if process.lifetime.max_runtime.is_some() && !process.until_empty() {
        return Err(usage("--max-runtime needs --until-empty"));
    }
    let mut ending = pin!(ending(&process, signals::termination()?));
    let mut hang_ups = signals::hang_ups(reads_a_file && !process.until_empty())?;
    let mut supervisor = Supervisor::default();
    // The start can wait for a secret's command.
    tokio::select! {
        verdict = &mut ending => return verdict,
        started = start(&mut supervisor, all, &process) => started?,
    }

    let verdict = loop {
        tokio::select! {
            verdict = &mut ending => break verdict,
            ended = supervisor.all_ended() => break ended,
            Some(()) = hang_ups.next() => tokio::select! {
                verdict = &mut ending => break verdict,
                () = reload(&mut supervisor, &load, &process) => {}
            },
        }
    };
    supervisor.stop().await.and(verdict)
}

/// Resolves when the process must end, with an error if that is too early.
async fn ending(process: &Settings, terminated: impl Future<Output = ()>) -> Result<()> {
    let max_runtime = process.lifetime.max_runtime.map_or(Duration::MAX, |limit| limit.0);
    tokio::select! {
        () = terminated => {
            ensure!(!process.until_empty(), "stopped before the outbox was empty");
            Ok(())
        }
        () = stdout::CLOSED.notified() => Err(anyhow!("stdout was closed")),
        () = tokio::time::sleep(max_runtime) => Err(anyhow!("--max-runtime is up, and messages remain")),
    }
}

async fn start(supervisor: &mut Supervisor, all: Vec<Settings>, process: &Settings) -> Result<()> {
    let mut entries = Entries::new();
    for settings in all {
        entries.push(Arc::new(Entry::new(settings).await?));
    }
    if let Some(address) = &process.serving.listen {
        listen::start(address, process, supervisor.entries()).await?;
    }
    if process.until_empty() {
        supervisor.drain(entries);
    } else if entries.len() > 1 {
        supervisor.switch_to(entries, OnFailure::Restart);
    } else {
        supervisor.switch_to(entries, OnFailure::End);
    }
    Ok(())
}

async fn reload(supervisor: &mut Supervisor, load: impl Fn() -> Result<Vec<Settings>>, process: &Settings) {
    secrets::expire();
    let running = supervisor.entries().borrow().clone();
    match prepare(load, process, &running).await {
        Ok(entries) => {
            let is_new = |entry: &&Arc<Entry>| !running.iter().any(|other| Arc::ptr_eq(entry, other));
            let new_or_changed = entries.iter().filter(is_new).count();
            tracing::info!(new_or_changed, in_all = entries.len(), "the config is reloaded");
            supervisor.switch_to(entries, OnFailure::Restart);
        }
        Err(error) => {
            tracing::error!(
                error = format!("{error:#}"),
                "the new config is refused; the old one stays in force"
            );
        }
    }
}

/// The entries of the new config: the `running` ones that are unchanged, and new ones that have been tried out.
async fn prepare(
    load: impl Fn() -> Result<Vec<Settings>>,
    process: &Settings,
    running: &Entries,
) -> Result<Entries> {
    let mut entries = Entries::new();
    for settings in load()? {
        ensure!(
            settings.serving.listen == process.serving.listen
                && settings.serving.mask == process.serving.mask
                && !settings.until_empty()
                && settings.lifetime.max_runtime.is_none(),
            "listen, mask, until_empty and max_runtime change only at a restart"
        );
        if let Some(same) = running.iter().find(|entry| entry.has(&settings)) {
            entries.push(Arc::clone(same));
            continue;
        }
        let name = settings.name().to_owned();
        let entry = Entry::new(settings).await.with_context(|| format!("in {name}"))?;
        entry.try_out().await.with_context(|| format!("in {name}"))?;
        entries.push(Arc::new(entry));
    }
    Ok(entries)
}
