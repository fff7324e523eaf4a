//! `status`, `list` and `show`.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use txoutbox::admin::{Actor, Backlog, Filter, Receipt, Status, StreamStatus, shell_word};
use txoutbox::{Admin, ErrorKind, Uuid};

use crate::args::{self, StatusArgs};
use crate::config::Settings;
use crate::database::Database;
use crate::output::{self, entry_json, event_json, line, table};

const PAGE: usize = 1000;

/// A role that may see only the outbox still gets its status.
async fn consumers(database: &Database) -> Result<Vec<(String, Status)>> {
    let listed = async {
        let mut all = Vec::new();
        for name in database.table.consumers().await? {
            let status = database.table.admin(Some(&name)).status().await?;
            all.push((name, status));
        }
        Ok::<_, txoutbox::Error>(all)
    };
    match listed.await {
        Err(error) if error.kind() == ErrorKind::Config => {
            tracing::warn!(error = format!("{error:#}"), "this role cannot list the consumers");
            Ok(Vec::new())
        }
        all => Ok(all?),
    }
}

pub(super) async fn status(database: &Database, settings: &Settings, args: &StatusArgs) -> Result<()> {
    let status = database.table.admin(settings.consumer()).status().await?;
    let consumers = if settings.consumer().is_none() { consumers(database).await? } else { Vec::new() };
    if args.json {
        let mut all = json!(status);
        all["gaps"] = (status.gaps + consumers.iter().map(|(_, status)| status.gaps).sum::<u64>()).into();
        all["skipped"] =
            (status.skipped + consumers.iter().map(|(_, status)| status.skipped).sum::<u64>()).into();
        if !consumers.is_empty() {
            all["consumers"] = Vec::from_iter(consumers.iter().map(|(name, status)| {
                let mut one = json!(status);
                one["name"] = name.as_str().into();
                one
            }))
            .into();
        }
        output::json(&all)?;
    } else {
        let topics = status.topics.iter().map(|topic| {
            row(format!("{}{}", topic.topic, if topic.paused { " (paused)" } else { "" }), &topic.backlog)
        });
        let heading = ["TOPIC", "PENDING", "HELD", "SCHEDULED", "DEAD", "OLDEST"].map(str::to_owned);
        table([heading, row("(all)".to_owned(), &status.backlog)].into_iter().chain(topics))?;
        let who = if settings.consumer().is_some() { "consumer" } else { "relay" };
        line(if status.relays.is_empty() { format!("\nno {who} is running") } else { String::new() })?;
        table(
            status
                .relays
                .iter()
                .map(|relay| [format!("{who} {}", relay.id), format!("{} shards", relay.shards)]),
        )?;
        if let Some(slot) = &status.slot {
            let state = if slot.lost {
                "lost"
            } else if slot.active {
                "active"
            } else {
                "inactive"
            };
            line(format!(
                "slot {}  {state}, lag {} bytes, retains {} bytes",
                slot.name, slot.lag_bytes, slot.retained_bytes
            ))?;
        }
        table(status.streams.iter().map(|stream| [format!("stream {}", stream.stream), place(stream)]))?;
        table(waiting(&status))?;
        table(status.problems.iter().map(|problem| ["problem".to_owned(), problem.clone()]))?;
        if !consumers.is_empty() {
            let rows = consumers.iter().map(|(name, status)| {
                let [name, pending, held, _, dead, oldest] = row(name.clone(), &status.backlog);
                [name, pending, held, dead, oldest, status.relays.len().to_string()]
            });
            line("")?;
            table(
                [["CONSUMER", "PENDING", "HELD", "DEAD", "OLDEST", "RUNNING"].map(str::to_owned)]
                    .into_iter()
                    .chain(rows),
            )?;
            for (name, status) in &consumers {
                table(waiting(status).into_iter().map(|[label, text]| [label, format!("{name}: {text}")]))?;
                table(
                    status
                        .problems
                        .iter()
                        .map(|problem| ["problem".to_owned(), format!("{name}: {problem}")]),
                )?;
            }
        }
    }
    check_limits(&status.backlog, args)?;
    consumers.iter().try_for_each(|(name, status)| {
        check_limits(&status.backlog, args).with_context(|| format!("the consumer {name:?}"))
    })
}

