//! `retry`, `discard`, `replay`, `pause`, `resume` and `cleanup`.

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use serde_json::json;
use txoutbox::admin::{Actor, Filter, Repair, State};
use txoutbox::reconcile::Written;
use txoutbox::{Admin, Relay, printable};

use crate::args::RepairArgs;
use crate::config::Settings;
use crate::id_file::IdFile;
use crate::output::{line, progress};

pub(super) async fn run(
    admin: &dyn Admin,
    settings: &Settings,
    repair: Repair,
    done: &str,
    args: RepairArgs,
) -> Result<()> {
    let filter = args.selection.into_filter(admin, settings).await?;
    let rows = match args.dry_run {
        true => admin.preview(repair, &filter).await?,
        false => admin.repair_as(&args.by.actor()?, repair, &filter, &progress()).await?,
    };
    print_count(rows, done, args.json, args.dry_run)?;
    let states = repair.states(&filter);
    let can_occur =
        |state: &&State| !matches!(state, State::Early | State::Skipped) || settings.consumer().is_some();
    let wanted = Vec::from_iter(states.iter().filter(can_occur).map(|state| state.as_str())).join(" or ");
    let unexpired = if repair == Repair::Replay { " and has not expired" } else { "" };
    if repair == Repair::Discard && states.len() == 1 && filter.key.is_some() {
        tracing::info!("only dead rows are discarded; to erase the key in every state, add --state all");
    }
    if rows == 0 && filter.event_ids.is_none() && states.len() < State::ALL.len() {
        tracing::warn!("no {wanted} row matches{unexpired}; see `outbox list`");
    }
    ensure!(
        rows > 0 || filter.event_ids.is_none(),
        "no such event is {}{unexpired}; see `outbox show`",
        if repair == Repair::Discard {
            if settings.consumer().is_some() { "waiting" } else { "in the outbox" }.to_owned()
        } else {
            wanted
        }
    );
    Ok(())
}

fn print_count(rows: u64, done: &str, json: bool, dry_run: bool) -> Result<()> {
    match (json, dry_run) {
        (true, _) => line(json!({ "rows": rows, "dry_run": dry_run })),
        (false, true) => line(format!("{rows} would be {done}")),
        (false, false) => line(format!("{rows} {done}")),
    }
}

/// Replays a page of the file at a time, so any number of ids fits in memory.
pub(super) async fn replay_file(admin: &dyn Admin, file: &IdFile, args: &RepairArgs) -> Result<()> {
    let by = args.by.actor()?;
    let progress = progress();
    let mut listed = 0;
    let mut rows = 0;
    let mut pages = file.pages(None);
    while let Some(page) = pages.try_next().await.with_context(|| format!("stopped after {rows} rows"))? {
        listed += page.len() as u64;
        let filter = Filter::events_named(page.into_iter().map(|event| event.event_id));
        rows += match args.dry_run {
            true => admin.preview(Repair::Replay, &filter).await?,
            false => admin.repair_as(&by, Repair::Replay, &filter, &|_| ()).await?,
        };
        progress(rows);
    }
    print_count(rows, "replayed", args.json, args.dry_run)?;
    ensure!(
        rows >= listed,
        "{} of the file's {listed} ids are repeated, or their events are not published, have expired or have no row here",
        listed - rows
    );
    Ok(())
}

pub(super) async fn set_paused(admin: &dyn Admin, by: &Actor, topic: &str, paused: bool) -> Result<()> {
    if !paused {
        let status = admin.status().await?;
        let all: Vec<_> = status.topics.iter().filter(|one| one.paused).map(|one| &*one.topic).collect();
        if !all.contains(&topic) {
            return line(format!("{} was not paused; the paused topics are {all:?}", printable(topic)));
        }
    }
    admin.set_paused_as(by, topic, paused).await?;
    line(format!("{} is {}", printable(topic), if paused { "paused" } else { "resumed" }))?;
    if paused && !admin.status().await?.topics.iter().any(|one| one.topic == topic && one.backlog.pending > 0)
    {
        tracing::warn!("no pending row has this topic just now; check its spelling");
    }
    Ok(())
}

/// How much a cleanup has deleted.
#[derive(Default)]
pub(super) struct Cleaned {
    rows: u64,
    markers: u64,
    gates: u64,
}

impl Cleaned {
    pub(super) async fn add(&mut self, admin: &dyn Admin, settings: &Settings) -> Result<()> {
        let retention = settings.cleanup.retention.map_or(Relay::DEFAULT_RETENTION, |retention| retention.0);
        self.rows += admin.cleanup(retention, &progress()).await?;
        if let Some(retention) = settings.cleanup.inbox_retention {
            self.markers += admin.cleanup_inbox(retention.0, &progress()).await?;
        }
        if let Some(retention) = settings.cleanup.version_retention {
            self.gates += admin.cleanup_versions(retention.0, &progress()).await?;
        }
        Ok(())
    }

    pub(super) fn print(self, settings: &Settings, json: bool) -> Result<()> {
        let Self { rows, markers, gates } = self;
        let mut result = json!({ "rows": rows, "inbox_markers": markers });
        let mut text = String::new();
        if settings.cleanup.version_retention.is_some() {
            result["version_gates"] = gates.into();
            text = format!(", and {gates} version gates");
        }
        if json {
            line(result)
        } else {
            line(format!("{rows} published rows and {markers} inbox markers deleted{text}"))
        }
    }
}

pub(super) async fn cleanup(admin: &dyn Admin, settings: &Settings, json: bool) -> Result<()> {
    let mut cleaned = Cleaned::default();
    cleaned.add(admin, settings).await?;
    cleaned.print(settings, json)
}
