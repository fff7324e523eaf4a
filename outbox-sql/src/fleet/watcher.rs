//! One outbox's lookout. It joins the rounds, unless it may be why one has failed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use parking_lot::Mutex;
use txoutbox_core::Result;
use txoutbox_core::store::{Lookout, Prospect};

use super::rounds::{Answer, INTERVAL, LastLook, Rounds, in_time};
use crate::database::Database;

pub(crate) struct Watcher<D> {
    database: Database<D>,
    rounds: Arc<Rounds<D>>,
    last_look: Mutex<LastLook>,
    looks_alone: AtomicBool,
}

impl<D: 'static> Watcher<D> {
    pub(super) fn new(database: Database<D>, rounds: Arc<Rounds<D>>) -> Self {
        Self { database, rounds, last_look: Mutex::default(), looks_alone: AtomicBool::new(false) }
    }
}

#[async_trait]
impl<D: 'static> Lookout for Watcher<D> {
    async fn look(&self) -> Result<Prospect> {
        if self.looks_alone.load(Relaxed) {
            tokio::time::sleep(INTERVAL).await;
        } else {
            let last_look = *self.last_look.lock();
            match self.rounds.join(self.database.table.clone(), last_look).await {
                Answer::Seen(prospect, last_look) => {
                    *self.last_look.lock() = last_look;
                    return Ok(prospect);
                }
                Answer::Outage(error) => return Err(error),
                Answer::LookAlone => self.looks_alone.store(true, Relaxed),
            }
        }
        *self.last_look.lock() = LastLook::default();
        let states = in_time(self.database.look(&[&self.database.table])).await?;
        self.looks_alone.store(false, Relaxed);
        Ok(states.first().map_or(Prospect::Work, |state| state.prospect))
    }
}
