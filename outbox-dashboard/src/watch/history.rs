//! The last hour of an outbox, as this process has seen it.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, UNIX_EPOCH};

use tokio::time::Instant;
use txoutbox_core::admin::{Backlog, Report};

const SPAN: Duration = Duration::from_secs(3600);
const SPACING: Duration = Duration::from_secs(5);
/// Rates are of this long, or else of the time since the sample before, unless that is too far back.
const RATE_SPAN: Duration = Duration::from_secs(30);
const LONGEST_RATE_SPAN: Duration = Duration::from_secs(300);
const CLOCK_SLACK: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    backlog: Backlog,
    /// The sum of all relays, since the first sample.
    totals: Totals,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    published: u64,
    latency_millis: u64,
}

#[derive(Default)]
pub(crate) struct History {
    samples: VecDeque<Sample>,
    /// What each relay last reported.
    relays: HashMap<String, Totals>,
}

/// A rate is `None` where it cannot be known.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rates {
    pub arriving: Option<f64>,
    pub leaving: Option<f64>,
    pub mean_latency_seconds: Option<f64>,
}

/// A line in a box of 600 by 100.
pub(crate) struct Chart {
    pub points: String,
    pub start: f64,
    pub peak: f64,
    pub span_seconds: f64,
}

impl History {
    pub(crate) fn add(&mut self, backlog: Backlog, reports: &[Report]) {
        let mut sample = Sample { at: Instant::now(), backlog, totals: Totals::default() };
        if let Some(last) = self.samples.back() {
            let mut totals = last.totals;
            for report in reports {
                let started = Duration::from_secs(report.started_unix_seconds);
                let age = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(started);
                let before = match self.relays.get(&report.relay) {
                    Some(&before) => before,
                    None if age < last.at.elapsed() + CLOCK_SLACK => Totals::default(),
                    // An older relay's counts are mostly from before the last sample.
                    None => continue,
                };
                let published = report.published.saturating_sub(before.published);
                let latency_millis = report.latency_sum_millis.saturating_sub(before.latency_millis);
                totals.published = totals.published.saturating_add(published);
                totals.latency_millis = totals.latency_millis.wrapping_add(latency_millis);
            }
            sample.totals = totals;
        }
        self.relays.clear();
        for report in reports {
            let totals = Totals { published: report.published, latency_millis: report.latency_sum_millis };
            self.relays.insert(report.relay.clone(), totals);
        }
        if let [Some(last), Some(before)] = [0, 1].map(|back| self.samples.iter().nth_back(back))
            && last.at - before.at < SPACING
        {
            self.samples.pop_back();
        }
        self.samples.retain(|sample| sample.at.elapsed() < SPAN);
        self.samples.push_back(sample);
    }

    /// No counter of enqueues is kept, since writers would queue for it. What came in is what went out or stayed.
    pub(crate) fn rates(&self) -> Option<Rates> {
        let now = self.samples.back()?;
        let earlier = || self.samples.iter().take(self.samples.len() - 1);
        let then = earlier().find(|sample| now.at - sample.at <= RATE_SPAN).or(earlier().next_back());
        let then = then
            .filter(|then| (Duration::from_millis(500)..=LONGEST_RATE_SPAN).contains(&(now.at - then.at)))?;
        let unpublished = |of: &Sample| (of.backlog.pending + of.backlog.scheduled + of.backlog.dead) as f64;
        let published = (now.totals.published - then.totals.published) as f64;
        let seconds = (now.at - then.at).as_secs_f64();
        let latency_seconds =
            now.totals.latency_millis.wrapping_sub(then.totals.latency_millis) as f64 / 1000.0;
        Some(Rates {
            arriving: Some((published + unpublished(now) - unpublished(then)).max(0.0) / seconds),
            leaving: Some(published / seconds),
            mean_latency_seconds: (published > 0.0).then(|| latency_seconds / published),
        })
    }

    pub(crate) fn chart(&self, value: fn(&Backlog) -> f64) -> Chart {
        let samples =
            Vec::from_iter(self.samples.iter().map(|sample| (sample.at.elapsed(), value(&sample.backlog))));
        let oldest = samples.first().map_or(Duration::ZERO, |&(age, _)| age);
        let span = oldest.max(Duration::from_secs(60));
        let peak = samples.iter().fold(0.0, |peak, &(_, value)| value.max(peak));
        let x = |age: Duration| 600.0 * (1.0 - age.div_duration_f64(span));
        let now =
            samples.last().filter(|(age, _)| *age < 2 * SPACING).map(|&(_, value)| (Duration::ZERO, value));
        let points = samples
            .iter()
            .chain(&now)
            .map(|&(age, value)| format!("{:.1},{:.1} ", x(age), 98.0 - 92.0 * value / peak.max(1.0)));
        Chart { points: points.collect(), start: x(oldest), peak, span_seconds: span.as_secs_f64() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(relay: &str, age_seconds: u64, published: u64) -> Report {
        let mut report = Report::default();
        report.relay = relay.to_owned();
        report.started_unix_seconds = UNIX_EPOCH.elapsed().unwrap().as_secs() - age_seconds;
        report.published = published;
        report.latency_sum_millis = published * 20;
        report
    }

    #[tokio::test(start_paused = true)]
    async fn rates_count_a_new_relay_from_nothing_and_an_old_one_from_its_first_report() {
        let mut history = History::default();
        let mut backlog = Backlog::default();
        history.add(backlog, &[report("known", 900, 5000)]);
        assert!(history.rates().is_none());
        tokio::time::advance(Duration::from_secs(10)).await;
        backlog.pending = 50;
        history
            .add(backlog, &[report("known", 910, 5060), report("new", 5, 40), report("old", 900, 1_000_000)]);
        let Rates { arriving, leaving, mean_latency_seconds } = history.rates().unwrap();
        assert_eq!((arriving, leaving, mean_latency_seconds), (Some(15.0), Some(10.0), Some(0.02)));
    }
}
