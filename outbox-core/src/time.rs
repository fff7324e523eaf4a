//! Times in headers: RFC 3339, in UTC.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

const END_OF_9999: Duration = Duration::from_secs(253_402_300_799);

pub(crate) fn write(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time.clamp(UNIX_EPOCH, UNIX_EPOCH + END_OF_9999)).to_string()
}

/// With `T` or a space, and with `Z`, `+00:00` or no zone.
pub(crate) fn read(text: &str) -> Option<SystemTime> {
    humantime::parse_rfc3339_weak(&text.trim().to_ascii_uppercase()).ok()
}
