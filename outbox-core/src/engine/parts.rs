//! What an engine is made of.

use std::sync::Arc;

use metrics::Label;
use parking_lot::Mutex;

use super::group::Group;
use super::handle::RelayHandle;
use super::options::Options;
use super::role::Duty;
use crate::{Store, printable};

const LONGEST_HOST_NAME: usize = 60;

pub(crate) struct Engine {
    pub store: Arc<dyn Store>,
    pub options: Options,
    pub handle: RelayHandle,
    /// The name of its lease.
    pub id: String,
    /// Whose rows these are, for metrics, logs and death hooks.
    pub consumer: Option<Arc<str>>,
    pub duty: Arc<Mutex<Duty>>,
    /// The engines with which it shares memory and metrics.
    pub group: Option<Arc<Group>>,
}

impl Engine {
    pub(crate) fn new(store: Arc<dyn Store>, consumer: Option<Arc<str>>) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| noun(consumer.is_some()).into());
        let host: String = host.chars().take(LONGEST_HOST_NAME).collect();
        let id = format!("{host}-{}-{:08x}", std::process::id(), fastrand::u32(..));
        Self {
            store,
            options: Options::default(),
            handle: RelayHandle::new(),
            id,
            consumer,
            duty: Arc::default(),
            group: None,
        }
    }

    /// What the log calls it.
    pub(crate) fn noun(&self) -> &'static str {
        noun(self.consumer.is_some())
    }

    /// The labels of one of its metrics.
    pub(crate) fn labels<const N: usize>(&self, more: [(&'static str, &str); N]) -> Vec<Label> {
        let outbox = self.group.as_ref().map_or(&self.options.name, |group| &group.name);
        let consumer = self.consumer.as_deref().map(|name| ("consumer", name));
        labels([("outbox", &**outbox)].into_iter().chain(consumer).chain(more))
    }

    pub(crate) fn span(&self) -> tracing::Span {
        match self.consumer.as_deref() {
            Some(consumer) => tracing::info_span!("consumer", outbox = ?self.options.name, consumer),
            None => tracing::info_span!("relay", outbox = ?self.options.name),
        }
    }
}

fn noun(is_consumer: bool) -> &'static str {
    if is_consumer { "consumer" } else { "relay" }
}

/// The Prometheus exporter takes two backslashes for an escaped one, so each is doubled here. Otherwise
/// two topics could give one series twice, which fails the whole scrape.
pub(crate) fn labels<'a>(pairs: impl IntoIterator<Item = (&'static str, &'a str)>) -> Vec<Label> {
    pairs.into_iter().map(|(name, value)| Label::new(name, printable(value).replace('\\', r"\\"))).collect()
}
