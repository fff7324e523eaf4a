//! What the test kit needs of a [`Service`]'s insides. It is no API for applications.

use std::fmt;
use std::sync::Arc;

use futures::future::BoxFuture;

use crate::consumer::Received;
use crate::engine::Engine;
use crate::{Consumer, Event, Inbox, RelayHandle, Service, Store};

/// The error of an event that is being handed over.
pub const FOR_ANOTHER_PROCESS: &str = "it waits for a process that handles its type";

/// It is awaited for each event whose handler has succeeded, before their transaction commits.
pub type BeforeCommit = Arc<dyn Fn(&Event) -> BoxFuture<'static, ()> + Send + Sync>;

/// Reaches the rows of a relay or a consumer.
#[derive(Clone)]
pub struct Probe {
    pub store: Arc<dyn Store>,
    /// A relay has none.
    pub received: Option<Arc<dyn Received>>,
    pub has_sources: bool,
    pub handle: RelayHandle,
}

impl Probe {
    pub(crate) fn new(engine: &Engine, received: Option<Arc<dyn Received>>, has_sources: bool) -> Self {
        Self { store: Arc::clone(&engine.store), received, has_sources, handle: engine.handle.clone() }
    }

    /// The topics whose circuit breakers are open.
    pub fn broken_circuits(&self) -> Vec<String> {
        self.handle.broken_circuits.lock().clone()
    }
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.received {
            Some(received) => write!(f, "the consumer {:?}", received.consumer()),
            None => f.write_str("the relay"),
        }
    }
}

pub fn probes(service: &Service) -> Vec<Probe> {
    service.parts.iter().map(|(probe, _)| probe.clone()).collect()
}

pub fn before_commit(service: Service, hook: BeforeCommit) -> Service {
    Service { before_commit: Some(hook), ..service }
}

/// Makes every failure a death: an outage too, and an event that would be kept as skipped.
pub fn strict<I: Inbox>(consumer: Consumer<I>) -> Consumer<I> {
    let mut consumer = if consumer.keeps_unhandled() { consumer.reject_unhandled() } else { consumer };
    consumer.engine.options.retries = false;
    consumer
}
