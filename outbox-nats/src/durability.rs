//! What a stream's settings make of its acknowledgements.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::Context;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use txoutbox_core::PublishError;
use txoutbox_core::publisher::Durability;

const WAIT: Duration = Duration::from_secs(2);

/// `None` if the server does not say.
pub(crate) async fn of_stream(jetstream: &Context, stream: &str) -> Option<Durability> {
    let asked = jetstream.request::<_, _, serde_json::Value>(format!("STREAM.INFO.{stream}"), &());
    let info = timeout(WAIT, asked).await.ok()?.ok()?;
    let config = info.get("config")?;
    Some(if config["storage"] == "memory" {
        Durability::Refused(format!(
            "the stream {stream} has memory storage, which a restart empties; use file storage"
        ))
    } else if config["persist_mode"] == "async" {
        Durability::Refused(format!("the stream {stream} has persist_mode async; use the default"))
    } else if let replicas @ ..3 = config["num_replicas"].as_u64()? {
        Durability::AtRisk(format!(
            "the stream {stream} has num_replicas {replicas}; use 3, or on a single server sync_interval: always"
        ))
    } else {
        Durability::Safe
    })
}

/// What a publisher knows of the streams that have acknowledged its messages.
#[derive(Default)]
pub(crate) struct Streams(Arc<Mutex<HashMap<String, Known>>>);

enum Known {
    Confirmed,
    /// The server did not say. It is asked again at this time, after this long a wait.
    Assumed(Instant, Duration),
    /// It is asked again at this time.
    Refused(Instant, PublishError),
}

impl Streams {
    /// Fails for a stream that acknowledges what it has not written. A client that may not look at streams has
    /// to trust them, and asks ever more rarely.
    pub(crate) async fn check(&self, jetstream: &Context, stream: String) -> Result<(), PublishError> {
        let mut streams = Arc::clone(&self.0).lock_owned().await;
        let wait = match streams.get(&stream) {
            Some(Known::Refused(until, refusal)) if Instant::now() < *until => return Err(refusal.clone()),
            None | Some(Known::Refused(..)) => WAIT,
            Some(&Known::Assumed(until, waited)) if Instant::now() >= until => waited * 10,
            Some(_) => return Ok(()),
        };
        let jetstream = jetstream.clone();
        // In a task, so that the silence is remembered even if every caller gives up before it ends.
        let check = tokio::spawn(async move {
            let (known, outcome) = match of_stream(&jetstream, &stream).await {
                Some(Durability::Refused(reason)) => {
                    let refusal = PublishError::failed(reason);
                    (Known::Refused(Instant::now() + WAIT, refusal.clone()), Err(refusal))
                }
                Some(_) => (Known::Confirmed, Ok(())),
                None => (Known::Assumed(Instant::now() + wait, wait), Ok(())),
            };
            streams.insert(stream, known);
            outcome
        });
        check.await.map_err(PublishError::unavailable)?
    }
}
