//! `reconcile` and `export-ids`.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use serde_json::json;
use txoutbox::consumer::Received;
use txoutbox::reconcile::{Reconciliation, Summary, Written, WrittenEvent};
use txoutbox::{ErrorKind, printable};

use crate::args::{Publications, ReconcileArgs};
use crate::config::Settings;
use crate::database::Database;
use crate::error::usage;
use crate::id_file::{IdFile, IdWriter};
use crate::output::{self, line, progress, table};

pub(super) async fn run(
    writer: &Settings,
    consumer: &Settings,
    args: &ReconcileArgs,
    patience: Duration,
) -> Result<()> {
    ensure!(
        !(args.repair && args.ids.is_some()),
        usage(
            "--repair needs the writer's database; give --save-missing FILE, and there `outbox replay --ids FILE`"
        )
    );
    ensure!(
        writer.pattern().or(consumer.pattern()).is_none(),
        usage("reconcile takes no pattern; name one outbox with --table")
    );
    let name = consumer.consumer().unwrap_or_default();
    let reaching = async {
        let database = Database::reach(consumer, patience).await?;
        database.check_has_inbox(name).await.map(|()| database)
    };
    let inbox = reaching
        .await
        .context("on the consumer's side, which --consumer-database and --consumer-table name")?;
    let received = inbox.table.received(name);
    let result = match &args.ids {
        Some(path) => compare(&IdFile(path.clone()), &*received, args).await,
        None => {
            let outbox = Database::reach(writer, patience).await?;
            let result = compare(&*outbox.table.written(), &*received, args).await;
            outbox.close().await;
            result
        }
    };
    inbox.close().await;
    result
}

async fn compare(writer: &dyn Written, consumer: &dyn Received, args: &ReconcileArgs) -> Result<()> {
    let mut reconciliation = Reconciliation::new(writer, consumer);
    for topic in args.publications.topics() {
        reconciliation = reconciliation.topic(topic);
    }
    if let Some(since) = args.publications.since {
        reconciliation = reconciliation.since(since);
    }
    if let Some(until) = args.publications.until {
        reconciliation = reconciliation.until(until);
    }
    if args.repair {
        reconciliation = reconciliation.repair(args.by.actor()?);
    }

    let mut saved = args.save_missing.as_deref().map(|path| create(path, args.ids.as_deref())).transpose()?;
    let mut listing = Listing { json: args.json, has_begun: false };
    let on_missing = |event: &WrittenEvent| {
        let mut write = || {
            listing.add(event)?;
            anyhow::Ok(saved.as_mut().map_or(Ok(()), |file| file.add(event))?)
        };
        write().map_err(|cause| {
            txoutbox::Error::new(ErrorKind::Other, "cannot list the missing").with_source(cause)
        })
    };
    let summary = reconciliation.run(on_missing, &progress()).await?;
    saved.map_or(Ok(()), IdWriter::finish).context("cannot save the missing")?;
    listing.finish(&summary, args.repair)?;
    verdict(&summary, args)
}

fn create(path: &Path, being_read: Option<&Path>) -> Result<IdWriter<File>> {
    let is_being_read = path.canonicalize().is_ok_and(|path| {
        being_read.is_some_and(|other| other.canonicalize().is_ok_and(|other| other == path))
    });
    ensure!(!is_being_read, usage("--save-missing would overwrite the file of --ids; name another"));
    File::create(path).and_then(IdWriter::new).with_context(|| format!("cannot write {}", path.display()))
}

fn verdict(summary: &Summary, args: &ReconcileArgs) -> Result<()> {
    let Summary { missing, replayed, .. } = *summary;
    if missing == 0 {
        Ok(())
    } else if args.ids.is_some() {
        bail!(
            "{missing} missing; the writer can send the events of --save-missing FILE again, with `outbox replay --ids FILE`"
        )
    } else if !args.repair {
        bail!("{missing} missing; to send them again, add --repair")
    } else if replayed < missing {
        bail!(
            "{missing} missing, and {replayed} replayed; the others have expired, or their rows have changed meanwhile"
        )
    } else {
        bail!("{missing} missing, and replayed; run this again when they have had time to arrive")
    }
}

/// Prints each missing event as it is found, so any number of them fits in memory. The counts come last.
struct Listing {
    json: bool,
    has_begun: bool,
}

impl Listing {
    fn add(&mut self, event: &WrittenEvent) -> Result<()> {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        let published_at = event.published_at.map(output::time);
        if self.json {
            let element =
                json!({ "event_id": event.event_id, "topic": event.topic, "published_at": published_at });
            let before = if is_first { "{\"missing_events\":[" } else { "," };
            return line(format!("{before}{}", output::escaped(&element.to_string())));
        }
        if is_first {
            line(format!("{:36}  {:24}  TOPIC", "MISSING EVENT", "PUBLISHED"))?;
        }
        let topic = printable(event.topic.as_deref().unwrap_or_default());
        let row =
            format!("{:36}  {:24}  {topic}", printable(&event.event_id), published_at.unwrap_or_default());
        line(row.trim_end())
    }

    fn finish(self, summary: &Summary, has_repaired: bool) -> Result<()> {
        if self.json {
            let mut fields = json!(summary);
            fields["notes"] = summary.notes().into();
            let fields = output::escaped(&fields.to_string());
            let opening = if self.has_begun { "" } else { "{\"missing_events\":[" };
            return line(format!("{opening}],{}", fields.trim_start_matches('{')));
        }
        if self.has_begun {
            line("")?;
        }
        let counts = [
            ("applied", summary.applied),
            ("waiting", summary.waiting),
            ("skipped", summary.skipped),
            ("discarded", summary.discarded),
            ("missing", summary.missing),
        ];
        let counts = counts.into_iter().chain(has_repaired.then_some(("replayed", summary.replayed)));
        let topics = (!summary.topics.is_empty()).then(|| ("topics", summary.topics.join(", ")));
        let notes = summary.notes().into_iter().map(|note| ("note", note));
        let rows =
            topics.into_iter().chain(counts.map(|(name, count)| (name, count.to_string()))).chain(notes);
        table(rows.map(|(name, text)| [name.to_owned(), text]))
    }
}

pub(super) async fn export_ids(writer: &dyn Written, wanted: &Publications) -> Result<()> {
    let topics = wanted.topics();
    let is_wanted = |event: &&WrittenEvent| {
        let is_in_period = |time| Some(time) >= wanted.since && wanted.until.is_none_or(|until| time < until);
        let is_on_topic =
            topics.is_empty() || event.topic.as_deref().is_some_and(|topic| topics.contains(&topic));
        is_on_topic && event.published_at.is_some_and(is_in_period)
    };
    let progress = progress();
    let mut rows = 0;
    let mut file = IdWriter::new(std::io::stdout())?;
    let mut pages = writer.pages(wanted.since);
    while let Some(page) = pages.try_next().await? {
        page.iter().filter(is_wanted).try_for_each(|event| file.add(event))?;
        rows += page.len() as u64;
        progress(rows);
    }
    Ok(file.finish()?)
}
