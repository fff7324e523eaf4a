//! The clock, and times in headers.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::Timestamp;

/// Writes RFC 3339 in UTC, between the years 1970 and 9999.
/// The time by which messages [expire](crate::Message::expires_at). It is the system's, until a test moves Tokio's clock
/// forward, so compute deadlines from it.
pub fn now() -> SystemTime {
    SystemTime::now() + skipped()
}

/// How far a test has moved Tokio's clock.
pub(crate) fn skipped() -> Duration {
    tokio::time::Instant::now().into_std().saturating_duration_since(std::time::Instant::now())
}

pub(crate) fn write(time: SystemTime) -> String {
    format!("{:.6}", Timestamp::try_from(time.max(UNIX_EPOCH)).unwrap_or(Timestamp::MAX))
}

/// ISO 8601 with an offset, as PostgreSQL writes it too.
pub(crate) fn read(text: &str) -> Option<SystemTime> {
    text.trim().parse::<Timestamp>().ok()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_offset_is_heeded_and_none_is_ambiguous() {
        for text in [
            "2030-01-31T12:00:00.5Z",
            " 2030-01-31t12:00:00.500z\r\n",
            "2030-01-31 12:00:00.5+00",
            "2030-01-31T14:00:00.500000+02:00",
            "2030-01-31T07:00:00.5-0500",
        ] {
            assert_eq!(read(text).map(write).as_deref(), Some("2030-01-31T12:00:00.500000Z"), "{text}");
        }
        assert_eq!(read("2030-01-31 12:00:00"), None);
    }
}
