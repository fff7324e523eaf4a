//! The checks of `outbox doctor`.

use txoutbox_core::{Admin, ErrorKind, Result};

use crate::backend::Backend;
use crate::database::Database;
use crate::finding::{Check, Finding, Severity};
use crate::{SqlStore, holes, schema};

const INDEXES: Check = Check { name: "indexes", severity: Severity::Problem, fine: "all present" };

pub(crate) async fn diagnose<D: Backend>(database: Database<D>) -> Result<Vec<Finding>> {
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
    let mut findings = vec![
        Finding::new("schema", Severity::Warning, old, &format!("version {version}")),
        run(&database, &INDEXES).await?,
        problem("grants", check_grants(&database).await?, "enough for a relay"),
    ];
    let usable = findings.iter().all(|finding| finding.severity < Severity::Problem);
    for check in D::CHECKS {
        findings.push(run(&database, check).await?);
    }
    findings.extend(D::diagnose(&database).await?);
    if !usable {
        return Ok(findings);
    }

    let status = SqlStore::new(database).status().await?;
    findings.extend(status.problems.into_iter().map(|fault| problem("writers", Some(fault), "")));
    let fault = status
        .relays
        .is_empty()
        .then(|| "no relay is running; start `outbox relay`, or the service that embeds one".to_owned());
    findings.push(problem("relays", fault, &format!("{} running", status.relays.len())));
    let dead = status.backlog.dead;
    let fault =
        (dead > 0).then(|| format!("{dead} dead; see `outbox list --state dead`, then retry or discard"));
    findings.push(Finding::new("messages", Severity::Warning, fault, "none dead"));
    Ok(findings)
}

async fn run<D: Backend>(database: &Database<D>, check: &Check) -> Result<Finding> {
    let statement = format!("check_{}", check.name.replace(' ', "_"));
    Ok(match database.column::<String>(&statement, &holes![in_schema = database.table.schema()]).await {
        Err(error) if error.kind() == ErrorKind::Config => {
            Finding::new(check.name, Severity::Warning, Some(format!("not checked: {error:#}")), "")
        }
        faults => Finding::new(check.name, check.severity, faults?.into_iter().next(), check.fine),
    })
}

/// Tries each kind of statement that a relay runs, on no rows.
async fn check_grants<D: Backend>(database: &Database<D>) -> Result<Option<String>> {
    let mut missing = Vec::new();
    for (suffix, column, rights) in [
        ("", "state", &["update", "delete", "select"][..]),
        ("_relays", "id", &["insert", "update", "delete", "select"]),
        ("_pauses", "topic", &["select"]),
    ] {
        let relation = database.name(suffix);
        for right in rights {
            match database.execute(&format!("may_{right}"), &holes![relation = &*relation, column]).await {
                Err(error) if error.kind() == ErrorKind::Config => {
                    missing.push(format!("GRANT {} ON {relation}", right.to_uppercase()))
                }
                result => result?,
            }
        }
    }
    Ok((!missing.is_empty()).then(|| format!("a relay's role needs: {}", missing.join("; "))))
}
