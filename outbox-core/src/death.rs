//! Hearing of messages that die.

use std::fmt;

use async_trait::async_trait;

use crate::{BoxError, Event, PublishError, Publisher, Result};

/// Hears of each message that dies. A function or a closure
/// `async |event: Event, error: PublishError| -> Result<(), BoxError>` is one, and so is [`DeadLetters`](crate::DeadLetters).
///
/// The message is recorded as dead only once this has succeeded, so it hears of each at least once. If it fails or
/// takes over 30 s, the message is tried again, with no attempt counted.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use std::time::SystemTime;
/// use txoutbox::memory::{MemoryPublisher, MemoryStore};
/// use txoutbox::{Event, Message, PublishError, Relay};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let (store, (alarm, alarms)) = (MemoryStore::new(), std::sync::mpsc::channel());
/// store.enqueue(Message::new("quotes", "stale").expires_at(SystemTime::UNIX_EPOCH))?;
/// let hook = move |event: Event, error: PublishError| {
///     let sent = alarm.send((event.topic().to_owned(), error.is_expiry()));
///     async { Ok(sent?) }
/// };
/// Relay::new(store, MemoryPublisher::new()).death_hook(hook).drain().await?;
/// assert_eq!(alarms.try_recv()?, ("quotes".to_owned(), true));
/// # Ok(()) }
/// ```
#[async_trait]
pub trait DeathHook: Send + Sync {
    /// The event is as it is stored, before any layer. Of a row that cannot be read, it has only the id and the topic.
    async fn died(&self, event: Event, error: PublishError) -> Result<(), BoxError>;

    /// Fails if the hook must not be used where the messages themselves go to `publisher`. A relay or a consumer
    /// asks before it starts.
    fn check(&self, publisher: &dyn Publisher) -> Result<()> {
        let _ = publisher;
        Ok(())
    }
}

#[async_trait]
impl<F, Fut> DeathHook for F
where
    F: Fn(Event, PublishError) -> Fut + Send + Sync,
    Fut: Future<Output = Result<(), BoxError>> + Send,
{
    async fn died(&self, event: Event, error: PublishError) -> Result<(), BoxError> {
        self(event, error).await
    }
}

impl fmt::Debug for dyn DeathHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DeathHook")
    }
}
