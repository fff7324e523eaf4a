//! A page's queries: each has a timeout, and only so many run at once.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use txoutbox_core::{Error, ErrorKind, Result, within};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
const INDEXED_AT_ONCE: usize = 16;
const SCANS_AT_ONCE: usize = 2;

#[derive(Clone, Copy)]
pub(crate) enum Cost {
    Indexed,
    /// The query may read the whole table.
    Scan,
}

/// Why a page lacks a result.
#[derive(Clone)]
pub(crate) enum PageError {
    /// The page did not wait for it. The browser asks again, and then waits.
    Pending,
    Failed(String),
    /// What was asked for cannot be had, for this reason.
    Refused(String),
}

/// The queries of one outbox. Scans take turns among themselves, so that they hold up no quick query.
pub(crate) struct Queries {
    indexed: Arc<Semaphore>,
    scans: Arc<Semaphore>,
}

impl Default for Queries {
    fn default() -> Self {
        Self {
            indexed: Arc::new(Semaphore::new(INDEXED_AT_ONCE)),
            scans: Arc::new(Semaphore::new(SCANS_AT_ONCE)),
        }
    }
}

impl Queries {
    /// A query that has begun keeps its turn if this is dropped. The database would go on with it anyway.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        cost: Cost,
        query: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let turns = match cost {
            Cost::Indexed => &self.indexed,
            Cost::Scan => &self.scans,
        };
        let turn = Arc::clone(turns).acquire_owned().await;
        let task = tokio::spawn(async move {
            let _turn = turn;
            within(TIMEOUT, "the database", query).await
        });
        task.await.map_err(|_| Error::new(ErrorKind::Other, "the query broke off"))?
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use tokio::time::{Instant, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn abandoned_scans_keep_their_turns_until_the_timeout_and_hold_up_only_scans() {
        let queries = Queries::default();
        let began = Instant::now();
        for _ in 0..SCANS_AT_ONCE {
            let hanging = queries.run(Cost::Scan, pending::<Result<()>>());
            assert!(timeout(Duration::from_millis(100), hanging).await.is_err());
        }
        queries.run(Cost::Indexed, ready(Ok(()))).await.unwrap();
        assert!(began.elapsed() < TIMEOUT);
        queries.run(Cost::Scan, ready(Ok(()))).await.unwrap();
        assert!(began.elapsed() >= TIMEOUT);
    }
}
