//! The checks of `outbox doctor`.

use txoutbox_core::{Admin, ErrorKind, Result};

use crate::backend::Backend;
use crate::database::Database;
use crate::finding::{Check, Finding, Severity};
use crate::{SqlStore, holes, schema};

const INDEXES: Check = Check { name: "indexes", severity: Severity::Problem, fine: "all present" };

/// The engine comes first, because on some of them nothing else can be checked.
pub(crate) async fn diagnose<D: Backend>(database: Database<D>) -> Result<Vec<Finding>> {
    let fault = match D::engine_fault(&database).await {
        Err(error) if error.kind() == ErrorKind::Config => None,
        fault => fault?,
    };
    let Some(fault) = fault else { return check_outbox(database).await };
    let unchecked =
        |error| vec![Finding::new("schema", Severity::Warning, Some(format!("not checked: {error:#}")), "")];
    let engine = id_order_finding(&database, "engine", fault);
    Ok([vec![engine], check_outbox(database).await.unwrap_or_else(unchecked)].concat())
}

/// A relay refuses to run with such a fault, unless the user trusts the order of ids.
fn id_order_finding<D>(database: &Database<D>, check: &'static str, fault: String) -> Finding {
    let severity = if database.trusts_id_order { Severity::Warning } else { Severity::Problem };
    Finding::new(check, severity, Some(fault), "")
}

async fn check_outbox<D: Backend>(database: Database<D>) -> Result<Vec<Finding>> {
    let problem = |check, fault, fine: &str| Finding::new(check, Severity::Problem, fault, fine);
    let version = match schema::check(&database).await {
        Err(error) if matches!(error.kind(), ErrorKind::Schema | ErrorKind::Config) => {
            return Ok(vec![problem("schema", Some(format!("{error:#}")), "")]);
        }
        version => version?,
    };
    let latest = D::MIGRATIONS.len();
    let old = (version < latest)
        .then(|| format!("version {version} works, and {latest} is the latest; run `outbox migrate`"));
    let (is_consumer, who) = if database.consumer.is_some() { (true, "consumer") } else { (false, "relay") };
    let mut findings = vec![
        Finding::new("schema", Severity::Warning, old, &format!("version {version}")),
        run(&database, &INDEXES).await?,
        match check_grants(&database, who).await {
            // As on a standby, which a later check names.
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                problem("grants", Some(format!("not checked: {error:#}")), "")
            }
            fault => problem("grants", fault?, &format!("enough for a {who}")),
        },
    ];
    let usable = findings.iter().all(|finding| finding.severity < Severity::Problem);
    for check in
        D::CHECKS.iter().filter(|check| !is_consumer || D::received_statements().has(&statement(check)))
    {
        findings.push(run(&database, check).await?);
    }
    findings.extend(D::diagnose(&database).await?);
    if !usable {
        return Ok(findings);
    }

    let sequence_fault = D::sequence_fault(&database).await?;
    findings.extend(sequence_fault.clone().map(|fault| id_order_finding(&database, "sequence", fault)));

    let status = SqlStore::new(database.clone()).status().await?;
    let problems = status.problems.into_iter().filter(|fault| Some(fault) != sequence_fault.as_ref());
    findings.extend(problems.map(|fault| problem("writers", Some(fault), "")));
    let command = if is_consumer { "consume" } else { "relay" };
    let option = database.consumer.as_ref().map(|name| format!(" --consumer {name:?}")).unwrap_or_default();
    let fault = status
        .relays
        .is_empty()
        .then(|| format!("no {who} is running; start `outbox {command}`, or the service that embeds one"));
    findings.push(problem("relays", fault, &format!("{} running", status.relays.len())));
    let dead = status.backlog.dead;
    let fault = (dead > 0)
        .then(|| format!("{dead} dead; see `outbox list{option} --state dead`, then retry or discard"));
    findings.push(Finding::new("messages", Severity::Warning, fault, "none dead"));
    Ok(findings)
}

fn statement(check: &Check) -> String {
    format!("check_{}", check.name.replace(' ', "_"))
}

async fn run<D: Backend>(database: &Database<D>, check: &Check) -> Result<Finding> {
    Ok(
        match database.column::<String>(&statement(check), &holes![in_schema = database.table.schema()]).await
        {
            Err(error) if error.kind() == ErrorKind::Config => {
                Finding::new(check.name, Severity::Warning, Some(format!("not checked: {error:#}")), "")
            }
            faults => Finding::new(check.name, check.severity, faults?.into_iter().next(), check.fine),
        },
    )
}

/// A table's suffix, one of its columns, and the rights that it takes.
type Need = (&'static str, &'static str, &'static [&'static str]);

const EVERY_RIGHT: &[&str] = &["insert", "update", "delete", "select"];
const RELAYS_NEEDS: &[Need] = &[
    ("", "state", &["update", "delete", "select"]),
    ("_relays", "id", EVERY_RIGHT),
    ("_pauses", "topic", &["select"]),
];
const CONSUMERS_NEEDS: &[Need] = &[
    ("_received", "consumer", EVERY_RIGHT),
    ("_consumer_relays", "id", EVERY_RIGHT),
    ("_streams", "stream", &["insert", "update", "select"]),
    ("_consumers", "consumer", &["insert", "select"]),
    ("_consumer_pauses", "topic", &["select"]),
    ("_inbox", "consumer, event_id", &["insert", "select"]),
];

/// Tries each kind of statement that a relay or a consumer runs, on no rows.
async fn check_grants<D: Backend>(database: &Database<D>, who: &str) -> Result<Option<String>> {
    let mut missing = Vec::new();
    for &(suffix, column, rights) in if database.consumer.is_some() { CONSUMERS_NEEDS } else { RELAYS_NEEDS }
    {
        let relation = database.name(suffix);
        for right in rights {
            match database
                .execute(
                    &format!("may_{right}"),
                    &holes![relation = &*relation, column, is_pair = column.contains(',')],
                )
                .await
            {
                Err(error) if error.kind() == ErrorKind::Config => {
                    missing.push(format!("GRANT {} ON {relation}", right.to_uppercase()))
                }
                result => result?,
            }
        }
    }
    Ok((!missing.is_empty()).then(|| format!("a {who}'s role needs: {}", missing.join("; "))))
}
