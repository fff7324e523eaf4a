//! `--until-empty` for entries that can give each other work: through `inbox:`, a broker or a handler.
//!
//! They run in rounds. In each, every entry runs until it is empty. A round in which nothing was sent has made no
//! new work, so it is the last.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
use txoutbox::{Event, Layered, Publisher};

use super::Entries;
use super::entry::{Entry, Orders};

/// While others are still busy, an entry that is empty looks again this often at most.
const REST: Duration = Duration::from_secs(1);

/// How many sends an entry has begun. One that fails counts too, since it may have had an effect.
#[derive(Default)]
pub(super) struct Sends(Arc<AtomicU64>);

impl Sends {
    pub(super) fn counting(&self, publisher: Arc<dyn Publisher>) -> Arc<dyn Publisher> {
        let count = Arc::clone(&self.0);
        Arc::new(Layered::new(publisher).layer(move |event: Event| {
            count.fetch_add(1, SeqCst);
            std::future::ready(Ok(Some(event)))
        }))
    }
}

struct Round {
    entries: Entries,
    orders: Arc<Orders>,
    /// How many are running. Once that is 0, the round is over.
    busy: watch::Sender<usize>,
}

impl Round {
    fn sends(&self) -> u64 {
        self.entries.iter().map(|entry| entry.sends.0.load(SeqCst)).sum()
    }

    /// A handler may fail until another entry has delivered something, so that one cannot wait for the next round.
    async fn take_part(&self, entry: &Entry) -> Result<()> {
        loop {
            let sends = self.sends();
            let emptied = entry.run(&self.orders).await;
            self.busy.send_modify(|busy| *busy -= 1);
            emptied?;
            if !self.rejoins_after(sends).await {
                return Ok(());
            }
        }
    }

    /// Waits until there were more sends than this, or else for the end of the round.
    async fn rejoins_after(&self, sends: u64) -> bool {
        let mut busy = self.busy.subscribe();
        while timeout(REST, busy.wait_for(|&busy| busy == 0)).await.is_err() {
            if self.sends() > sends {
                return self.busy.send_if_modified(|busy| {
                    let goes_on = *busy > 0;
                    *busy += usize::from(goes_on);
                    goes_on
                });
            }
        }
        false
    }
}

/// Whether it is found empty by one look at one table, after its last send.
fn needs_one_run(entry: &Entry) -> bool {
    entry.pattern.is_none() && entry.settings.from.is_none()
}

/// An entry that fails is left out from then on. The others finish, and the first error is returned.
pub(super) async fn run(mut entries: Entries, orders: Arc<Orders>) -> Result<()> {
    if let [only] = &entries[..]
        && needs_one_run(only)
    {
        return only.run(&orders).await;
    }
    // What one entry waits for in the first round may be sent by another process, to an entry that is done.
    let mut needs_a_second_round = entries.len() > 1;
    let mut result = Ok(());
    loop {
        let busy = watch::Sender::new(entries.len());
        let round = Arc::new(Round { entries: entries.clone(), orders: Arc::clone(&orders), busy });
        let sends = round.sends();
        let mut parts = JoinSet::new();
        for entry in entries.drain(..) {
            let round = Arc::clone(&round);
            parts.spawn(async move { round.take_part(&entry).await.map(|()| entry) });
        }
        while let Some(ended) = parts.join_next().await {
            match ended? {
                Ok(entry) => entries.push(entry),
                Err(error) if result.is_ok() => result = Err(error),
                Err(error) => tracing::error!(error = format!("{error:#}"), "another entry has failed too"),
            }
        }
        if *orders.stop.borrow() || round.sends() == sends && !needs_a_second_round {
            return result;
        }
        needs_a_second_round = false;
    }
}
