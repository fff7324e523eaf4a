//! The `stdout:` publisher.

use std::io::Write;
use std::sync::Arc;

use futures::{FutureExt, StreamExt, stream};
use tokio::sync::{Mutex, Notify};
use txoutbox::publisher::Outcomes;
use txoutbox::{Event, PublishError, Publisher, async_trait};

use crate::output::{escaped, event_json};

/// Notified when the reader has gone, after which nothing can ever be published.
pub(crate) static CLOSED: Notify = Notify::const_new();

/// A line counts as acknowledged once it is flushed.
#[derive(Default)]
pub(crate) struct StdoutPublisher(Arc<Mutex<()>>);

impl StdoutPublisher {
    async fn write(&self, events: &[Event]) -> Result<(), PublishError> {
        // The thread keeps the turn, so a cancelled write neither tears a line nor piles up threads.
        let turn = Arc::clone(&self.0).lock_owned().await;
        let lines: String = events.iter().map(|event| escaped(&format!("{}\n", event_json(event)))).collect();
        let written = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            let mut stdout = std::io::stdout().lock();
            stdout.write_all(lines.as_bytes()).and_then(|()| stdout.flush())
        });
        written.await.map_err(PublishError::unavailable)?.map_err(|error| {
            if error.kind() == std::io::ErrorKind::BrokenPipe {
                CLOSED.notify_one();
            }
            PublishError::unavailable(error)
        })
    }
}

#[async_trait]
impl Publisher for StdoutPublisher {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        self.write(std::slice::from_ref(event)).await
    }

    fn publish_batch(&self, events: Vec<Event>) -> Outcomes<'_> {
        let written = async move {
            let outcome = self.write(&events).await;
            stream::iter((0..events.len()).map(move |position| (position, outcome.clone())))
        };
        written.flatten_stream().boxed()
    }
}
