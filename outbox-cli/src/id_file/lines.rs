//! The lines of a file of ids: ours, or those that a database's shell prints for a query of one column.

use std::time::SystemTime;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use txoutbox::Uuid;
use txoutbox::reconcile::WrittenEvent;

/// A file that begins with this must end with its count.
pub(super) const HEADING: &str = "# txoutbox events: id, topic, due at, published at";
const SEPARATORS: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

#[derive(Debug, PartialEq)]
pub(super) enum Line {
    Heading,
    Event(WrittenEvent),
    /// How many events have come since the heading, or since the last count.
    Count(u64),
    /// A blank line, a comment, a column's name or a ruler.
    Decoration,
}

pub(super) fn write_event(event: &WrittenEvent) -> String {
    let id = utf8_percent_encode(&event.event_id, SEPARATORS);
    let (Some(topic), Some(due_at), Some(published_at)) = (&event.topic, event.due_at, event.published_at)
    else {
        return id.to_string();
    };
    let [due_at, published_at] = [due_at, published_at].map(|time| {
        jiff::Timestamp::try_from(time.max(SystemTime::UNIX_EPOCH)).unwrap_or(jiff::Timestamp::MAX)
    });
    format!("{id}\t{}\t{due_at:.6}\t{published_at:.6}", utf8_percent_encode(topic, SEPARATORS))
}

pub(super) fn write_count(count: u64) -> String {
    format!("({count} rows)")
}

/// Returns `None` for a line of any other kind. Skipping that could hide a missing event.
pub(super) fn read(text: &str) -> Option<Line> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let cell = text.trim_matches(['"', '\'', '|', ',', ' ']);
    if let Ok(id) = cell.parse::<Uuid>() {
        return Some(Line::Event(WrittenEvent::from_id(id.to_string())));
    }
    if text == HEADING {
        return Some(Line::Heading);
    }
    let is_a_name = cell.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_')
        && cell.to_ascii_lowercase().ends_with("id");
    let is_a_ruler = text.bytes().all(|byte| byte == b'-' || byte == b'+');
    if text.starts_with('#') || is_a_name || is_a_ruler {
        return Some(Line::Decoration);
    }
    let count =
        text.strip_prefix('(').and_then(|rest| rest.strip_suffix(" rows)").or(rest.strip_suffix(" row)")));
    match count {
        Some(count) => count.parse().ok().map(Line::Count),
        None => read_event(text).map(Line::Event),
    }
}

fn read_event(text: &str) -> Option<WrittenEvent> {
    let [id, topic, due_at, published_at] = Vec::from_iter(text.split_ascii_whitespace()).try_into().ok()?;
    let decoded = |field| percent_decode_str(field).decode_utf8_lossy().into_owned();
    let time = |field: &str| SystemTime::try_from(field.parse::<jiff::Timestamp>().ok()?).ok();
    Some(WrittenEvent::new(decoded(id), decoded(topic), time(due_at)?, Some(time(published_at)?)))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const ID: &str = "01a0c1d2-0000-7000-8000-0123456789ab";

    #[test]
    fn an_event_is_read_as_it_was_written() {
        let time = SystemTime::UNIX_EPOCH + Duration::from_micros(1_900_000_000_000_001);
        let full =
            WrittenEvent::new(ID.to_owned(), "a\t%20 é\n".to_owned(), SystemTime::UNIX_EPOCH, Some(time));
        for event in [full, WrittenEvent::from_id(ID.to_owned())] {
            assert_eq!(read(&write_event(&event)), Some(Line::Event(event)));
        }
    }

    #[test]
    fn an_id_is_read_as_any_shell_prints_it() {
        for text in ["\u{feff}ID\r\n", " ID", "\"ID\"", "| ID |"] {
            let line = read(&text.replace("ID", &ID.to_uppercase()));
            assert_eq!(line, Some(Line::Event(WrittenEvent::from_id(ID.to_owned()))), "{text}");
        }
        for text in ["", "\r\n", "   event_id  ", "| EventId |", "-----", "+---+", "# of Monday"] {
            assert_eq!(read(text), Some(Line::Decoration), "{text}");
        }
    }

    #[test]
    fn a_damaged_id_or_a_second_column_is_not_passed_over() {
        for text in [&ID[..20], "abcdef", "17", &format!("{ID},orders"), &format!("{ID} | orders")] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
