use std::fmt;

use async_trait::async_trait;
use auto_impl::auto_impl;
use futures::future::BoxFuture;

use super::Transactions;
use crate::{BoxError, Error, ErrorKind, Result, limits};

/// Remembers which events a consumer has applied, in the transaction that applies them.
///
/// Consumers call [`once`](Self::once). Adapters implement [`begin`](Self::begin) and
/// [`commit`](Self::commit).
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::memory::MemoryInbox;
/// use txoutbox::{BoxError, Inbox};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let inbox = MemoryInbox::<u32>::new();
/// for is_first_delivery in [true, false] {
///     let outcome = inbox.once("billing", "event-1", async |balance| {
///         **balance += 5;
///         Ok::<_, BoxError>(())
///     });
///     assert_eq!(outcome.await?.is_applied(), is_first_delivery);
/// }
/// assert_eq!(inbox.state().await, 5);
/// # Ok(()) }
/// ```
#[async_trait]
#[auto_impl(Arc, Box)]
pub trait Inbox: Send + Sync {
    /// The transaction that a handler works in. **Dropping it rolls it back.**
    type Transaction: Send;

    /// Begins a transaction and inserts the marker in it, or returns `None` if the event was applied
    /// before or fails the version gate. If another transaction has the same marker, it waits to see
    /// whether that one commits.
    async fn begin(&self, marker: &Marker<'_>) -> Result<Option<Self::Transaction>>;

    /// Commits, and fails unless the marker is committed too.
    async fn commit(&self, transaction: Self::Transaction) -> Result<()>;

    /// Rolls back after a handler has failed with `cause`, and says whose fault that was:
    /// [`Unavailable`](ErrorKind::Unavailable) or [`Conflict`](ErrorKind::Conflict) if it was the
    /// database's, and otherwise [`Handler`](ErrorKind::Handler), or [`InvalidInput`](ErrorKind::InvalidInput)
    /// if the transaction had ended already.
    fn roll_back<'a>(
        &'a self,
        transaction: Self::Transaction,
        cause: &'a BoxError,
    ) -> BoxFuture<'a, ErrorKind> {
        let _ = (transaction, cause);
        Box::pin(std::future::ready(ErrorKind::Handler))
    }

    /// With these, a [`Consumer`](crate::Consumer) has batches and isolation levels. Without, it runs one event in each
    /// transaction, and refuses those settings.
    fn transactions(&self) -> Option<&dyn Transactions<Self::Transaction>> {
        None
    }

    /// Runs `handler` in a transaction, unless `consumer` has already applied this event.
    ///
    /// Acknowledge the broker's message after either [`Outcome`]. After an error, a panic or a
    /// cancellation, let the message come again: the work and the marker stand or fall together.
    ///
    /// A handler's error has the kind [`Handler`](ErrorKind::Handler), unless the database was at fault:
    /// then it is [`Unavailable`](ErrorKind::Unavailable) or [`Conflict`](ErrorKind::Conflict).
    ///
    /// In code that is generic over the inbox, call it on an `Arc<I>` to get a future that is `Send`.
    #[auto_impl(keep_default_for(Arc, Box))]
    fn once<T, E: Into<BoxError>>(
        &self,
        consumer: &str,
        event_id: &str,
        handler: impl AsyncFnOnce(&mut Self::Transaction) -> Result<T, E>,
    ) -> impl Future<Output = Result<Outcome<T>>>
    where
        Self: Sized,
    {
        async move { apply(self, Marker::new(consumer, event_id), handler).await }
    }

    /// Like [`once`](Self::once), and also skips the event unless `version` is above the last that
    /// this consumer applied for `key`.
    #[auto_impl(keep_default_for(Arc, Box))]
    fn once_if_newer<T, E: Into<BoxError>>(
        &self,
        consumer: &str,
        event_id: &str,
        key: &str,
        version: i64,
        handler: impl AsyncFnOnce(&mut Self::Transaction) -> Result<T, E>,
    ) -> impl Future<Output = Result<Outcome<T>>>
    where
        Self: Sized,
    {
        async move { apply(self, Marker { consumer, event_id, gate: Some((key, version)) }, handler).await }
    }
}

async fn apply<I: Inbox, T, E: Into<BoxError>>(
    inbox: &I,
    marker: Marker<'_>,
    handler: impl AsyncFnOnce(&mut I::Transaction) -> Result<T, E>,
) -> Result<Outcome<T>> {
    marker.check().map_err(Error::invalid)?;
    let Some(mut transaction) = inbox.begin(&marker).await? else {
        metrics::counter!("outbox_inbox_duplicates_total").increment(1);
        return Ok(Outcome::Skipped);
    };
    let value = match handler(&mut transaction).await.map_err(Into::into) {
        Ok(value) => value,
        Err(cause) => {
            let kind = match inbox.roll_back(transaction, &cause).await {
                ErrorKind::InvalidInput => ErrorKind::Handler,
                kind => kind,
            };
            return Err(Error::new(kind, "the inbox handler failed").with_source(cause));
        }
    };
    inbox.commit(transaction).await?;
    Ok(Outcome::Applied(value))
}

/// The record that a consumer has applied an event. Its texts are compared as bytes.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Marker<'a> {
    /// Who applies the event.
    pub consumer: &'a str,
    /// Which event.
    pub event_id: &'a str,
    /// A key, and a version that must be above the last one recorded for this consumer and key.
    pub gate: Option<(&'a str, i64)>,
}

impl<'a> Marker<'a> {
    /// A marker with no version gate.
    pub fn new(consumer: &'a str, event_id: &'a str) -> Self {
        Self { consumer, event_id, gate: None }
    }

    fn check(&self) -> Result<(), String> {
        limits::check_name("consumer name", self.consumer)?;
        limits::check_name("event id", self.event_id)?;
        self.gate.map_or(Ok(()), |(key, _)| limits::check_text("key", key.as_bytes()))
    }
}

impl fmt::Debug for Marker<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Marker")
            .field("consumer", &self.consumer)
            .field("event_id", &self.event_id)
            .finish_non_exhaustive()
    }
}

/// What the inbox did with an event. There will be no third case: either way, acknowledge it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome<T> {
    /// The handler ran, returned this, and its work is committed.
    Applied(T),
    /// The event was a duplicate, or not newer. The handler did not run.
    Skipped,
}

impl<T> Outcome<T> {
    /// Whether the handler ran.
    pub fn is_applied(&self) -> bool {
        matches!(self, Self::Applied(_))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::memory::MemoryInbox;

    #[tokio::test]
    async fn a_consumer_that_is_generic_over_its_inbox_can_be_spawned() {
        async fn spawned<I: Inbox + 'static>(inbox: Arc<I>) -> Outcome<()> {
            let consumer = async move { inbox.once("c", "e", async |_| Ok::<_, BoxError>(())).await };
            tokio::spawn(consumer).await.unwrap().unwrap()
        }
        assert!(spawned(Arc::new(MemoryInbox::<()>::new())).await.is_applied());
    }
}
