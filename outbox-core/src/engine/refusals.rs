//! For how long a relay's credentials have been refused.

use std::time::Duration;

use tokio::time::Instant;

/// Twice the longest wait between retries, by default. With nothing left to try, nobody refuses anything.
const MEMORY: Duration = Duration::from_secs(120);

/// Each can fail while the others succeed.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    Lease,
    Rows,
    Broker,
    Source,
}

/// By [`Access`], the first and the last refusal since a success.
#[derive(Debug, Default)]
pub(crate) struct Refusals([Option<(Instant, Instant)>; 4]);

impl Refusals {
    pub(super) fn refused(&mut self, access: Access, now: Instant) {
        let run = &mut self.0[access as usize];
        *run = Some((run.filter(|&(_, last)| now < last + MEMORY).map_or(now, |(first, _)| first), now));
    }

    pub(super) fn admitted(&mut self, access: Access) {
        self.0[access as usize] = None;
    }

    pub(super) fn longest(&self, now: Instant) -> Option<Duration> {
        self.0.iter().flatten().filter(|&&(_, last)| now < last + MEMORY).map(|&(first, _)| now - first).max()
    }
}
