//! The checks of `outbox doctor`.

use txoutbox_core::{Admin, ErrorKind, Result};

use crate::database::Database;
use crate::dialect::Dialect;
use crate::finding::{Check, Finding, Severity};
use crate::owner::Owner;
use crate::store::SqlStore;
use crate::{holes, schema};

const INDEXES: Check = Check { name: "indexes", severity: Severity::Problem, fine: "all present" };

/// The engine comes first, because on some of them nothing else can be checked.
pub(crate) async fn diagnose<D: Dialect>(database: Database<D>) -> Result<Vec<Finding>> {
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

async fn check_outbox<D: Dialect>(database: Database<D>) -> Result<Vec<Finding>> {
    let problem = |check, fault, fine: &str| Finding::new(check, Severity::Problem, fault, fine);
    match schema::check(&database).await {
        Err(error) if matches!(error.kind(), ErrorKind::Schema | ErrorKind::Config) => {
            return Ok(vec![problem("schema", Some(format!("{error:#}")), "")]);
        }
        checked => checked?,
    }
    let role = Role::of(&database.owner);
    let who = role.name;
    let mut findings = vec![
        problem("schema", None, &format!("version {}", schema::version(&database).await?.number)),
        run(&database, &INDEXES).await?,
        match check_grants(&database, &role).await {
            // A standby fails so, and a later check names it.
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                problem("grants", Some(format!("not checked: {error:#}")), "")
            }
            fault => problem("grants", fault?, &format!("enough for a {who}")),
        },
    ];
    let usable = findings.iter().all(|finding| finding.severity < Severity::Problem);
    for check in D::CHECKS.iter().filter(|check| database.statements().has(&statement(check))) {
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
    findings.extend(problems.map(|fault| problem(role.input, Some(fault), "")));
    let command = role.command;
    let option =
        database.owner.consumer_name().map(|name| format!(" --consumer {name:?}")).unwrap_or_default();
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

async fn run<D: Dialect>(database: &Database<D>, check: &Check) -> Result<Finding> {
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

/// The process that works on an owner's rows.
struct Role {
    name: &'static str,
    /// The subcommand that starts one.
    command: &'static str,
    /// Where its rows come from.
    input: &'static str,
    needs: &'static [Need],
}

/// The rights that a role takes on one table.
struct Need {
    suffix: &'static str,
    /// One of its columns, to try them on.
    column: &'static str,
    rights: &'static [&'static str],
}

const EVERY_RIGHT: &[&str] = &["insert", "update", "delete", "select"];

impl Role {
    fn of(owner: &Owner) -> Self {
        match owner {
            Owner::Outbox => Self {
                name: "relay",
                command: "relay",
                input: "writers",
                needs: &[
                    Need { suffix: "", column: "state", rights: &["update", "delete", "select"] },
                    Need { suffix: "_relays", column: "id", rights: EVERY_RIGHT },
                    Need { suffix: "_tails", column: "link", rights: EVERY_RIGHT },
                    Need { suffix: "_links", column: "links", rights: &["insert", "delete", "select"] },
                    Need { suffix: "_pauses", column: "topic", rights: &["select"] },
                ],
            },
            Owner::Consumer(_) => Self {
                name: "consumer",
                command: "consume",
                input: "streams",
                needs: &[
                    Need { suffix: "_received", column: "consumer", rights: EVERY_RIGHT },
                    Need { suffix: "_consumer_relays", column: "id", rights: EVERY_RIGHT },
                    Need { suffix: "_streams", column: "stream", rights: &["insert", "update", "select"] },
                    Need { suffix: "_consumers", column: "consumer", rights: &["insert", "select"] },
                    Need { suffix: "_claims", column: "consumer", rights: &["insert", "select"] },
                    Need { suffix: "_gaps", column: "consumer", rights: &["insert", "delete", "select"] },
                    Need { suffix: "_skips", column: "consumer", rights: &["insert", "update", "select"] },
                    Need { suffix: "_expiries", column: "consumer", rights: &["select"] },
                    Need { suffix: "_consumer_pauses", column: "topic", rights: &["select"] },
                    Need { suffix: "_inbox", column: "consumer, event_id", rights: &["insert", "select"] },
                ],
            },
        }
    }
}

/// Tries each kind of statement that a relay or a consumer runs, on no rows.
async fn check_grants<D: Dialect>(database: &Database<D>, role: &Role) -> Result<Option<String>> {
    let mut missing = Vec::new();
    for &Need { suffix, column, rights } in role.needs {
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
    Ok((!missing.is_empty()).then(|| format!("a {}'s role needs: {}", role.name, missing.join("; "))))
}