/// A consumer's events that are early or skipped.
fn waiting(status: &Status) -> Vec<[String; 2]> {
    let option = format!("--consumer {}", shell_word(status.consumer.as_deref().unwrap_or_default()));
    let mut rows = Vec::new();
    if let count @ 1.. = status.backlog.early {
        let advice = format!("see `outbox list {option} --state early`");
        rows.push([
            "early".to_owned(),
            format!("{count} of the pending wait for an earlier event of their key; {advice}"),
        ]);
    }
    for (event_type, count) in &status.skipped_types {
        let (which, filter) = match &**event_type {
            "" => ("with no type".to_owned(), "--state skipped".to_owned()),
            name => (format!("of the type {name:?}"), format!("--type {}", shell_word(name))),
        };
        let advice = format!("once one does, run `outbox retry {option} {filter}`");
        rows.push(["skipped".to_owned(), format!("{count} {which}, which no handler took; {advice}")]);
    }
    rows
}

fn place(stream: &StreamStatus) -> String {
    match (&stream.rewinding_to, &stream.position) {
        (Some(to), _) => format!("rewinding to {to}"),
        (None, Some(position)) => format!("at {position}"),
        (None, None) => "stopped".to_owned(),
    }
}

pub(super) fn row(name: String, of: &Backlog) -> [String; 6] {
    let [pending, held, scheduled, dead] =
        [of.pending, of.held, of.scheduled, of.dead].map(|n| n.to_string());
    [name, pending, held, scheduled, dead, format!("{:.1}s", of.oldest_pending_seconds)]
}

pub(super) fn check_limits(backlog: &Backlog, args: &StatusArgs) -> Result<()> {
    let age = backlog.oldest_pending_seconds;
    let dead = backlog.dead;
    ensure!(
        args.max_age.is_none_or(|max| age <= max.as_secs_f64()),
        "a row has been pending for {age:.1}s, past --max-age"
    );
    ensure!(args.max_dead.is_none_or(|max| dead <= max), "{dead} dead, past --max-dead");
    Ok(())
}

/// Prints a page at a time, so any number of rows fits in memory.
pub(super) async fn list(admin: &dyn Admin, filter: &Filter, limit: usize, json: bool) -> Result<()> {
    let mut left = if limit == 0 { usize::MAX } else { limit };
    let mut before = None;
    loop {
        let entries = admin.list(filter, before, left.min(PAGE)).await?;
        if json {
            output::elements(entries.iter().map(entry_json), before.is_none())?;
        } else {
            let heading =
                ["EVENT ID", "STATE", "CREATED", "TOPIC", "ORDER KEY", "ATTEMPTS", "HELD", "LAST ERROR"];
            let rows = entries.iter().cloned().map(|entry| {
                [
                    entry.event_id,
                    entry.state.to_string(),
                    output::time(entry.created_at),
                    entry.topic,
                    entry.order_key.or(entry.key).unwrap_or_default(),
                    entry.attempts.to_string(),
                    entry.held.to_string(),
                    entry.last_error.unwrap_or_default(),
                ]
            });
            table(before.is_none().then(|| heading.map(str::to_owned)).into_iter().chain(rows))?;
        }
        left -= entries.len();
        before = entries.last().map(|entry| entry.id).or(before);
        if left == 0 && !admin.list(filter, before, 1).await?.is_empty() {
            tracing::info!("there are more rows; raise --limit, or give 0 for all");
        }
        if left == 0 || entries.len() < PAGE || output::reader_has_left() {
            return if json { output::end_of_elements(before.is_none()) } else { Ok(()) };
        }
    }
}

