//! Numbers and times as a page shows them.

use std::borrow::Borrow;
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};

pub(crate) fn count(number: impl Borrow<u64>) -> String {
    let digits = number.borrow().to_string();
    Vec::from_iter(digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy)).join(",")
}

pub(crate) fn counted(number: impl Borrow<u64>, noun: &str) -> String {
    format!("{} {noun}{}", count(number.borrow()), if *number.borrow() == 1 { "" } else { "s" })
}

/// Writes a duration in its two largest units.
pub(crate) fn seconds(seconds: impl Borrow<f64>) -> String {
    let text = humantime::format_duration(Duration::from_secs(*seconds.borrow() as u64)).to_string();
    Vec::from_iter(text.split(' ').take(2)).join(" ")
}

pub(crate) fn relative(time: &SystemTime) -> String {
    match time.elapsed() {
        Ok(past) => format!("{} ago", seconds(past.as_secs_f64())),
        Err(future) => format!("in {}", seconds(future.duration().as_secs_f64())),
    }
}

pub(crate) fn utc(time: &SystemTime) -> String {
    let time = jiff::Timestamp::try_from(*time).unwrap_or(jiff::Timestamp::MAX);
    time.strftime("%Y-%m-%d %H:%M:%S%.3f").to_string()
}

const UNKNOWN: &str = "–";

pub(crate) fn rate(per_second: &Option<f64>) -> String {
    per_second.map_or(UNKNOWN.to_owned(), |rate| {
        if rate == 0.0 || rate >= 10.0 {
            format!("{}/s", count(rate.round() as u64))
        } else {
            format!("{:.1}/s", rate.max(0.1))
        }
    })
}

pub(crate) fn latency(mean_seconds: &Option<f64>) -> String {
    mean_seconds.map_or(UNKNOWN.to_owned(), |mean| {
        if mean < 10.0 { format!("{:.0} ms", mean * 1000.0) } else { seconds(mean) }
    })
}

pub(crate) fn mebibytes(bytes: &u64) -> String {
    format!("{:.1} MiB", *bytes as f64 / f64::from(1 << 20))
}

/// A short name for a text that a link or an element's id cannot hold.
pub(crate) fn digest(text: &str) -> String {
    const_hex::encode(&Sha256::digest(text)[..12])
}
