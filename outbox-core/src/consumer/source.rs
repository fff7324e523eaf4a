use async_trait::async_trait;
use auto_impl::auto_impl;

use super::{Batch, Streams, Subscription};
use crate::{Error, ErrorKind, Result};

/// Takes messages from a broker. Only [`receive`](Self::receive), [`acknowledge`](Self::acknowledge) and
/// [`close`](Self::close) are required.
///
/// The consumer receives a batch, stores it, acknowledges it, and only then receives again. Order and
/// duplicates rest on one rule: **never yield a message while an earlier one of its key is neither
/// acknowledged nor ahead of it in this batch.** Yielding a message again is always safe.
///
/// After an error the source goes on from what is acknowledged. Its futures are dropped only before `close`.
///
/// For a broker that keeps a log, implement [`Streams`] too, and the consumer keeps the positions.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use std::collections::VecDeque;
/// use std::time::Duration;
/// use txoutbox::consumer::{Batch, Subscription};
/// # use txoutbox::memory::{MemoryInbox, MemoryTransaction};
/// use txoutbox::{Event, Source, async_trait};
///
/// struct Queue(VecDeque<Event>);
///
/// #[async_trait]
/// impl Source for Queue {
///     async fn receive(&mut self, _: &Subscription) -> txoutbox::Result<Batch> {
///         let mut batch = Batch::new();
///         match self.0.front() {
///             Some(event) => batch.push("the queue", event.clone()),
///             None => tokio::time::sleep(Duration::from_millis(100)).await,
///         }
///         Ok(batch)
///     }
///
///     /// Only now does the message leave the queue.
///     async fn acknowledge(&mut self) -> txoutbox::Result<()> {
///         self.0.pop_front();
///         Ok(())
///     }
///
///     async fn close(&mut self) {}
///
///     async fn is_drained(&mut self, _: &Subscription) -> txoutbox::Result<bool> {
///         Ok(self.0.is_empty())
///     }
/// }
/// # async fn count(total: &mut MemoryTransaction<u32>, _: Event) -> txoutbox::Result<()> {
/// #     **total += 1;
/// #     Ok(())
/// # }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let (queue, inbox) = (Queue(["1", "2"].map(|id| Event::new(id, "orders")).into()), MemoryInbox::new());
/// inbox.consumer("counting").from(queue).on(count).drain().await?;
/// assert_eq!(inbox.state().await, 2);
/// # Ok(()) }
/// ```
#[async_trait]
#[auto_impl(Box)]
pub trait Source: Send {
    /// The next messages, in the broker's order. It connects if it must, returns as soon as it has any,
    /// and returns none after about a second. For a queue, none means that it is empty.
    ///
    /// An error of kind [`Config`](ErrorKind::Config) before the first success ends the consumer, and so does one of
    /// kind [`Schema`](ErrorKind::Schema) at any time. Any other is an outage. To have [`Health`](crate::Health) tell
    /// of a refused login, make its source a [`PublishError`](crate::PublishError::with_refused_credentials) that says so.
    async fn receive(&mut self, subscription: &Subscription) -> Result<Batch>;

    /// Tells the broker that the last batch is stored.
    async fn acknowledge(&mut self) -> Result<()>;

    /// Leaves, so that another process gets what is not acknowledged. A later `receive` joins again.
    async fn close(&mut self);

    /// Keeps the source's place while the consumer cannot take more. It is called about once a second,
    /// and should be quick.
    async fn keep_alive(&mut self) {}

    /// The topics of which it gets every event. An event waits for its key's earlier ones on these, and it is a gap if
    /// one does not come. Between dots, `*` stands for any one part, and a last `>` for one or more; see
    /// [`exact_topics`]. The consumer learns any other topic when an event of it comes.
    fn topics(&self) -> Vec<String> {
        Vec::new()
    }

    /// With these, the consumer says which streams `receive` reads, and from where.
    fn streams(&mut self) -> Option<&mut dyn Streams> {
        None
    }

    /// Whether only one of a consumer's processes should receive. Handlers still run in all of them. A source that has
    /// [`streams`](Self::streams) needs no more than that.
    fn is_exclusive(&self) -> bool {
        false
    }

    /// Whether the broker has nothing more for now. Only
    /// [`run_until_empty`](crate::Consumer::run_until_empty) asks, and also where another process receives. The consumer
    /// knows this of the logs among its [`streams`](Self::streams), so the answer is about the rest.
    async fn is_drained(&mut self, subscription: &Subscription) -> Result<bool> {
        let _ = subscription;
        Err(Error::new(ErrorKind::Config, "this source cannot tell when it is empty"))
    }
}

/// The [`Source::topics`] for names that have no wildcards. It leaves out a name that would be read as having one.
pub fn exact_topics(names: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    let is_exact = |name: &String| !name.split('.').any(|part| matches!(part, "*" | ">"));
    names.into_iter().map(Into::into).filter(is_exact).collect()
}
