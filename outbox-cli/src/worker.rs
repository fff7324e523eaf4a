//! From settings to a relay or a consumer.

use std::sync::Arc;

use anyhow::Result;
use futures::future::BoxFuture;
use txoutbox::{
    Consumer, DeadLetters, Inbox, OnDead, OnGap, Publisher, Relay, RelayHandle, Source, Store, async_trait,
};

use crate::config::Settings;
use crate::error::usage;
use crate::values::{self, Retention};

/// A relay or a consumer whose settings are checked.
#[async_trait]
pub(crate) trait Worker: Send {
    fn handle(&self) -> RelayHandle;

    /// Runs until `stop` resolves, or with `until_empty` until it has no more to do.
    async fn run(self: Box<Self>, stop: BoxFuture<'_, ()>, until_empty: bool) -> txoutbox::Result<()>;
}

#[async_trait]
impl Worker for Relay {
    fn handle(&self) -> RelayHandle {
        Relay::handle(self)
    }

    async fn run(self: Box<Self>, stop: BoxFuture<'_, ()>, until_empty: bool) -> txoutbox::Result<()> {
        if until_empty { self.run_until_empty(stop).await.map(drop) } else { self.run_until(stop).await }
    }
}

#[async_trait]
impl<I: Inbox<Transaction: 'static> + 'static> Worker for Consumer<I> {
    fn handle(&self) -> RelayHandle {
        Consumer::handle(self)
    }

    async fn run(self: Box<Self>, stop: BoxFuture<'_, ()>, until_empty: bool) -> txoutbox::Result<()> {
        if until_empty { self.run_until_empty(stop).await.map(drop) } else { self.run_until(stop).await }
    }
}

/// Applies the settings that a relay and a consumer share. Their setters have the same names, and no common trait.
macro_rules! apply_shared_settings {
    ($worker:ident, $settings:ident, $publisher:ident) => {
        if let Some(topic) = $settings.publishing.dead_letter_topic.as_deref().map(str::trim) {
            txoutbox::limits::check_name("dead-letter topic", topic).map_err(usage)?;
            $worker = $worker.death_hook(DeadLetters::new($publisher, topic));
        }
        let delivery = &$settings.delivery;
        if let Some(lease) = delivery.lease {
            $worker = $worker.lease(lease.0);
        }
        if let Some(timeout) = delivery.publish_timeout {
            $worker = $worker.publish_timeout(timeout.0);
        }
        if let Some(attempts) = delivery.max_attempts {
            $worker = $worker.max_attempts(attempts);
        }
        if let Some(interval) = delivery.poll_interval {
            $worker = $worker.poll_interval(interval.0);
        }
        if let Some(rows) = delivery.window {
            $worker = $worker.window(rows);
        }
        if let Some(bytes) = delivery.window_bytes {
            $worker = $worker.window_bytes(bytes);
        }
        if let Some(grace) = delivery.shutdown_grace {
            $worker = $worker.shutdown_grace(grace.0);
        }
        if delivery.on_dead == Some(values::OnDead::Skip) {
            $worker = $worker.on_dead(OnDead::Skip);
        }
        $worker = $worker
            .backlog_metrics($settings.serving.listen.is_some())
            .inbox_retention($settings.cleanup.inbox_retention.and_then(Retention::finite))
            .version_retention($settings.cleanup.version_retention.and_then(Retention::finite));
    };
}

pub(crate) fn relay(
    settings: &Settings,
    store: Box<dyn Store>,
    publisher: Arc<dyn Publisher>,
) -> Result<Relay> {
    let mut relay = Relay::new(store, Arc::clone(&publisher)).name(settings.name());
    if let Some(retention) = settings.cleanup.retention {
        relay = relay.retention(retention.finite());
    }
    if let Some(wanted) = settings.capture.links {
        relay = relay.links(wanted);
    }
    if let Some(header) = &settings.publishing.outbox_header {
        relay = relay.outbox_header(header.trim());
    }
    apply_shared_settings!(relay, settings, publisher);
    relay.check().map_err(usage)?;
    Ok(relay)
}

/// Has a new consumer forward the events of `sources` to `publisher`.
pub(crate) fn consumer<I: Inbox<Transaction: 'static> + 'static>(
    consumer: Consumer<I>,
    settings: &Settings,
    sources: Vec<Box<dyn Source>>,
    publisher: Arc<dyn Publisher>,
) -> Result<Box<dyn Worker>> {
    let mut consumer = consumer.forward(Arc::clone(&publisher)).outbox_name(settings.name());
    for source in sources {
        consumer = consumer.from(source);
    }
    let receiving = &settings.receiving;
    if let Some(header) = &receiving.id_header {
        consumer = consumer.id_header(header.trim());
    }
    consumer = consumer.on_gap(match receiving.on_gap {
        Some(values::OnGap::Record) | None => OnGap::Record,
        Some(values::OnGap::Hold) => OnGap::Hold,
        Some(values::OnGap::Ignore) => OnGap::Ignore,
    });
    if let Some(grace) = receiving.gap_grace {
        consumer = consumer.gap_grace(grace.0);
    }
    if let Some(requests) = receiving.concurrency {
        consumer = consumer.concurrency(requests);
    }
    if let Some(events) = receiving.backlog {
        consumer = consumer.backlog(events);
    }
    if let Some(events) = receiving.hard_backlog {
        consumer = consumer.hard_backlog(events);
    }
    if let Some(bytes) = receiving.hard_backlog_bytes {
        consumer = consumer.hard_backlog_bytes(bytes);
    }
    apply_shared_settings!(consumer, settings, publisher);
    consumer.check().map_err(usage)?;
    Ok(Box::new(consumer))
}