pub(super) async fn show(
    database: &Database,
    settings: &Settings,
    by: &Actor,
    typed: &str,
    json: bool,
) -> Result<()> {
    let admin = &*database.table.admin(settings.consumer());
    let event_id = &*args::event_id(typed, admin, settings).await?;
    let entry = admin.list(&Filter::events_named([event_id]), None, 1).await?.pop();
    // These are read second, so that an event which is handled meanwhile is in one or the other.
    let receipts = match receipts(admin, typed).await {
        Err(error)
            if error.kind() == ErrorKind::Config && (entry.is_some() || settings.consumer().is_none()) =>
        {
            tracing::warn!(error = format!("{error:#}"), "this role cannot see what consumers did with it");
            Vec::new()
        }
        receipts => receipts?,
    };
    let own_name = match settings.consumer() {
        Some(name) => Some(database.table.current_name(name).await?.unwrap_or_else(|| name.to_owned())),
        None => None,
    };
    let own = receipts.iter().find(|receipt| own_name.as_ref() == Some(&receipt.consumer));
    let mut fields = match (&entry, own) {
        (Some(entry), _) => entry_json(entry),
        (None, Some(receipt)) => {
            let mut fields = receipt_json(receipt);
            fields["event_id"] = receipt.event_id.as_str().into();
            return print_fields(&fields, json);
        }
        (None, None) if settings.consumer().is_none() && !receipts.is_empty() => {
            json!({ "event_id": event_id })
        }
        (None, None) if settings.consumer().is_none() => {
            bail!(
                "there is no event {event_id} in the outbox, and no consumer has handled it; for one that waits, add --consumer"
            )
        }
        (None, None) => bail!("there is no event {event_id}; it never came here, or cleanup has deleted it"),
    };
    if settings.consumer().is_none() && !receipts.is_empty() {
        fields["consumers"] = receipts.iter().map(receipt_json).collect();
    }
    let event = admin.reveal(&by.clone().with_database_access(), event_id).await;
    let mut result = Ok(());
    let content = match event {
        Ok(event) => event.as_ref().map(event_json).unwrap_or_default(),
        Err(error) if error.kind() == ErrorKind::InvalidInput => json!({ "unreadable": error.to_string() }),
        Err(error) => {
            result = Err(error).context(
                "cannot read the payload and record that in the audit trail; try again, on the primary",
            );
            Value::Null
        }
    };
    for (name, value) in content.as_object().into_iter().flatten() {
        fields[name] = value.clone();
    }
    print_fields(&fields, json).and(result)
}

/// A relay sends a UUID in one spelling, and any other producer may send it as it was typed.
async fn receipts(admin: &dyn Admin, typed: &str) -> txoutbox::Result<Vec<Receipt>> {
    let as_relayed = typed.trim().parse::<Uuid>().ok().map(|id| id.to_string()).filter(|id| id != typed);
    admin.receipts(&Vec::from_iter([Some(typed), as_relayed.as_deref()].into_iter().flatten())).await
}

fn receipt_json(receipt: &Receipt) -> Value {
    json!({ "consumer": receipt.consumer, "state": receipt.outcome(), "handled_at": output::time(receipt.at) })
}

fn print_fields(fields: &Value, json: bool) -> Result<()> {
    if json {
        return output::json(fields);
    }
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let mut rows = Vec::new();
    for (name, value) in fields.as_object().into_iter().flatten() {
        match value {
            Value::Null => {}
            Value::Array(receipts) => rows.extend(receipts.iter().map(|receipt| {
                let [consumer, state, at] =
                    ["consumer", "state", "handled_at"].map(|name| text(&receipt[name]));
                ["consumer".to_owned(), format!("{consumer}: {state} at {at}")]
            })),
            _ => rows.push([name.clone(), text(value)]),
        }
    }
    table(rows)
}
