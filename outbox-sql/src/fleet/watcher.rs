//! One outbox's lookout. It joins the rounds, unless it may be why one has failed.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use txoutbox_core::Result;
use txoutbox_core::store::{Lookout, Prospect};

use super::rounds::{Answer, INTERVAL, Mark, Rounds, within_the_timeout};
use crate::database::Database;
use crate::dialect::Dialect;

pub(crate) struct Watcher<D> {
    database: Database<D>,
    rounds: Arc<Rounds<D>>,
    mark: Mutex<Mark>,
    looks_alone: AtomicBool,
}

impl<D: Dialect> Watcher<D> {
    pub(super) fn new(database: Database<D>, rounds: Arc<Rounds<D>>) -> Self {
        Self { database, rounds, mark: Mutex::default(), looks_alone: AtomicBool::new(false) }
    }

    fn mark(&self) -> std::sync::MutexGuard<'_, Mark> {
        self.mark.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
impl<D: Dialect> Lookout for Watcher<D> {
    async fn look(&self) -> Result<Prospect> {
        if self.looks_alone.load(Relaxed) {
            tokio::time::sleep(INTERVAL).await;
        } else {
            let mark = *self.mark();
            match self.rounds.join(self.database.table.clone(), mark).await {
                Answer::Seen(prospect, mark) => {
                    *self.mark() = mark;
                    return Ok(prospect);
                }
                Answer::Outage(error) => return Err(error),
                Answer::LookAlone => self.looks_alone.store(true, Relaxed),
            }
        }
        *self.mark() = Mark::default();
        let sights = within_the_timeout(self.database.look(&[&self.database.table])).await?;
        self.looks_alone.store(false, Relaxed);
        Ok(sights.first().map_or(Prospect::Work, |sight| sight.prospect))
    }
}
