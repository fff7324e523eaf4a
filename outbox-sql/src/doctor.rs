//! The checks of `outbox doctor` that are the same for every database.

use txoutbox_core::{Admin, ErrorKind, Result};

use crate::dialect::{Database, Dialect};
use crate::{SqlStore, schema};

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// The check passed.
    Ok,
    /// Messages flow, but slowly or at risk.
    Warning,
    /// Messages do not flow.
    Problem,
}

/// The result of one check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked.
    pub check: &'static str,
    /// How much it matters.
    pub severity: Severity,
    /// What was found, and the fix if one is needed.
    pub message: String,
}

impl Finding {
    /// A check that passed, or that found `fault`, which names its fix.
    #[doc(hidden)]
    pub fn new(check: &'static str, severity: Severity, fault: Option<String>, fine: &str) -> Self {
        match fault {
            Some(message) => Self { check, severity, message },
            None => Self { check, severity: Severity::Ok, message: fine.to_owned() },
        }
    }
}

pub(crate) async fn diagnose<D: Dialect>(database: Database<D>) -> Result<Vec<Finding>> {
    let problem = |check, fault, fine: &str| Finding::new(check, Severity::Problem, fault, fine);
    let fault = match schema::check(&database).await {
        Ok(()) => None,
        Err(error) if matches!(error.kind(), ErrorKind::Schema | ErrorKind::Config) => {
            Some(format!("{error:#}"))
        }
        Err(error) => return Err(error),
    };
    let mut findings = vec![problem("schema", fault, &format!("version {}", D::MIGRATIONS.len()))];
    if findings[0].severity != Severity::Ok {
        return Ok(findings);
    }

    let present = database.select(&D::indexes(&database.table), |mut record| record.text()).await?;
    let wanted = D::INDEXES.iter().map(|suffix| format!("{}{suffix}", database.table.name()));
    let missing: Vec<_> = wanted.filter(|index| !present.contains(index)).collect();
    let fault = (!missing.is_empty()).then(|| {
        format!("{} missing or invalid; create it as `outbox migrate --print` shows", missing.join(", "))
    });
    findings.push(problem("indexes", fault, "all present"));
    findings.push(problem("grants", check_grants(&database).await?, "enough for a relay"));
    findings.extend(D::diagnose(&database).await?);
    if findings
        .iter()
        .any(|finding| matches!(finding.check, "indexes" | "grants") && finding.severity > Severity::Ok)
    {
        return Ok(findings);
    }

    let status = SqlStore::new(database).status().await?;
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

/// Tries each kind of statement that a relay runs, on no rows.
async fn check_grants<D: Dialect>(database: &Database<D>) -> Result<Option<String>> {
    let mut missing = Vec::new();
    let needs =
        [("", "id", "UPDATE,DELETE"), ("_relays", "id", "INSERT,UPDATE,DELETE"), ("_pauses", "topic", "")];
    for (suffix, column, writes) in needs {
        let table = database.name(suffix);
        let changed = if suffix.is_empty() { "state" } else { column };
        for right in writes.split_terminator(',').chain(["SELECT"]) {
            let result = match right {
                "SELECT" => {
                    database.pool.query(&format!("SELECT {column} FROM {table} WHERE 1 = 0")).await.map(drop)
                }
                "UPDATE" => {
                    database.pool.execute(&format!("UPDATE {table} SET {changed} = NULL WHERE 1 = 0")).await
                }
                "DELETE" => database.pool.execute(&format!("DELETE FROM {table} WHERE 1 = 0")).await,
                _ => {
                    let sql =
                        format!("INSERT INTO {table} (id) SELECT '' FROM (SELECT 1 AS n) one WHERE 1 = 0");
                    database.pool.execute(&sql).await
                }
            };
            match result {
                Err(error) if error.kind() == ErrorKind::Config => {
                    missing.push(format!("GRANT {right} ON {table}"))
                }
                result => result?,
            }
        }
    }
    Ok((!missing.is_empty()).then(|| format!("a relay's role needs: {}", missing.join("; "))))
}
