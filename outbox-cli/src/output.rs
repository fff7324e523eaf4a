//! What the commands print.

use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use base64::Engine;
use parking_lot::Mutex;
use serde_json::{Value, json};
use txoutbox::Event;
use txoutbox::admin::Entry;
use txoutbox_core::{is_unprintable, printable};

/// A wider cell pushes the rest of its own row aside.
const WIDEST_COLUMN: usize = 256;

static READER_HAS_LEFT: AtomicBool = AtomicBool::new(false);

/// Prints a line. A reader that has left, as `head` does, is no error.
pub(crate) fn line(text: impl Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => READER_HAS_LEFT.store(true, Relaxed),
        written => written?,
    }
    Ok(())
}

pub(crate) fn reader_has_left() -> bool {
    READER_HAS_LEFT.load(Relaxed)
}

pub(crate) fn json(value: &Value) -> Result<()> {
    line(escaped(&value.to_string()))
}

/// Prints a page of a JSON array, an element to a line.
pub(crate) fn elements(values: impl Iterator<Item = Value>, is_first_page: bool) -> Result<()> {
    let before = |position| if is_first_page && position == 0 { '[' } else { ',' };
    values.enumerate().try_for_each(|(position, value)| {
        line(format!("{}{}", before(position), escaped(&value.to_string())))
    })
}

pub(crate) fn end_of_elements(there_were_none: bool) -> Result<()> {
    line(if there_were_none { "[]" } else { "]" })
}

/// Writes what could drive a terminal as JSON's escapes, so that JSON keeps its meaning.
pub(crate) fn escaped(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character != '\n' && is_unprintable(character) {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Prints aligned columns, with control characters escaped.
pub(crate) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(WIDEST_COLUMN)
    });
    rows.iter().try_for_each(|row| {
        let last = row.last().map_or("", String::as_str);
        let padded = row.iter().zip(widths).take(N - 1);
        line((padded.map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>() + last).trim_end())
    })
}

pub(crate) fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

pub(crate) fn event_json(event: &Event) -> Value {
    let mut value = json!({
        "event_id": event.id(),
        "topic": event.topic(),
        "key": event.key(),
        "event_type": event.event_type(),
        "headers": event.headers(),
    });
    match event.payload().map(|payload| str::from_utf8(payload).map_err(|_| payload)).transpose() {
        Ok(text) => value["payload"] = text.into(),
        Err(binary) => value["payload_base64"] = base64::prelude::BASE64_STANDARD.encode(binary).into(),
    }
    value
}

pub(crate) fn entry_json(entry: &Entry) -> Value {
    json!({
        "id": entry.id,
        "event_id": entry.event_id,
        "state": entry.state,
        "topic": entry.topic,
        "key": entry.key,
        "order_key": entry.order_key,
        "event_type": entry.event_type,
        "payload_bytes": entry.payload_bytes,
        "attempts": entry.attempts,
        "last_error": entry.last_error,
        "held": entry.held,
        "created_at": time(entry.created_at),
        "due_at": entry.due_at.map(time),
        "published_at": entry.published_at.map(time),
    })
}

/// Logs the count once a second.
pub(crate) fn progress() -> impl Fn(u64) + Sync {
    let last = Mutex::new(Instant::now());
    move |rows| {
        let mut last = last.lock();
        if last.elapsed() >= Duration::from_secs(1) {
            *last = Instant::now();
            tracing::info!(rows, "in progress");
        }
    }
}
