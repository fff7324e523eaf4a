//! `--listen`: metrics, health and the dashboard.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;
use tokio::sync::watch;
use txoutbox::{Health, printable};

use super::entry::{Entries, Entry};
use super::pages::{self, Shown};
use crate::config::Settings;
use crate::error::usage;

/// A process whose every relay has been refused for this many leases is not healthy: two minutes, by default.
const LEASES_OF_REFUSAL: u32 = 12;
const USUAL_LEASE: Duration = Duration::from_secs(10);
const LATENCY_BUCKETS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0, 3600.0];

type Running = State<watch::Receiver<Entries>>;

pub(super) async fn bind(address: &str) -> Result<TcpListener> {
    let address =
        if address.starts_with(':') { format!("0.0.0.0{address}") } else { address.trim().to_owned() };
    let listener = match TcpListener::bind(&address).await {
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => {
            Err(usage("--listen takes host:port, like 127.0.0.1:9090"))
        }
        bound => bound.with_context(|| format!("cannot listen on {address}; give a free host:port")),
    }?;
    tracing::info!(address = %listener.local_addr()?, "listening");
    Ok(listener)
}

pub(super) async fn start(
    address: &str,
    process: &Settings,
    entries: watch::Receiver<Entries>,
) -> Result<()> {
    let listener = bind(address).await?;
    let metrics = PrometheusBuilder::new().set_buckets(&LATENCY_BUCKETS)?.install_recorder()?;
    let upkeep = metrics.clone();
    tokio::spawn(async move {
        loop {
            upkeep.run_upkeep();
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    });

    let shown = entries.clone();
    let pages_of = |entry: &Arc<Entry>| {
        Some(Shown::new(entry.pages.as_ref()?, entry.pattern.as_ref().map(|pattern| &pattern.search)))
    };
    let router = Router::new()
        .route("/metrics", get(async move || metrics.render() + &dropped_lines()))
        .route("/healthz", get(liveness))
        .route("/readyz", get(readiness))
        .with_state(entries)
        .merge(pages::routes(process, move || shown.borrow().iter().filter_map(pages_of).collect()));
    tokio::spawn(async { axum::serve(listener, router).await });
    Ok(())
}

fn dropped_lines() -> String {
    const NAME: &str = "outbox_log_lines_dropped_total";
    format!(
        "# HELP {NAME} Log lines that stderr did not take in time\n# TYPE {NAME} counter\n{NAME} {}\n",
        crate::logs::dropped_lines()
    )
}

/// A restart may mend a refused login, with a new variable for example. It would not mend an outage, and it would
/// disturb the relays that do work.
async fn liveness(State(entries): Running) -> (StatusCode, &'static str) {
    let entries = entries.borrow().clone();
    let mut refused = Vec::new();
    for entry in &entries {
        let patience = entry.settings.delivery.lease.map_or(USUAL_LEASE, |lease| lease.0) * LEASES_OF_REFUSAL;
        let running = entry.health().into_values().filter(|health| health.running);
        refused.extend(running.map(|health| health.refused_for >= Some(patience)));
    }
    if !refused.is_empty() && !refused.contains(&false) {
        (StatusCode::SERVICE_UNAVAILABLE, "its credentials are refused; see the log\n")
    } else {
        (StatusCode::OK, "ok\n")
    }
}

async fn readiness(State(entries): Running) -> (StatusCode, String) {
    let entries = entries.borrow().clone();
    let mut status = StatusCode::OK;
    let mut report = String::new();
    for entry in &entries {
        let all = entry.health();
        let faults = Vec::from_iter(all.iter().filter_map(|(name, health)| match entry.pattern {
            Some(_) if !health.running => {
                Some((name, "it has not started, or has failed; see the log".to_owned()))
            }
            _ => Some((name, fault(health)?)),
        }));
        if !faults.is_empty() {
            status = StatusCode::SERVICE_UNAVAILABLE;
        }
        if entry.pattern.is_some() {
            report +=
                &format!("{}: {} of {} ready\n", entry.settings.name(), all.len() - faults.len(), all.len());
        } else if faults.is_empty() {
            report += &format!("{}: ready\n", entry.settings.name());
        }
        report.extend(faults.iter().map(|(name, fault)| format!("{}: {fault}\n", printable(name))));
    }
    (status, report)
}

fn fault(health: &Health) -> Option<String> {
    let relays = "it has refused the relay's";
    let (fault, whose) = match health {
        _ if health.is_ready() && health.refused_for.is_none() => return None,
        Health { store_available: true, unavailable_sources: 1.., .. } => {
            ("it cannot receive", "the broker has refused its")
        }
        Health { store_available: true, .. } => ("the broker is unavailable", relays),
        _ => ("the database is unavailable", relays),
    };
    let refused = health.refused_for.map(|time| format!("; {whose} credentials for {} s", time.as_secs()));
    Some(format!("{fault}{}", refused.unwrap_or_default()))
}
