use std::time::Duration;

/// A wait that doubles with each failure.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// The wait after this many earlier failures.
    pub(crate) fn after(self, failures: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(failures)).min(self.longest)
    }

    /// The same, less up to a quarter, which spreads out the retries of messages that failed together.
    pub(crate) fn jittered(self, failures: u32) -> Duration {
        self.after(failures).mul_f64(0.75 + fastrand::f64() / 4.0)
    }
}
