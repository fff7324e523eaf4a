//! `--until-empty` for entries that can give each other work: through `inbox:`, a broker or a handler.
//!
//! They run in rounds. In each, every entry runs until it is empty. A round in which nothing was sent has made no
//! new work, so it is the last.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::entry::Entry;

/// While others are still busy, an entry that is empty looks again this often at most.
const REST: Duration = Duration::from_secs(1);

/// An entry that the supervisor can run, as often as the rounds ask.
pub(super) trait Part: Clone + Send + Sync + 'static {
    fn entry(&self) -> &Entry;
    fn run_until_empty(&self) -> impl Future<Output = Result<()>> + Send;
}

struct Round<P> {
    parts: Vec<P>,
    /// How many are running. Once that is 0, the round is over.
    busy: watch::Sender<usize>,
}

impl<P: Part> Round<P> {
    fn sends(&self) -> u64 {
        self.parts.iter().map(|part| part.entry().sends.count()).sum()
    }

    /// A handler may fail until another entry has delivered something, so that one cannot wait for the next round.
    async fn take_part(&self, part: &P) -> Result<()> {
        loop {
            let sends = self.sends();
            let emptied = part.run_until_empty().await;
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
    entry.pattern.is_none() && entry.settings.receiving.from.is_none()
}

/// An entry that fails is left out from then on. The others finish, and the first error is returned.
pub(super) async fn run(mut parts: Vec<impl Part>, stop: CancellationToken) -> Result<()> {
    if let [only] = &parts[..]
        && needs_one_run(only.entry())
    {
        return only.run_until_empty().await;
    }
    // What one entry waits for in the first round may be sent by another process, to an entry that is done.
    let mut needs_a_second_round = parts.len() > 1;
    let mut result = Ok(());
    loop {
        let busy = watch::Sender::new(parts.len());
        let round = Arc::new(Round { parts: parts.clone(), busy });
        let sends = round.sends();
        let mut tasks = JoinSet::new();
        for part in parts.drain(..) {
            let round = Arc::clone(&round);
            tasks.spawn(async move { round.take_part(&part).await.map(|()| part) });
        }
        while let Some(ended) = tasks.join_next().await {
            match ended? {
                Ok(part) => parts.push(part),
                Err(error) if result.is_ok() => result = Err(error),
                Err(error) => tracing::error!(error = format!("{error:#}"), "another entry has failed too"),
            }
        }
        if stop.is_cancelled() || round.sends() == sends && !needs_a_second_round {
            return result;
        }
        needs_a_second_round = false;
    }
}
