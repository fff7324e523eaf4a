//! Metrics with bounded labels, and logs that do not flood.

use std::time::Duration;

use metrics::{Counter, Histogram, counter, histogram};
use tokio::time::Instant;

use super::hash_map::HashMap;
use super::parts::Engine;
use super::sink::Profile;
use crate::attempt::Diversion;
use crate::publisher::FailureClass;
use crate::{Error, ErrorKind, Event, PublishError};

/// Topics after this many share one label.
const LABELLED_TOPICS: usize = 100;
const OTHER_TOPICS: &str = "(other)";
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Lets one line through in each interval, and counts the rest.
#[derive(Debug, Default)]
pub(crate) struct Throttle {
    quiet_until: Option<Instant>,
    suppressed: u64,
}

impl Throttle {
    /// How many lines were left out, if this one may be logged.
    pub(crate) fn pass(&mut self, now: Instant) -> Option<u64> {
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
pub(crate) struct Outage {
    throttle: Throttle,
    on: bool,
    logged: bool,
}

impl Outage {
    pub(super) fn is_on(&self) -> bool {
        self.on
    }

    pub(crate) fn note(&mut self, error: &Error, now: Instant) {
        self.on = true;
        let Some(suppressed) = self.throttle.pass(now) else { return };
        self.logged = true;
        let kind = error.kind();
        let error = format!("{error:#}");
        if matches!(kind, ErrorKind::Unavailable | ErrorKind::Conflict) {
            tracing::warn!(error, suppressed, "the database is unavailable; waiting for it");
        } else {
            tracing::error!(error, suppressed, "the database refused a statement; retrying");
        }
    }

    pub(crate) fn end(&mut self) {
        self.on = false;
        if std::mem::take(&mut self.logged) {
            tracing::info!("the database is available again");
        }
    }
}

struct TopicMetrics {
    published: Counter,
    /// A counter for each [`FailureClass`].
    failed: [Counter; 3],
}

pub(super) struct Telemetry<'a> {
    engine: &'a Engine,
    destination: &'static str,
    send: &'static str,
    topics: HashMap<String, TopicMetrics>,
    latency: Histogram,
    unreported: Published,
    throttles: Throttles,
}

/// Some messages that have been published.
#[derive(Default)]
pub(super) struct Published {
    pub count: u64,
    pub latency_sum: Duration,
}

/// A throttle for each kind of line in the log.
#[derive(Default)]
struct Throttles {
    failed: Throttle,
    unavailable: Throttle,
    paused: Throttle,
    resumed: Throttle,
    set_aside: Throttle,
}

impl<'a> Telemetry<'a> {
    pub(super) fn new(engine: &'a Engine, profile: &Profile) -> Self {
        Self {
            engine,
            destination: profile.destination,
            send: profile.send,
            topics: HashMap::default(),
            latency: histogram!("outbox_publish_latency_seconds", engine.labels([])),
            unreported: Published::default(),
            throttles: Throttles::default(),
        }
    }

    fn has_a_label_for(&self, topic: &str) -> bool {
        let Some(group) = &self.engine.group else { return self.topics.len() < LABELLED_TOPICS };
        let labelled = &mut *group.labelled_topics.lock();
        labelled.contains(topic) || labelled.len() < LABELLED_TOPICS && labelled.insert(topic.to_owned())
    }

    fn metrics_of(&mut self, event: &Event) -> &TopicMetrics {
        let labelled = |topic: &&str| self.topics.contains_key(*topic) || self.has_a_label_for(topic);
        let topic = Some(event.topic()).filter(labelled).unwrap_or(OTHER_TOPICS);
        if !self.topics.contains_key(topic) {
            let failed =
                [FailureClass::Rejected, FailureClass::Failed, FailureClass::Unavailable].map(|class| {
                    counter!(
                        "outbox_failed_total",
                        self.engine.labels([("topic", topic), ("class", class.as_str())])
                    )
                });
            let published = counter!("outbox_published_total", self.engine.labels([("topic", topic)]));
            self.topics.insert(topic.to_owned(), TopicMetrics { published, failed });
        }
        &self.topics[topic]
    }

    pub(super) fn published(&mut self, event: &Event, diversion: Option<Diversion>, age: Duration) {
        if let Some(diversion) = diversion {
            tracing::debug!(
                topic = event.topic(),
                event_id = event.id(),
                ?diversion,
                "a layer has diverted an event"
            );
        }
        self.metrics_of(event).published.increment(1);
        self.latency.record(age);
        self.unreported.count += 1;
        self.unreported.latency_sum = self.unreported.latency_sum.saturating_add(age);
    }

    pub(super) fn take_unreported(&mut self) -> Published {
        std::mem::take(&mut self.unreported)
    }

    pub(super) fn failed(&mut self, event: &Event, error: &PublishError, dead: bool, now: Instant) {
        self.metrics_of(event).failed[error.class() as usize].increment(1);
        let topic = event.topic();
        let event_id = event.id();
        if dead {
            tracing::error!(topic, event_id, %error, "a message is dead; retry or discard it");
        } else if error.is_outage() {
            if let Some(suppressed) = self.throttles.unavailable.pass(now) {
                tracing::warn!(topic, %error, suppressed, "{} is unavailable; waiting for it", self.destination);
            }
        } else if let Some(suppressed) = self.throttles.failed.pass(now) {
            tracing::warn!(topic, event_id, %error, suppressed, "a {} failed; it will be retried", self.send);
        }
    }

    pub(super) fn set_aside(&mut self, error: &Error, now: Instant) {
        if let Some(suppressed) = self.throttles.set_aside.pass(now) {
            let error = format!("{error:#}");
            tracing::warn!(error, suppressed, "a row cannot be written; it is retried, and other keys go on");
        }
    }

    pub(super) fn paused(&mut self, topic: &str, now: Instant) {
        if let Some(suppressed) = self.throttles.paused.pass(now) {
            tracing::warn!(
                topic,
                suppressed,
                "the topic is unavailable; probing it until {} answers",
                self.destination
            );
        }
    }

    pub(super) fn resumed(&mut self, topic: &str, now: Instant) {
        if let Some(suppressed) = self.throttles.resumed.pass(now) {
            tracing::info!(topic, suppressed, "the topic is available again");
        }
    }
}
