//! `--listen`: metrics, health and the dashboards.

use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::StatusCode;
use axum::response::{Html, Redirect};
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;
use tokio::sync::watch;
use txoutbox::dashboard::Dashboard;
use txoutbox::{Health, RelayHandle};

use crate::config::Settings;
use crate::database::Database;
use crate::values::Secret;

const LATENCY_BUCKETS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0, 3600.0];

/// An outbox's current relay, which is replaced if it has to start again.
pub(crate) type Current = watch::Sender<Option<RelayHandle>>;

pub(crate) async fn start(address: &str, outboxes: &[(&Settings, Current)]) -> Result<()> {
    let address =
        if address.starts_with(':') { format!("0.0.0.0{address}") } else { address.trim().to_owned() };
    let listener = match TcpListener::bind(&address).await {
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => {
            Err(crate::usage("--listen takes host:port, like 127.0.0.1:9090"))
        }
        bound => bound.with_context(|| format!("cannot listen on {address}; give a free host:port")),
    }?;
    tracing::info!(address = %listener.local_addr()?, "listening");

    let metrics = PrometheusBuilder::new().set_buckets(&LATENCY_BUCKETS)?.install_recorder()?;
    let upkeep = metrics.clone();
    tokio::spawn(async move {
        loop {
            upkeep.run_upkeep();
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    });

    let relays: Vec<_> =
        outboxes.iter().map(|(settings, current)| (settings.name().to_owned(), current.clone())).collect();
    let mut router = Router::new()
        .route("/metrics", get(async move || metrics.render() + &dropped_lines()))
        // The process ends when its last relay does.
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async move || readiness(&relays)));
    let mut links = String::from("<!doctype html><title>outboxes</title><h1>Outboxes</h1><ul>");
    for (settings, _) in outboxes {
        let (name, token) =
            (settings.name(), settings.dashboard_token.as_ref().map(Secret::reveal).transpose()?);
        // Its own connection, so that slow pages cannot starve the relay. More could take all that the server allows.
        let dashboard = Dashboard::new(
            Database::with_pool_of(1, settings, false)?.admin_of(settings.consumer.as_deref()),
        );
        let dashboard = dashboard
            .name(settings.consumer.as_deref().unwrap_or(name))
            .token(token.unwrap_or_default())
            .into_router();
        router = if outboxes.len() == 1 {
            router.merge(dashboard)
        } else {
            let without_slash = get(Redirect::permanent(&format!("../{name}")));
            router
                .nest(&format!("/outboxes/{name}"), dashboard)
                .route(&format!("/outboxes/{name}/"), without_slash)
        };
        // The config file allows no character in a name that would need escaping.
        links += &format!("<li><a href=\"outboxes/{name}\">{name}</a>");
    }
    if outboxes.len() > 1 {
        router = router.route("/", get(Html(links)));
    }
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

fn readiness(relays: &[(String, Current)]) -> (StatusCode, String) {
    let (mut status, mut report) = (StatusCode::OK, String::new());
    for (name, current) in relays {
        let health = current.borrow().as_ref().map_or_else(Health::default, RelayHandle::health);
        if !health.is_ready() {
            status = StatusCode::SERVICE_UNAVAILABLE;
        }
        let state = match health {
            _ if health.is_ready() => "ready",
            Health { store_available: true, unavailable_sources: 1.., .. } => "it cannot receive",
            Health { store_available: true, .. } => "the broker is unavailable",
            _ => "the database is unavailable",
        };
        report += &format!("{name}: {state}\n");
    }
    (status, report)
}
