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

/// The refusals since the last success, for each kind of [`Access`].
#[derive(Debug, Default)]
pub(crate) struct Refusals([Option<Streak>; 4]);

#[derive(Clone, Copy, Debug)]
struct Streak {
    first: Instant,
    last: Instant,
}

impl Streak {
    fn goes_on(&self, now: Instant) -> bool {
        now < self.last + MEMORY
    }
}

impl Refusals {
    pub(super) fn refused(&mut self, access: Access, now: Instant) {
        let streak = &mut self.0[access as usize];
        let first = streak.filter(|streak| streak.goes_on(now)).map_or(now, |streak| streak.first);
        *streak = Some(Streak { first, last: now });
    }

    pub(super) fn admitted(&mut self, access: Access) {
        self.0[access as usize] = None;
    }

    pub(super) fn longest(&self, now: Instant) -> Option<Duration> {
        self.0.iter().flatten().filter(|streak| streak.goes_on(now)).map(|streak| now - streak.first).max()
    }
}
