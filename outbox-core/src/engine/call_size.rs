//! How much one call to the store may carry. Work that does not finish is made smaller, not repeated.

use std::time::Duration;

/// After a call that is this quick, the next may be larger.
const QUICK: Duration = Duration::from_millis(500);
/// After one that is this slow, the next is smaller.
const SLOW: Duration = Duration::from_secs(2);

pub(super) struct CallSize {
    rows: usize,
    most: usize,
}

impl CallSize {
    /// It starts small, so that a slow link is found without a timeout.
    pub(super) fn new(most: usize) -> Self {
        Self { rows: most.div_ceil(16), most }
    }

    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    /// The same share of `all` that [`rows`](Self::rows) is of the most.
    pub(super) fn share_of(&self, all: usize) -> usize {
        (all as u64 * self.rows as u64).div_ceil(self.most as u64) as usize
    }

    /// A call that was not `full` says nothing about a larger one.
    pub(super) fn succeeded(&mut self, took: Duration, full: bool) {
        if took > SLOW {
            self.rows = self.rows.div_ceil(2);
        } else if full && took < QUICK {
            self.rows = (self.rows * 2).min(self.most);
        }
    }

    pub(super) fn failed(&mut self, rows: usize) {
        self.rows = self.rows.min(rows).div_ceil(4).max(1);
    }
}
