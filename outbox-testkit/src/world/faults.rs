//! The crashes and repeats that a seed chooses.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use txoutbox_core::Event;
use txoutbox_core::testing::BeforeCommit;

#[derive(Debug)]
pub(super) struct Faults {
    seed: u64,
    /// Each fault strikes an event once, so that the services come to rest.
    struck: Mutex<HashSet<(String, String)>>,
}

impl Faults {
    pub(super) fn new(seed: u64) -> Self {
        Self { seed, struck: Mutex::default() }
    }

    /// It chooses half of the events. Ids and payloads can differ from run to run, so they have no say.
    pub(super) fn strikes(&self, fault: &str, event: &Event) -> bool {
        let mut hasher = DefaultHasher::new();
        (self.seed, fault, event.topic(), event.event_type(), event.key()).hash(&mut hasher);
        hasher.finish().is_multiple_of(2)
            && self.struck.lock().insert((fault.to_owned(), event.id().to_owned()))
    }

    /// Stops a handler between its work and its commit, which is the worst time, and tells `crash`.
    pub(super) fn crashes_of(self: Arc<Self>, service: &str, crash: Arc<Notify>) -> BeforeCommit {
        let fault = format!("crash of {service}");
        Arc::new(move |event| {
            if !self.strikes(&fault, event) {
                return std::future::ready(()).boxed();
            }
            crash.notify_one();
            std::future::pending().boxed()
        })
    }
}
