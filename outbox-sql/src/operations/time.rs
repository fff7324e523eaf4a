//! Times as the statements take them: in microseconds.

use std::time::{Duration, SystemTime};

/// Rounded up, and within what every database can add to a time.
pub(crate) fn micros(duration: Duration) -> i64 {
    const LONGEST: Duration = Duration::from_secs(7000 * 365 * 86_400);
    duration.min(LONGEST).as_nanos().div_ceil(1000) as i64
}

/// Counts from 1970.
pub(crate) fn epoch_micros(time: SystemTime) -> i64 {
    micros(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

/// The minute of such a time, by which cleanup finds old tails.
pub(crate) fn period_of(micros: i64) -> i64 {
    micros / 60_000_000
}
