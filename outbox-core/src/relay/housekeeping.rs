//! Cleanup and the backlog's gauges, beside the relay's own work.

use std::convert::Infallible;
use std::time::Duration;

use metrics::gauge;
use tokio::time::{Instant, sleep, timeout};

use super::{Relay, Settings};
use crate::admin::Status;
use crate::{Admin, Error, ErrorKind};

const CLEANUP_INTERVAL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
const SAMPLE_INTERVAL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
/// Frees the work from a stalled connection. A cleanup that is cut short goes on at its next pass.
const TIMEOUT: Duration = Duration::from_secs(120);

pub(super) async fn run(relay: &Relay) -> Infallible {
    let Some(admin) = relay.store.admin() else { return std::future::pending().await };
    tokio::select! {
        biased;
        never = clean(relay, admin) => never,
        never = sample(relay, admin), if relay.settings.backlog_metrics => never,
    }
}

async fn clean(relay: &Relay, admin: &dyn Admin) -> Infallible {
    let Settings { retention, inbox_retention, version_retention, .. } = relay.settings;
    let shortest =
        [retention, inbox_retention, version_retention].into_iter().flatten().min().unwrap_or(Duration::MAX);
    let mut health = relay.handle.health.subscribe();
    loop {
        // The sender lives as long as the relay, so this cannot fail.
        let _ = health.wait_for(|health| health.leads).await;
        let pass = async {
            if let Some(retention) = retention {
                admin.cleanup(retention, &|_| ()).await?;
            }
            if let Some(retention) = inbox_retention {
                admin.cleanup_inbox(retention, &|_| ()).await?;
            }
            if let Some(retention) = version_retention {
                admin.cleanup_versions(retention, &|_| ()).await?;
            }
            Ok::<_, Error>(())
        };
        match timeout(TIMEOUT, pass).await {
            Ok(Ok(())) => sleep(shortest.clamp(CLEANUP_INTERVAL.0, CLEANUP_INTERVAL.1)).await,
            Ok(Err(error)) => {
                tracing::warn!(error = format!("{error:#}"), "cleanup failed; it will be retried");
                sleep(CLEANUP_INTERVAL.1).await;
            }
            Err(_) => {}
        }
    }
}

/// A scrape reads these gauges and never the database. Sampling takes a fiftieth of the time.
async fn sample(relay: &Relay, admin: &dyn Admin) -> Infallible {
    let (mut health, mut had_slot, mut failing) = (relay.handle.health.subscribe(), false, false);
    loop {
        let _ = health.wait_for(|health| health.store_available).await;
        let began = Instant::now();
        match timeout(TIMEOUT, admin.status()).await.unwrap_or_else(|elapsed| {
            Err(Error::new(ErrorKind::Unavailable, "counting the rows took too long").with_source(elapsed))
        }) {
            Ok(status) => {
                (had_slot, failing) = (had_slot || status.slot.is_some(), false);
                record(&relay.settings, &status, had_slot);
            }
            Err(error) if !std::mem::replace(&mut failing, true) => {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "cannot count the backlog; its gauges are stale"
                );
            }
            Err(_) => {}
        }
        sleep((began.elapsed() * 50).clamp(SAMPLE_INTERVAL.0, SAMPLE_INTERVAL.1)).await;
    }
}

/// A gauge cannot be removed, so those of a slot that has gone are set to zero.
fn record(settings: &Settings, status: &Status, had_slot: bool) {
    let set = |metric: &'static str, value: f64| gauge!(metric, settings.labels([])).set(value);
    set("outbox_oldest_pending_seconds", status.backlog.oldest_pending_seconds);
    set("outbox_pending", status.backlog.pending as f64);
    set("outbox_held", status.backlog.held as f64);
    set("outbox_scheduled", status.backlog.scheduled as f64);
    set("outbox_dead", status.backlog.dead as f64);
    set("outbox_problems", status.problems.len() as f64);
    if had_slot {
        let slot = status.slot.as_ref();
        set("outbox_slot_lag_bytes", slot.map_or(0.0, |slot| slot.lag_bytes as f64));
        set("outbox_slot_retained_bytes", slot.map_or(0.0, |slot| slot.retained_bytes as f64));
        set("outbox_slot_unread", slot.is_some_and(|slot| !slot.active).into());
    }
    let since_epoch = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    set("outbox_sampled_timestamp_seconds", since_epoch.as_secs_f64());
}
