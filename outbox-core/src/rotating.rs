//! Clients that follow their secrets.

use std::fmt;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::{FutureExt, StreamExt, stream};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::backoff::Backoff;
use crate::engine::Throttle;
use crate::publisher::{Durability, Limits, Outcomes, Topics};
use crate::{Event, PublishError, Publisher, printable};

/// While refusals go on, the readings that they cause grow this far apart. A new client needs time to connect.
const REFUSAL_BACKOFF: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(30) };
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(60);

/// Why a provider is asked for its secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reading {
    /// The regular look at the secret, for which a value from a cache will do.
    Routine,
    /// The last value may have been refused.
    AfterRefusal,
}

/// Something that is built from a secret, and built again when that changes. Cheap to clone.
///
/// Around a [`Publisher`] it is one too. Sends that have begun end on the client that they began on.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use std::time::Duration;
/// use txoutbox::memory::{MemoryPublisher, MemoryStore};
/// use txoutbox::{BoxError, Relay, Rotating};
///
/// # async fn token_from_the_vault() -> Result<String, BoxError> { Ok("token".into()) }
/// # async fn connect(_token: String) -> Result<MemoryPublisher, BoxError> { Ok(MemoryPublisher::new()) }
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let publisher = Rotating::new(Duration::from_secs(60), |_| token_from_the_vault(), connect).await?;
/// Relay::new(MemoryStore::new(), publisher).drain().await?;
/// # Ok(()) }
/// ```
pub struct Rotating<T> {
    current: watch::Receiver<Arc<T>>,
    refusals: Arc<Notify>,
}

impl<T: Send + Sync + 'static> Rotating<T> {
    /// Asks `provider` now, then at each `interval` and after a refusal, and calls `build` for each new answer.
    ///
    /// Only the first failure of either is returned. Later ones are logged, and the last good value stays, so
    /// keep secrets out of their text. Its task ends with the last clone.
    pub async fn new<S, E, P, B>(
        interval: Duration,
        provider: impl Fn(Reading) -> P + Send + Sync + 'static,
        build: impl Fn(S) -> B + Send + Sync + 'static,
    ) -> Result<Self, E>
    where
        S: Clone + PartialEq + Send + Sync + 'static,
        E: fmt::Display + Send + 'static,
        P: Future<Output = Result<S, E>> + Send,
        B: Future<Output = Result<T, E>> + Send,
    {
        let mut secret = provider(Reading::Routine).await?;
        let (sender, current) = watch::channel(Arc::new(build(secret.clone()).await?));
        let mut schedule =
            Schedule { interval, refusals: Arc::default(), in_a_row: 0, not_before: Instant::now() };
        let refusals = Arc::clone(&schedule.refusals);
        tokio::spawn(async move {
            let mut complaints = Throttle::default();
            let following = async {
                loop {
                    let reading = schedule.next().await;
                    let renewal = async {
                        let latest = provider(reading).await?;
                        if latest != secret {
                            sender.send_replace(Arc::new(build(latest.clone()).await?));
                            secret = latest;
                            tracing::info!("a secret has changed, and the new one is in use");
                        }
                        Ok::<_, E>(())
                    };
                    let error = match timeout(RENEWAL_TIMEOUT, renewal).await {
                        Ok(Ok(())) => continue,
                        Ok(Err(error)) => printable(&format!("{error:#}")),
                        Err(_) => format!("no answer came within {RENEWAL_TIMEOUT:?}"),
                    };
                    if complaints.pass(Instant::now()).is_some() {
                        tracing::error!(error, "cannot renew a secret; the last one stays in use");
                    }
                }
            };
            tokio::select! { () = sender.closed() => {}, () = following => {} }
        });
        Ok(Self { current, refusals })
    }

    /// What was built from the latest good secret.
    pub fn current(&self) -> Arc<T> {
        Arc::clone(&self.current.borrow())
    }

    /// Has the provider asked again soon. Call it as often as you like.
    pub fn refused(&self) {
        self.refusals.notify_one();
    }

    /// Resolves when something newer than what is current at this call has been built.
    pub fn changed(&self) -> impl Future<Output = ()> + Send + use<T> {
        let mut current = self.current.clone();
        current.mark_unchanged();
        async move {
            if current.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    fn note<O>(&self, outcome: &Result<O, PublishError>) {
        // Some clients report a refused login as no more than a timeout.
        if outcome.as_ref().is_err_and(|error| error.has_refused_credentials() || error.is_outage()) {
            self.refused();
        }
    }
}

struct Schedule {
    interval: Duration,
    refusals: Arc<Notify>,
    in_a_row: u32,
    not_before: Instant,
}

impl Schedule {
    async fn next(&mut self) -> Reading {
        let refusal = sleep_until(self.not_before).then(|()| self.refusals.notified());
        tokio::select! {
            biased;
            () = refusal => {}
            () = sleep(self.interval.max(Duration::from_millis(10))) => return Reading::Routine,
        }
        let now = Instant::now();
        self.in_a_row = if now > self.not_before + REFUSAL_BACKOFF.longest { 0 } else { self.in_a_row };
        self.not_before = now + REFUSAL_BACKOFF.after(self.in_a_row);
        self.in_a_row = self.in_a_row.saturating_add(1);
        Reading::AfterRefusal
    }
}

#[async_trait]
impl<P: Publisher + 'static> Publisher for Rotating<P> {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        self.current().publish(event).inspect(|outcome| self.note(outcome)).await
    }

    /// The outcomes borrow from the client, so a future owns that and passes them on.
    fn publish_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        let publisher = self.current();
        let (sender, outcomes) = futures::channel::mpsc::unbounded();
        let sending = async move {
            let pass_on = |outcome| {
                let _ = sender.unbounded_send(outcome);
                ready(())
            };
            publisher.publish_batch(events).for_each(pass_on).await;
            None
        };
        let outcomes = stream::select(outcomes, sending.into_stream().filter_map(ready));
        outcomes.inspect(|(_, outcome)| self.note(outcome)).boxed()
    }

    fn limits(&self, topic: &str) -> Limits {
        self.current().limits(topic)
    }

    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        self.current().publish_run(events).inspect(|outcome| self.note(outcome)).await
    }

    fn endpoints(&self, topics: Topics<'_>) -> Vec<String> {
        self.current().endpoints(topics)
    }

    async fn ping(&self) -> Option<Result<(), PublishError>> {
        self.current().ping().await
    }

    async fn durability(&self, topic: &str) -> Option<Result<Durability, PublishError>> {
        self.current().durability(topic).await
    }
}

impl<T> Clone for Rotating<T> {
    fn clone(&self) -> Self {
        Self { current: self.current.clone(), refusals: Arc::clone(&self.refusals) }
    }
}

impl<T> fmt::Debug for Rotating<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rotating").finish_non_exhaustive()
    }
}
