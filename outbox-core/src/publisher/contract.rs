use std::panic::AssertUnwindSafe;

use async_trait::async_trait;
use auto_impl::auto_impl;
use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{FutureExt, StreamExt};

use super::{Limits, PublishError};
use crate::Event;

/// The outcomes of a batch as they arrive, each with its event's position in the batch.
pub type Outcomes<'a> = BoxStream<'a, (usize, Result<(), PublishError>)>;

/// Sends events to a broker. Only [`publish`](Self::publish) is required.
///
/// Order, retries and timeouts are the relay's business. It never has two calls for one key in flight,
/// and a batch has one message of each key, so a publisher may send a batch in any order. It drops a
/// future that takes too long, and treats the outcome as unknown.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use tokio::sync::mpsc;
/// use txoutbox::memory::MemoryStore;
/// use txoutbox::{Event, Message, PublishError, Publisher, Relay, async_trait};
///
/// struct Channel(mpsc::Sender<Event>);
///
/// #[async_trait]
/// impl Publisher for Channel {
///     async fn publish(&self, event: &Event) -> Result<(), PublishError> {
///         self.0.send(event.clone()).await.map_err(|_| PublishError::unavailable("nothing receives"))
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let (store, (sender, mut receiver)) = (MemoryStore::new(), mpsc::channel(10));
/// store.enqueue(Message::new("orders", "paid"))?;
/// Relay::new(store, Channel(sender)).drain().await?;
/// assert_eq!(receiver.try_recv()?.topic(), "orders");
/// # Ok(()) }
/// ```
#[async_trait]
#[auto_impl(Arc, Box)]
pub trait Publisher: Send + Sync {
    /// Returns `Ok` only once the broker has durably acknowledged the event.
    async fn publish(&self, event: &Event) -> Result<(), PublishError>;

    /// Sends many events, and reports each outcome once, as it arrives. By default it calls
    /// [`publish`](Self::publish) for all of them at once.
    ///
    /// A failure that a whole batch, channel or connection shares is
    /// [`Unavailable`](super::FailureClass::Unavailable) until one message reproduces it alone.
    fn publish_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        let sends = events.into_iter().enumerate().map(|(position, event)| async move {
            let sent = AssertUnwindSafe(self.publish(&event)).catch_unwind().await;
            (position, sent.unwrap_or_else(|_| Err(PublishError::failed("the publisher panicked"))))
        });
        sends.collect::<FuturesUnordered<_>>().boxed()
    }

    /// How much of `topic` it takes at once. A publisher that bounds its concurrency says so here, or messages
    /// would time out in its queue.
    fn limits(&self, topic: &str) -> Limits {
        let _ = topic;
        Limits::default()
    }

    /// Sends the next events of one busy key, all on one topic. **Whatever happens, even after this
    /// future is dropped, consumers must see none of them without all those before it.**
    ///
    /// It returns how many are durably acknowledged, which is at least one, or why the first is not.
    /// The relay offers the rest again.
    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        let Some(first) = events.first() else { return Ok(0) };
        self.publish(first).await.map(|()| 1)
    }

    /// Names the places that `topics` go to, if those take every topic alike, as a webhook's URL or an inbox does.
    /// Dead letters must go somewhere else. The names are only compared, and never shown.
    fn endpoints(&self, topics: Topics<'_>) -> Vec<String> {
        let _ = topics;
        Vec::new()
    }

    /// Checks that the broker answers, without publishing. `None` means that there is no way to tell.
    async fn ping(&self) -> Option<Result<(), PublishError>> {
        None
    }

    /// What the broker's settings make of an acknowledgement for `topic`. `None` means that there is no way to tell.
    async fn durability(&self, topic: &str) -> Option<Result<Durability, PublishError>> {
        let _ = topic;
        None
    }
}

/// Which topics a question is about.
#[derive(Clone, Copy, Debug)]
pub enum Topics<'a> {
    /// This one.
    Only(&'a str),
    /// Every other.
    AllBut(&'a str),
}

/// Sends as one batch those that are an event. The others have their outcome already.
pub(crate) fn publish_the_ready(
    publisher: &dyn Publisher,
    candidates: Vec<(usize, Result<Option<Event>, PublishError>)>,
) -> Outcomes<'_> {
    let mut known = Vec::new();
    let mut positions = Vec::new();
    let mut events = Vec::new();
    for (position, candidate) in candidates {
        match candidate {
            Ok(Some(event)) => {
                positions.push(position);
                events.push(event);
            }
            outcome => known.push((position, outcome.map(drop))),
        }
    }
    let sent = if events.is_empty() { stream::empty().boxed() } else { publisher.publish_batch(events) };
    let sent = sent.flat_map(move |(place, outcome)| {
        stream::iter(positions.get(place).map(|&position| (position, outcome)))
    });
    stream::iter(known).chain(sent).boxed()
}

/// How well a broker keeps what it has acknowledged. A text names the setting, and its fix.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    /// An acknowledged message outlasts the loss of a node.
    Safe,
    /// A crash or a failover can lose it.
    AtRisk(String),
    /// The publisher takes no acknowledgement, so messages fail or wait.
    Refused(String),
}
