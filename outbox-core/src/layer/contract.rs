use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;

use crate::attempt::Diversion;
use crate::{Event, PublishError};

/// A step before a [publisher](super::Layered) or a [handler](crate::Consumer::layer). A function or a closure
/// `async |event: Event| -> Result<Option<Event>, PublishError>` is one.
///
/// It runs again at each try, and for many events at once.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::{Event, Layer, PublishError, async_trait};
///
/// struct Prefix(&'static str);
///
/// #[async_trait]
/// impl Layer for Prefix {
///     async fn apply(&self, event: Event) -> Result<Option<Event>, PublishError> {
///         let topic = format!("{}.{}", self.0, event.topic());
///         Ok(Some(event.with_topic(topic)))
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// let event = Prefix("staging").apply(Event::new("1", "orders")).await?;
/// assert_eq!(event, Some(Event::new("1", "staging.orders")));
/// # Ok(()) }
/// ```
#[async_trait]
pub trait Layer: Send + Sync {
    /// Returns the event to pass on, with the same id, or `None` to count it as done. An error is judged as a
    /// publisher's: say [`unavailable`](PublishError::unavailable) when a service that it needs is down.
    async fn apply(&self, event: Event) -> Result<Option<Event>, PublishError>;
}

#[async_trait]
impl<F, Fut> Layer for F
where
    F: Fn(Event) -> Fut + Send + Sync,
    Fut: Future<Output = Result<Option<Event>, PublishError>> + Send,
{
    async fn apply(&self, event: Event) -> Result<Option<Event>, PublishError> {
        self(event).await
    }
}

/// A layer that sends [`Event::enqueued_at`] in the header [`Event::TIME_HEADER`].
pub async fn time_header(event: Event) -> Result<Option<Event>, PublishError> {
    Ok(Some(match event.enqueued_at() {
        Some(time) => event.with_header(Event::TIME_HEADER, crate::time::write(time)),
        None => event,
    }))
}

/// Layers that run one after the other.
#[derive(Clone, Default)]
pub(crate) struct Layers(Vec<Arc<dyn Layer>>);

impl Layers {
    pub(crate) fn push(&mut self, layer: impl Layer + 'static) {
        self.0.push(Arc::new(layer));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) async fn apply(&self, original: &Event) -> Result<Option<Event>, PublishError> {
        let mut event = original.clone();
        for layer in &self.0 {
            let applied = AssertUnwindSafe(layer.apply(event)).catch_unwind().await;
            match applied.unwrap_or_else(|_| Err(PublishError::failed("a layer panicked")))? {
                Some(next) if next.id() == original.id() => event = next.in_place_of(original),
                Some(_) => {
                    return Err(PublishError::failed(
                        "a layer changed the event id, by which repeats are known",
                    ));
                }
                None => {
                    original.set_diversion(Diversion::Dropped);
                    return Ok(None);
                }
            }
        }
        if event.topic() != original.topic() {
            original.set_diversion(Diversion::MovedTo(event.topic().to_owned()));
        }
        Ok(Some(event))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::attempt::Attempt;
    use crate::memory::MemoryPublisher;
    use crate::{Layered, Publisher, Router};

    #[tokio::test]
    async fn the_engine_learns_what_nested_layers_have_done() {
        let inner = Layered::new(MemoryPublisher::new())
            .layer(async |event: Event| Ok(Some(event).filter(|event| event.topic() != "eu.debug")));
        let outer = Layered::new(Router::new().route(["*"], inner)).layer(async |event: Event| {
            let topic = event.topic().replace("local.", "eu.");
            Ok(Some(Event::new(event.id(), topic)))
        });
        for (topic, diversion) in [
            ("orders", None),
            ("local.orders", Some(Diversion::MovedTo("eu.orders".to_owned()))),
            ("local.debug", Some(Diversion::Dropped)),
        ] {
            let event = Event::new("1", topic).in_attempt(Attempt::new(1, None));
            outer.publish(&event).await.unwrap();
            assert_eq!(event.take_diversion(), diversion);
        }
    }
}
