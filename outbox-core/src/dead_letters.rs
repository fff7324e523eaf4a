//! Copies of dead messages, on a topic of their own.

use std::fmt;

use async_trait::async_trait;
use sha2::{Digest, Sha256};

use crate::layer::CloudEvents;
use crate::publisher::{FailureClass, FailureKind, Topics};
use crate::{BoxError, DeathHook, Error, ErrorKind, Event, PublishError, Publisher, Result, printable};

const EVENT_TYPE: &str = "outbox.dead-letter";
const HEADER_PREFIX: &str = "outbox-dead-";

/// A [`DeathHook`] that publishes a copy of each dead message to a dead-letter topic.
///
/// The copy must never pass for its original. So it has an id of its own and the type `outbox.dead-letter`, and the
/// original's are in the headers `outbox-dead-id` and `outbox-dead-type`, beside `outbox-dead-topic` and
/// `outbox-dead-error`. A relay or a consumer refuses to start if the copy would go to the
/// [endpoint](Publisher::endpoints) of other messages.
///
/// If the copy is rejected too, or the message cannot be read, one with only those headers and `outbox-dead-stripped`
/// goes instead. No copy is made of a copy.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use std::time::SystemTime;
/// use txoutbox::memory::{MemoryPublisher, MemoryStore};
/// use txoutbox::{DeadLetters, Message, Relay};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let (store, broker) = (MemoryStore::new(), MemoryPublisher::new());
/// store.enqueue(Message::new("quotes", "stale").expires_at(SystemTime::UNIX_EPOCH))?;
/// let relay = Relay::new(store, broker.clone()).death_hook(DeadLetters::new(broker.clone(), "dead-letters"));
/// relay.drain().await?;
/// let letter = &broker.events()[0];
/// assert_eq!((letter.topic(), letter.header("outbox-dead-topic")), ("dead-letters", Some("quotes")));
/// # Ok(()) }
/// ```
pub struct DeadLetters<P> {
    publisher: P,
    topic: String,
}

impl<P: Publisher> DeadLetters<P> {
    /// To share the relay's publisher, put that in an `Arc`.
    pub fn new(publisher: P, topic: impl Into<String>) -> Self {
        Self { publisher, topic: topic.into() }
    }

    /// Makes `copy` the dead letter of `original`.
    fn labelled(&self, copy: Event, original: &Event, error: &PublishError) -> Event {
        let reason = error.to_string();
        let labels = [
            ("id", Some(original.id())),
            ("type", original.event_type()),
            ("topic", Some(original.topic())),
            ("consumer", error.consumer.as_deref()),
            ("error", Some(&reason)),
        ];
        let mut letter =
            copy.with_id(letter_id(original, error)).with_topic(&self.topic).with_event_type(EVENT_TYPE);
        for (name, value) in labels {
            if let Some(value) = value {
                letter = letter.with_header(format!("{HEADER_PREFIX}{name}"), printable(value).trim());
            }
        }
        letter
    }
}

pub(crate) fn is_dead_letter(event: &Event) -> bool {
    event.event_type() == Some(EVENT_TYPE)
}

/// The id is the same each time that one death is reported, so that a repeat can be dropped.
fn letter_id(original: &Event, error: &PublishError) -> String {
    let mut digest = Sha256::new();
    for part in
        [&original.deduplication_id(), error.consumer.as_deref().unwrap_or_default(), &error.to_string()]
    {
        digest.update(part);
        digest.update([0]);
    }
    let mut bytes = [0; 16];
    bytes.copy_from_slice(&digest.finalize()[..16]);
    uuid::Builder::from_custom_bytes(bytes).into_uuid().to_string()
}

/// Renames the headers that would give the copy its original's identity, partition or expiry.
fn with_identity_set_aside(original: &Event) -> Event {
    let steering = [Event::PARTITION_HEADER, Event::EXPIRY_HEADER];
    let is_structured = CloudEvents::is_structured(original);
    let headers = original.headers().iter().map(|(name, value)| {
        let is_the_originals = CloudEvents::is_attribute(name)
            || steering.iter().any(|ours| ours.eq_ignore_ascii_case(name))
            || is_structured && name.eq_ignore_ascii_case("content-type");
        let prefix = if is_the_originals { HEADER_PREFIX } else { "" };
        (format!("{prefix}{name}"), value.clone())
    });
    original.clone().with_headers(headers.collect())
}

#[async_trait]
impl<P: Publisher> DeathHook for DeadLetters<P> {
    async fn died(&self, event: Event, error: PublishError) -> Result<(), BoxError> {
        // Consumers that read their own or each other's dead letters would make copies of copies without end.
        if is_dead_letter(&event) {
            return Ok(());
        }
        let whole = (error.kind != FailureKind::Unreadable).then(|| with_identity_set_aside(&event));
        let stripped =
            Event::new("", "").with_payload("").with_header(format!("{HEADER_PREFIX}stripped"), "true");
        for copy in whole.into_iter().chain([stripped]) {
            match self.publisher.publish(&self.labelled(copy, &event, &error)).await {
                Err(refusal) if refusal.class() == FailureClass::Rejected => {}
                outcome => return Ok(outcome?),
            }
        }
        // Trying again would not help, and the dead row still has the message.
        tracing::error!(
            topic = self.topic,
            event_id = event.id(),
            "its dead letter is rejected, even when stripped"
        );
        Ok(())
    }

    fn check(&self, publisher: &dyn Publisher) -> Result<()> {
        let of_messages = publisher.endpoints(Topics::AllBut(&self.topic));
        let of_letters = self.publisher.endpoints(Topics::Only(&self.topic));
        if !of_letters.iter().any(|endpoint| of_messages.contains(endpoint)) {
            return Ok(());
        }
        let message = format!(
            "dead letters would go to the endpoint or inbox that gets the messages themselves, whatever their topic; \
             give the topic {:?} a route of its own, to another place",
            self.topic
        );
        Err(Error::new(ErrorKind::Config, message))
    }
}

impl<P> fmt::Debug for DeadLetters<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeadLetters").field("topic", &self.topic).finish_non_exhaustive()
    }
}
