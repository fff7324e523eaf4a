//! `status`, `cleanup` and `doctor` for every outbox that matches a pattern.

use anyhow::{Result, ensure};
use serde_json::json;
use txoutbox::admin::Status;
use txoutbox::postgres::{Finding, Severity};

use super::{doctor, inspect, repair};
use crate::args::{Command, StatusArgs};
use crate::config::Settings;
use crate::database::{Database, Matching};
use crate::error::usage;
use crate::output::{self, table};

/// A sleeping relay wakes well within this time.
const SECONDS_TO_WAKE: f64 = 5.0;

/// What a command came to on each outbox, by its name.
pub(super) struct Outcomes<T> {
    done: Vec<(String, T)>,
    failed: Vec<(String, String)>,
}

impl<T> Outcomes<T> {
    pub(super) fn verdict(&self) -> Result<()> {
        for (name, error) in &self.failed {
            tracing::error!(outbox = name, error, "this outbox has a fault");
        }
        let failed = self.failed.len();
        let all = self.failed.len() + self.done.len();
        ensure!(failed == 0, "{failed} of {all} outboxes have a fault; see above");
        Ok(())
    }
}

/// An outbox that fails does not keep the others from their turn.
pub(super) async fn each<T>(
    database: &Database,
    pattern: &str,
    matching: Matching,
    mut work: impl AsyncFnMut(&str, Database) -> Result<T>,
) -> Result<Outcomes<T>> {
    let names = database.find(pattern, matching).await?;
    let mut outcomes = Outcomes { done: Vec::new(), failed: Vec::new() };
    let hint = if matching == Matching::ToMigrate { "create a schema first" } else { "run `outbox migrate`" };
    ensure!(!names.is_empty(), "nothing matches {pattern}; check its letter case and the grants, or {hint}");
    for name in names {
        match async { work(&name, database.with_table(&name)?).await }.await {
            Ok(done) => outcomes.done.push((name, done)),
            Err(error) => outcomes.failed.push((name, format!("{error:#}"))),
        }
    }
    Ok(outcomes)
}

pub(super) async fn operate(
    command: Command,
    pattern: &str,
    settings: &Settings,
    database: &Database,
) -> Result<()> {
    ensure!(settings.consumer().is_none(), usage("a consumer works on one table, and takes no pattern"));
    match command {
        Command::Status(args) => {
            let read = async |_: &str, one: Database| Ok(one.table.admin(None).status().await?);
            status(each(database, pattern, Matching::Existing, read).await?, &args)
        }
        Command::Cleanup { json, .. } => {
            let mut cleaned = repair::Cleaned::default();
            let clean = async |_: &str, one: Database| cleaned.add(&*one.table.admin(None), settings).await;
            let outcomes = each(database, pattern, Matching::Existing, clean).await?;
            cleaned.print(settings, json).and(outcomes.verdict())
        }
        Command::Doctor(args) => doctor::report(&diagnose_all(database, pattern, settings).await?, args.json),
        _ => Err(usage(
            "only relay, dashboard, migrate, status, cleanup and doctor take a pattern; name one outbox with --table",
        )),
    }
}

fn status(mut outcomes: Outcomes<Status>, args: &StatusArgs) -> Result<()> {
    if args.json {
        let done = outcomes.done.iter().map(|(name, status)| {
            let mut one = json!(status);
            one["name"] = name.as_str().into();
            one
        });
        let failed = outcomes.failed.iter().map(|(name, error)| json!({ "name": name, "error": error }));
        output::json(&json!({ "outboxes": Vec::from_iter(done.chain(failed)) }))?;
    } else {
        let rows = outcomes.done.iter().map(|(name, status)| {
            let [name, pending, held, scheduled, dead, oldest] = inspect::row(name.clone(), &status.backlog);
            [name, pending, held, scheduled, dead, oldest, status.relays.len().to_string()]
        });
        let heading =
            ["OUTBOX", "PENDING", "HELD", "SCHEDULED", "DEAD", "OLDEST", "AWAKE"].map(str::to_owned);
        table([heading].into_iter().chain(rows))?;
        for (name, status) in &outcomes.done {
            table(
                status.problems.iter().map(|problem| ["problem".to_owned(), format!("{name}: {problem}")]),
            )?;
        }
    }
    for (name, status) in std::mem::take(&mut outcomes.done) {
        match inspect::check_limits(&status.backlog, args) {
            Ok(()) => outcomes.done.push((name, status)),
            Err(error) => outcomes.failed.push((name, error.to_string())),
        }
    }
    outcomes.verdict()
}

async fn diagnose_all(database: &Database, pattern: &str, settings: &Settings) -> Result<Vec<Finding>> {
    let mut outboxes = Vec::new();
    let outcomes = each(database, pattern, Matching::Existing, async |_, one| {
        let findings = diagnose(&one).await?;
        outboxes.push(one);
        Ok(findings)
    });
    let Outcomes { done, failed } = outcomes.await?;
    let mut findings = summary(done);
    for (name, error) in failed {
        findings.push(Finding::new("outbox", Severity::Problem, Some(format!("{name}: {error}")), ""));
    }

    let found = database.find(pattern, Matching::Existing).await?;
    let mut lacking = database.find(pattern, Matching::ToMigrate).await?;
    lacking.retain(|name| found.binary_search(name).is_err());
    let fault = (!lacking.is_empty())
        .then(|| format!("{} would match, and is not there; run `outbox migrate`", lacking.join(", ")));
    findings.push(Finding::new("schemas", Severity::Warning, fault, "each that matches has an outbox"));
    findings.extend(doctor::check_brokers(&outboxes, settings).await?);
    Ok(findings)
}

/// A relay that sleeps has no lease, so a missing one shows only in rows that wait for it.
async fn diagnose(database: &Database) -> Result<Vec<Finding>> {
    let mut findings = database.table.doctor(None).await?;
    if let Some(relays) = findings.iter_mut().find(|finding| finding.check == "relays") {
        let Status { backlog, relays: awake, .. } = database.table.admin(None).status().await?;
        let waits = backlog.pending > backlog.held && backlog.oldest_pending_seconds > SECONDS_TO_WAKE;
        let fault = (waits && awake.is_empty())
            .then(|| "rows wait, and no relay is awake; see that `outbox relay` runs".to_owned());
        *relays = Finding::new(
            "relays",
            Severity::Problem,
            fault,
            "no row waits for one; those that sleep cannot be seen",
        );
    }
    Ok(findings)
}

/// A finding that many outboxes have is given once.
fn summary(all: Vec<(String, Vec<Finding>)>) -> Vec<Finding> {
    let mut distinct: Vec<(Finding, Vec<String>)> = Vec::new();
    for (name, findings) in all {
        for finding in findings {
            let is_same = |other: &Finding| other.check == finding.check && other.message == finding.message;
            match distinct.iter_mut().find(|(other, _)| is_same(other)) {
                Some((_, names)) => names.push(name.clone()),
                None => distinct.push((finding, vec![name.clone()])),
            }
        }
    }
    let named = distinct.into_iter().map(|(mut finding, names)| {
        let which = if finding.severity == Severity::Ok && names.len() > 1 {
            format!("{} outboxes", names.len())
        } else {
            names.join(", ")
        };
        finding.message = format!("{which}: {}", finding.message);
        finding
    });
    named.collect()
}
