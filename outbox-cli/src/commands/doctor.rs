//! `doctor`, which adds the brokers to what the database says.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use txoutbox::admin::Filter;
use txoutbox::consumer::{Feed, Subscription};
use txoutbox::futures::{StreamExt, stream};
use txoutbox::postgres::{Finding, Severity};
use txoutbox::publisher::Durability;
use txoutbox::{PublishError, Publisher, within};

use crate::config::Settings;
use crate::database::Database;
use crate::output::{self, table};
use crate::publishers::{self, Routed};
use crate::sources;

const PING_TIMEOUT: Duration = Duration::from_secs(15);
const SOURCE_TIMEOUT: Duration = Duration::from_secs(30);
/// Some sources wait for as long as a lease, to see whether another database reads them.
const USUAL_LEASE: Duration = Duration::from_secs(10);
const NEWEST_ROWS: usize = 1000;
const TOPICS_AT_ONCE: usize = 8;

pub(super) async fn doctor(database: &Database, settings: &Settings, json: bool) -> Result<()> {
    let mut findings = database.table.doctor(settings.consumer()).await?;
    let has_schema = findings.iter().any(|it| it.check == "schema" && it.severity == Severity::Ok);
    if let Some(consumer) = settings.consumer().filter(|_| has_schema) {
        findings.extend(check_sources(database, consumer, settings).await?);
    }
    findings.extend(check_brokers(std::slice::from_ref(database), settings).await?);
    report(&findings, json)
}

async fn check_sources(database: &Database, consumer: &str, settings: &Settings) -> Result<Vec<Finding>> {
    let lease = settings.delivery.lease.map_or(USUAL_LEASE, |lease| lease.0);
    let subscription = Subscription::new(database.table.received(consumer), lease);
    let mut faults = BTreeSet::new();
    let sources = sources::connect(settings).await?;
    if sources.is_empty() {
        return Ok(Vec::new());
    }
    for source in sources {
        let mut feed = Feed::new(source, subscription.clone());
        match within(SOURCE_TIMEOUT, "the broker", feed.diagnose()).await {
            Ok(found) => faults.extend(found),
            Err(error) => drop(faults.insert(format!("{error:#}"))),
        }
        let _ = tokio::time::timeout(PING_TIMEOUT, feed.close()).await;
    }
    let fine = "every topic is there, and follows on from what is stored; nothing was received";
    let finding = |fault| Finding::new("source", Severity::Problem, fault, fine);
    Ok(if faults.is_empty() {
        vec![finding(None)]
    } else {
        faults.into_iter().map(Some).map(finding).collect()
    })
}

pub(super) async fn check_brokers(outboxes: &[Database], settings: &Settings) -> Result<Vec<Finding>> {
    let routes = publishers::routes(settings).await?;
    let mut reachable = true;
    let mut findings = Vec::new();
    for Routed { topics, publisher } in &routes {
        let answer = tokio::time::timeout(PING_TIMEOUT, publisher.ping()).await;
        let Some(answer) = answer.unwrap_or_else(|_| Some(Err(PublishError::unavailable("no answer"))))
        else {
            continue;
        };
        let topics = topics.join(", ");
        let fault = answer.err().map(|error| {
            format!(
                "unreachable for topics {topics} ({error}); check that it runs, its URL and its credentials"
            )
        });
        reachable &= fault.is_none();
        findings.push(Finding::new(
            "broker",
            Severity::Problem,
            fault,
            &format!("answers for topics {topics}; nothing was published to check its rights or routes"),
        ));
    }
    if reachable && !routes.is_empty() {
        findings.extend(check_topics(outboxes, settings, routes).await);
    }
    Ok(findings)
}

pub(super) fn report(findings: &[Finding], json: bool) -> Result<()> {
    let rows = findings.iter().map(|finding| {
        [format!("{:?}", finding.severity).to_lowercase(), finding.check.to_owned(), finding.message.clone()]
    });
    if json {
        let object = |[severity, check, message]: [String; 3]| json!({ "severity": severity, "check": check, "message": message });
        output::json(&rows.map(object).collect::<Value>())?;
    } else {
        table(rows)?;
    }
    let problems = findings.iter().filter(|finding| finding.severity == Severity::Problem).count();
    ensure!(problems == 0, "{problems} of {} checks found a problem", findings.len());
    Ok(())
}

/// The topics that a route names, and those of the newest rows.
async fn check_topics(outboxes: &[Database], settings: &Settings, routes: Vec<Routed>) -> Vec<Finding> {
    let unchecked =
        |why: String| Finding::new("topic", Severity::Warning, Some(format!("not checked: {why}")), "");
    let mut newest = BTreeSet::new();
    for database in outboxes {
        match database.table.admin(settings.consumer()).list(&Filter::default(), None, NEWEST_ROWS).await {
            Ok(entries) => newest.extend(entries.into_iter().map(|entry| entry.topic)),
            Err(error) => return vec![unchecked(format!("{error:#}"))],
        }
    }
    let named = routes.iter().flat_map(|route| &route.topics).filter(|topic| !topic.ends_with('*'));
    let topics: BTreeSet<_> = named.cloned().chain(newest).collect();
    let router = publishers::router(routes);
    let check = async |topic: String| {
        let finding =
            |severity, fault| Finding::new("topic", severity, Some(format!("{topic}: {fault}")), "");
        Some(match router.durability(&topic).await? {
            Ok(Durability::Refused(fault)) => finding(Severity::Problem, fault),
            Ok(Durability::AtRisk(fault)) => finding(Severity::Warning, fault),
            Ok(_) => finding(Severity::Ok, "an acknowledged message outlasts the loss of a node".to_owned()),
            Err(error) => unchecked(format!("{topic}: {error}")),
        })
    };
    stream::iter(topics).map(check).buffered(TOPICS_AT_ONCE).filter_map(std::future::ready).collect().await
}
