use parking_lot::Mutex;
use std::sync::Arc;

use async_trait::async_trait;

use crate::{Event, PublishError, Publisher};

/// A publisher that keeps every event that it is given.
///
/// The example of [`Relay`](crate::Relay) uses one.
#[derive(Clone, Debug, Default)]
pub struct MemoryPublisher(Arc<Mutex<Vec<Event>>>);

impl MemoryPublisher {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The events so far, in the order of their arrival.
    pub fn events(&self) -> Vec<Event> {
        self.0.lock().clone()
    }
}

#[async_trait]
impl Publisher for MemoryPublisher {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        self.0.lock().push(event.clone());
        Ok(())
    }
}
