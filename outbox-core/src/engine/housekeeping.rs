//! Cleanup, the backlog's gauges and the relay's report, beside the relay's own work.

use std::convert::Infallible;
use std::time::{Duration, UNIX_EPOCH};

use tokio::time::{Instant, sleep, timeout};

use super::gauges::Sample;
use super::options::Options;
use super::parts::Engine;
use crate::admin::{Report, Status};
use crate::{Admin, Error, ErrorKind, within};

/// Between two cleanups, or two counts of the backlog.
const SHORTEST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(60);
/// Frees the work from a stalled connection. A cleanup that is cut short goes on at its next pass.
const TIMEOUT: Duration = Duration::from_secs(120);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// A relay that sleeps is cleaned up after about this often.
const CLEANUP_INTERVAL_ASLEEP: Duration = Duration::from_secs(3600);
/// A set counts its backlogs less often, since it may have a thousand.
const LEAST_SAMPLE_INTERVAL_IN_A_SET: Duration = Duration::from_secs(5);

/// Does the housekeeping for as long as `work` takes.
pub(crate) async fn with_housekeeping<T>(engine: &Engine, work: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        done = work => done,
        never = run(engine) => match never {},
    }
}

async fn run(engine: &Engine) -> Infallible {
    let Some(admin) = engine.store.admin() else { return std::future::pending().await };
    tokio::select! {
        biased;
        never = clean(engine, admin) => never,
        never = report(engine, admin) => never,
        never = sample(engine, admin), if engine.options.backlog_metrics => never,
    }
}

async fn clean(engine: &Engine, admin: &dyn Admin) -> Infallible {
    let Options { retention, inbox_retention, version_retention, .. } = engine.options;
    let shortest =
        [retention, inbox_retention, version_retention].into_iter().flatten().min().unwrap_or(Duration::MAX);
    let health = &engine.handle.health;
    loop {
        let patience = shortest.clamp(LONGEST_REST, CLEANUP_INTERVAL_ASLEEP).mul_f64(0.5 + fastrand::f64());
        if timeout(patience, health.wait_for(|health| health.leads)).await.is_err() {
            health.wait_for(|health| health.leads || health.asleep && health.store_available).await;
        }
        let pass = async {
            if let Some(retention) = retention {
                admin.cleanup(retention, crate::admin::NO_PROGRESS).await?;
            }
            if let Some(retention) = inbox_retention {
                admin.cleanup_inbox(retention, crate::admin::NO_PROGRESS).await?;
            }
            if let Some(retention) = version_retention {
                admin.cleanup_versions(retention, crate::admin::NO_PROGRESS).await?;
            }
            Ok::<_, Error>(())
        };
        match timeout(TIMEOUT, pass).await {
            Ok(Ok(())) => sleep(shortest.clamp(SHORTEST_REST, LONGEST_REST)).await,
            Ok(Err(error)) => {
                tracing::warn!(error = format!("{error:#}"), "cleanup failed; it will be retried");
                sleep(LONGEST_REST).await;
            }
            Err(_) => {}
        }
    }
}

/// Reports are written apart from the lease, so that a relay whose role may not report goes on relaying.
async fn report(engine: &Engine, admin: &dyn Admin) -> Infallible {
    let Some(reports) = admin.reports() else { return std::future::pending().await };
    let mut news = engine.handle.report.subscribe();
    let mut has_warned = false;
    let started = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    loop {
        let _ = news.changed().await;
        let report = Report { started_unix_seconds: started, ..news.borrow_and_update().clone() };
        let written = timeout(REPORT_TIMEOUT, reports.record(&report)).await;
        if let Ok(Err(error)) = &written
            && matches!(error.kind(), ErrorKind::Config | ErrorKind::Schema)
        {
            if !std::mem::replace(&mut has_warned, true) {
                tracing::info!(
                    error = format!("{error:#}"),
                    "the dashboard will lack this {}'s rate and outages",
                    engine.noun()
                );
            }
            sleep(REPORT_TIMEOUT).await;
        }
        if !matches!(written, Ok(Ok(()))) {
            news.mark_changed();
        }
        sleep(REPORT_INTERVAL).await;
    }
}

/// A scrape reads these gauges and never the database. Sampling takes a fiftieth of the time.
async fn sample(engine: &Engine, admin: &dyn Admin) -> Infallible {
    let health = &engine.handle.health;
    let mut failing = false;
    let last = &engine.handle.sample;
    let is_in_a_set = engine.group.is_some();
    let least = if is_in_a_set { LEAST_SAMPLE_INTERVAL_IN_A_SET } else { SHORTEST_REST };
    loop {
        let is_empty = health.wait_for(|health| health.store_available).await.is_empty;
        let began = Instant::now();
        let counting = async { if is_empty { Ok(Status::default()) } else { admin.status().await } };
        match within(TIMEOUT, "the database", counting).await {
            Ok(status) => {
                let sample = Sample::new(&status, *last.lock());
                *last.lock() = Some(sample);
                failing = false;
                if !is_in_a_set {
                    sample.record(&engine.labels([]));
                }
            }
            Err(error) if !std::mem::replace(&mut failing, true) => {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "cannot count the backlog; its gauges are stale"
                );
            }
            Err(_) => {}
        }
        sleep((began.elapsed() * 50).clamp(least, LONGEST_REST)).await;
    }
}
