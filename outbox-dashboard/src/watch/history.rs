//! The last hour of the backlog, as this process has seen it.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use txoutbox_core::admin::Backlog;

use crate::Dashboard;

const SPAN: Duration = Duration::from_secs(3600);
const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct History(Mutex<VecDeque<(Instant, Backlog)>>);

/// A line in a box of 600 by 100.
pub(crate) struct Chart {
    pub points: String,
    pub start: f64,
    pub peak: f64,
    pub span_seconds: f64,
}

impl History {
    fn add(&self, backlog: Backlog) {
        let mut samples = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        samples.retain(|(at, _)| at.elapsed() < SPAN);
        samples.push_back((Instant::now(), backlog));
    }

    pub(crate) fn chart(&self, now: Backlog, value: fn(&Backlog) -> f64) -> Chart {
        let samples = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let past = samples.iter().map(|(at, backlog)| (at.elapsed(), value(backlog)));
        let samples: Vec<_> = past.chain([(Duration::ZERO, value(&now))]).collect();
        let span = samples[0].0.max(Duration::from_secs(60));
        let peak = samples.iter().fold(0.0, |peak, &(_, value)| value.max(peak));
        let x = |age: Duration| 600.0 * (1.0 - age.div_duration_f64(span));
        let points = samples
            .iter()
            .map(|&(age, value)| format!("{:.1},{:.1} ", x(age), 98.0 - 92.0 * value / peak.max(1.0)));
        Chart { points: points.collect(), start: x(samples[0].0), peak, span_seconds: span.as_secs_f64() }
    }
}

/// A large backlog takes long to count, and is then counted less often.
pub(crate) async fn sample(dashboard: Weak<Dashboard>) {
    while let Some(dashboard) = dashboard.upgrade() {
        let began = Instant::now();
        if let Ok(Ok(status)) = timeout(12 * INTERVAL, dashboard.admin.status()).await {
            dashboard.history.add(status.backlog);
        }
        drop(dashboard);
        sleep((began.elapsed() * 50).clamp(INTERVAL, 12 * INTERVAL)).await;
    }
}
