//! What the server and the client report only as events of the connection.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;
use txoutbox_core::PublishError;

/// Longer than any publish waits for its acknowledgement.
const MEMORY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct ServerErrors {
    last: String,
    /// When a publish to each subject was last denied.
    denied: HashMap<String, Instant>,
}

impl ServerErrors {
    pub(crate) fn note(&mut self, complaint: String) {
        if let Some((subject, _)) =
            complaint.split_once("Publish to \"").and_then(|(_, rest)| rest.split_once('"'))
        {
            self.denied.retain(|_, at| at.elapsed() < MEMORY);
            self.denied.insert(subject.to_owned(), Instant::now());
        }
        self.last = complaint;
    }

    pub(crate) fn not_connected(&self) -> PublishError {
        let error = PublishError::unavailable(format!("not connected to NATS {}", self.last).trim_end());
        error.with_refused_credentials(self.last.to_lowercase().contains("authorization violation"))
    }

    pub(crate) fn last_denied(&self, subject: &str) -> Option<Instant> {
        self.denied.get(subject).copied()
    }
}
