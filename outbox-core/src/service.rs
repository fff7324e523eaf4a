//! Runs a service's relays and consumers together.

use std::fmt;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::task::{JoinError, JoinSet};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::testing::{BeforeCommit, Probe};
use crate::{Consumer, Error, ErrorKind, Inbox, Relay, Result};

/// How long the relays go on after the consumers, if they have anything to send.
const LAST_SENDS: Duration = Duration::from_secs(2);

type Start =
    Box<dyn FnOnce(CancellationToken, Option<BeforeCommit>) -> BoxFuture<'static, Result<()>> + Send>;

/// A service's relays and consumers, which start and stop together.
///
/// The consumers stop first, so that the relays can still send what their last handlers enqueue. If any of them fails, all
/// stop, and its error is the result.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::memory::{MemoryBroker, MemoryInbox, MemoryStore, MemoryTransaction};
/// use txoutbox::{Event, Relay, Service};
///
/// # async fn ship(_: &mut MemoryTransaction<()>, _: Event) -> txoutbox::Result<()> { Ok(()) }
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> txoutbox::Result<()> {
/// # let (store, inbox, broker) = (MemoryStore::new(), MemoryInbox::new(), MemoryBroker::new());
/// # let http_server = async {};
/// let service = Service::new()
///     .relay(Relay::new(store, broker.clone()))
///     .consumer(inbox.consumer("shipping").from(broker.source()).on(ship));
/// // With no server, call `service.run()`.
/// service.run_until(http_server).await
/// # }
/// ```
#[derive(Default)]
#[must_use = "a service does nothing until it is run"]
pub struct Service {
    pub(crate) parts: Vec<(Probe, Start)>,
    pub(crate) before_commit: Option<BeforeCommit>,
}

impl Service {
    /// One with no parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a relay.
    pub fn relay(mut self, relay: Relay) -> Self {
        let probe = Probe::new(&relay.engine, None, false);
        self.parts.push((probe, Box::new(|stop, _| relay.run_until(stop.cancelled_owned()).boxed())));
        self
    }

    /// Adds a consumer.
    pub fn consumer<I: Inbox<Transaction: 'static> + 'static>(mut self, mut consumer: Consumer<I>) -> Self {
        let probe = consumer.probe();
        let start: Start = Box::new(|stop, before_commit| {
            consumer.before_commit = before_commit;
            consumer.run_until(stop.cancelled_owned()).boxed()
        });
        self.parts.push((probe, start));
        self
    }

    /// Runs until [SIGTERM or Ctrl-C](shutdown_signal).
    pub async fn run(self) -> Result<()> {
        self.run_until(shutdown_signal()).await
    }

    /// Runs until `shutdown` resolves. Pass your HTTP server's future, so that it stops first. Dropping the result is safe,
    /// and is like a crash.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        let [mut relays, mut consumers] = [(); 2].map(|()| Tasks::default());
        let mut finishes = Vec::new();
        for (probe, start) in self.parts {
            let tasks = if probe.received.is_some() { &mut consumers } else { &mut relays };
            tasks.running.spawn(start(tasks.stop.clone(), self.before_commit.clone()));
            finishes.extend(probe.received.is_none().then_some(probe.handle.finish));
        }
        let mut result = tokio::select! {
            biased;
            Some(ended) = relays.running.join_next() => outcome(ended),
            Some(ended) = consumers.running.join_next() => outcome(ended),
            () = shutdown => Ok(()),
        };
        consumers.stop.cancel();
        consumers.wait(&mut result).await;
        finishes.iter().for_each(|finish| finish.notify_one());
        let _ = timeout(LAST_SENDS, relays.wait(&mut result)).await;
        relays.stop.cancel();
        relays.wait(&mut result).await;
        result
    }
}

#[derive(Default)]
struct Tasks {
    running: JoinSet<Result<()>>,
    stop: CancellationToken,
}

impl Tasks {
    /// Waits for all of them, and keeps the first error.
    async fn wait(&mut self, result: &mut Result<()>) {
        while let Some(ended) = self.running.join_next().await {
            if result.is_ok() {
                *result = outcome(ended);
            }
        }
    }
}

fn outcome(ended: Result<Result<()>, JoinError>) -> Result<()> {
    ended
        .map_err(|cause| Error::new(ErrorKind::Other, "a relay or a consumer panicked").with_source(cause))?
}

/// Resolves at SIGTERM or Ctrl-C. It listens from the time that it is called, which must be inside a runtime.
pub fn shutdown_signal() -> impl Future<Output = ()> + Send + 'static {
    #[cfg(unix)]
    let signals = {
        use tokio::signal::unix::{SignalKind, signal};
        [signal(SignalKind::terminate()), signal(SignalKind::interrupt())]
    };
    #[cfg(windows)]
    let signals = [tokio::signal::windows::ctrl_c()];
    let heard = signals.map(|signal| {
        Box::pin(async {
            match signal {
                Ok(mut signal) => drop(signal.recv().await),
                // The signal then ends the process, which is safe.
                Err(_) => std::future::pending().await,
            }
        })
    });
    futures::future::select_all(heard).map(drop)
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.parts.iter().map(|(probe, _)| probe)).finish()
    }
}
