//! Metrics with bounded labels, and logs that do not flood.

use std::time::Duration;

use metrics::{Counter, Histogram, counter, histogram};
use tokio::time::Instant;

use super::HashMap;
use crate::publisher::FailureClass;
use crate::{Error, ErrorKind, Event, PublishError, printable};

/// Topics after this many share one label.
const LABELLED_TOPICS: usize = 100;
const OTHER_TOPICS: &str = "(other)";
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// The Prometheus exporter takes two backslashes for an escaped one, so each is doubled here. Otherwise
/// two topics could give one series twice, which fails the whole scrape.
pub(super) fn label(text: &str) -> String {
    printable(text).replace('\\', r"\\")
}

/// Lets one line through in each interval, and counts the rest.
#[derive(Default)]
struct Throttle {
    quiet_until: Option<Instant>,
    suppressed: u64,
}

impl Throttle {
    /// How many lines were left out, if this one may be logged.
    fn pass(&mut self, now: Instant) -> Option<u64> {
        if self.quiet_until.is_some_and(|until| now < until) {
            self.suppressed += 1;
            return None;
        }
        self.quiet_until = Some(now + LOG_INTERVAL);
        Some(std::mem::take(&mut self.suppressed))
    }
}

/// A run of errors from the store.
#[derive(Default)]
pub(super) struct Outage {
    throttle: Throttle,
    on: bool,
    logged: bool,
}

impl Outage {
    pub(super) fn is_on(&self) -> bool {
        self.on
    }

    pub(super) fn note(&mut self, error: &Error, now: Instant) {
        self.on = true;
        let Some(suppressed) = self.throttle.pass(now) else { return };
        self.logged = true;
        let (kind, error) = (error.kind(), format!("{error:#}"));
        if matches!(kind, ErrorKind::Unavailable | ErrorKind::Conflict) {
            tracing::warn!(error, suppressed, "the database is unavailable; waiting for it");
        } else {
            tracing::error!(error, suppressed, "the database refused the relay; retrying");
        }
    }

    pub(super) fn end(&mut self) {
        self.on = false;
        if std::mem::take(&mut self.logged) {
            tracing::info!("the database is available again");
        }
    }
}

struct TopicMetrics {
    published: Counter,
    /// By [`FailureClass`].
    failed: [Counter; 3],
}

pub(super) struct Telemetry {
    name: String,
    topics: HashMap<String, TopicMetrics>,
    latency: Histogram,
    dead: Throttle,
    failed: Throttle,
    unavailable: Throttle,
    paused: Throttle,
    resumed: Throttle,
    set_aside: Throttle,
}

impl Telemetry {
    pub(super) fn new(name: &str) -> Self {
        let [dead, failed, unavailable, paused, resumed, set_aside] = Default::default();
        let latency = histogram!("outbox_publish_latency_seconds", "outbox" => label(name));
        let (name, topics) = (label(name), HashMap::default());
        Self { name, topics, latency, dead, failed, unavailable, paused, resumed, set_aside }
    }

    fn metrics_of(&mut self, event: Option<&Event>) -> &TopicMetrics {
        let labelled = |topic: &&str| self.topics.len() < LABELLED_TOPICS || self.topics.contains_key(*topic);
        let topic = event.map(Event::topic).filter(labelled).unwrap_or(OTHER_TOPICS);
        if !self.topics.contains_key(topic) {
            let labels = [("outbox", self.name.clone()), ("topic", label(topic))];
            let failed =
                [FailureClass::Rejected, FailureClass::Failed, FailureClass::Unavailable].map(|class| {
                    counter!(
                        "outbox_failed_total",
                        &[&labels[..], &[("class", class.as_str().to_owned())]].concat()
                    )
                });
            let published = counter!("outbox_published_total", &labels);
            self.topics.insert(topic.to_owned(), TopicMetrics { published, failed });
        }
        &self.topics[topic]
    }

    pub(super) fn published(&mut self, event: Option<&Event>, age: Duration) {
        self.metrics_of(event).published.increment(1);
        self.latency.record(age);
    }

    pub(super) fn failed(&mut self, event: Option<&Event>, error: &PublishError, dead: bool, now: Instant) {
        self.metrics_of(event).failed[error.class() as usize].increment(1);
        let (topic, event_id) = (event.map(Event::topic), event.map(Event::id));
        if dead {
            if let Some(suppressed) = self.dead.pass(now) {
                tracing::error!(topic, event_id, %error, suppressed, "a message is dead; retry or discard it");
            }
        } else if error.class() == FailureClass::Unavailable {
            if let Some(suppressed) = self.unavailable.pass(now) {
                tracing::warn!(topic, %error, suppressed, "the broker is unavailable; waiting for it");
            }
        } else if let Some(suppressed) = self.failed.pass(now) {
            tracing::warn!(topic, event_id, %error, suppressed, "a publish failed; it will be retried");
        }
    }

    pub(super) fn set_aside(&mut self, error: &Error, now: Instant) {
        if let Some(suppressed) = self.set_aside.pass(now) {
            let error = format!("{error:#}");
            tracing::warn!(error, suppressed, "a row cannot be written; it is retried, and other keys go on");
        }
    }

    pub(super) fn paused(&mut self, topic: &str, now: Instant) {
        if let Some(suppressed) = self.paused.pass(now) {
            tracing::warn!(
                topic,
                suppressed,
                "the topic is unavailable; probing it until the broker answers"
            );
        }
    }

    pub(super) fn resumed(&mut self, topic: &str, now: Instant) {
        if let Some(suppressed) = self.resumed.pass(now) {
            tracing::info!(topic, suppressed, "the topic is available again");
        }
    }
}
