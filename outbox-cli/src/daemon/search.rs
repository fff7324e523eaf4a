//! Finds the outboxes that match a pattern, for its relays or for a dashboard that runs alone.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;
use txoutbox::{ErrorKind, Result, within};

use crate::database::{Database, Matching};

/// The time between searches.
pub(super) const INTERVAL: Duration = Duration::from_secs(4);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(30);

/// What the searches have found.
#[derive(Clone, Default)]
pub(super) struct Matches {
    /// The result of the last search that succeeded.
    pub tables: Vec<String>,
    /// Whether the last search succeeded. It is `None` until the first has ended.
    pub succeeded: Option<bool>,
}

pub(super) struct Search {
    pub pattern: String,
    database: Database,
    matches: Mutex<Matches>,
}

impl Search {
    pub(super) fn new(pattern: &str, database: &Database) -> Self {
        Self { pattern: pattern.to_owned(), database: database.clone(), matches: Mutex::default() }
    }

    pub(super) fn matches(&self) -> Matches {
        self.matches.lock().clone()
    }

    /// Like a relay at its start, this waits out an outage, and gives up on a wrong setting.
    pub(super) async fn first(&self) -> Result<Vec<String>> {
        loop {
            match self.once().await {
                Err(error) if !matches!(error.kind(), ErrorKind::Config | ErrorKind::InvalidInput) => {
                    sleep(RETRY_INTERVAL).await;
                }
                result => return result,
            }
        }
    }

    /// Searches until it succeeds.
    pub(super) async fn next(&self) -> Vec<String> {
        loop {
            match self.once().await {
                Ok(tables) => return tables,
                Err(error) if error.kind() == ErrorKind::Config => self.database.server.refused(),
                Err(_) => {}
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn once(&self) -> Result<Vec<String>> {
        let found =
            within(TIMEOUT, "the database", self.database.find(&self.pattern, Matching::Existing)).await;
        let mut matches = self.matches.lock();
        match &found {
            Ok(tables) => matches.tables.clone_from(tables),
            Err(error) if matches.succeeded != Some(false) => {
                tracing::warn!(
                    pattern = self.pattern,
                    error = format!("{error:#}"),
                    "cannot search for outboxes"
                );
            }
            Err(_) => {}
        }
        matches.succeeded = Some(found.is_ok());
        found
    }
}
