//! What an event says of the events of its key that came before it. `docs/links.md` has the format.

use std::fmt::{self, Write};
use std::sync::Arc;
use std::time::SystemTime;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::limits;

/// Past either bound, the topics that a key has not used for longest are left out.
const MOST_PREDECESSORS: usize = 16;
const MOST_BYTES: usize = 2048;
/// A rank is twice a place.
const PLACES: std::ops::Range<i64> = i64::MIN / 2..i64::MAX / 2;
const SEPARATORS: &AsciiSet = &CONTROLS.add(b' ').add(b',').add(b'%');

/// An event's own [`Entry`], and then those of its predecessors, the latest first.
#[derive(Clone, Debug)]
pub(crate) struct Link {
    text: Arc<str>,
    /// The highest place of any entry.
    highest: i64,
}

/// One event of a link.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Entry<'a> {
    pub id: &'a str,
    /// As [`encode_topic`] writes it.
    pub topic: &'a str,
    /// It rises in enqueue order.
    pub place: i64,
    /// In microseconds since 1970, by the relay's clock.
    pub sent_at: i64,
}

impl<'a> Entry<'a> {
    /// Fields after the fourth are for later releases.
    fn parse(text: &'a str) -> Option<Self> {
        let mut fields = text.split_ascii_whitespace();
        Some(Self {
            id: fields.next().filter(|id| id.len() <= limits::TEXT_BYTES)?,
            topic: fields.next().filter(|topic| topic.len() <= 3 * limits::TEXT_BYTES)?,
            place: fields.next()?.parse().ok().filter(|place| PLACES.contains(place))?,
            sent_at: fields.next()?.parse().ok()?,
        })
    }
}

impl fmt::Display for Entry<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {} {}", self.id, self.topic, self.place, self.sent_at)
    }
}

impl Link {
    /// Returns `None` for text that no relay would send.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        if text.len() > MOST_BYTES || !text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
            return None;
        }
        let mut highest = i64::MIN;
        for (count, entry) in text.split(',').enumerate() {
            highest = highest.max(Entry::parse(entry).filter(|_| count <= MOST_PREDECESSORS)?.place);
        }
        Some(Self { text: text.into(), highest })
    }

    /// The link of the event that follows `tail`. It leaves out what was sent before `oldest`.
    ///
    /// An event takes the place of the earlier ones of its topic. One that committed late, or is being sent again, has a
    /// lower place than those, and says nothing of them. So they stay, and a link is never weaker than its first copy.
    pub(crate) fn after(tail: Option<&Self>, own: Entry<'_>, oldest: i64) -> Self {
        // A relay has died between writing this event's tail and settling its row.
        if let Some(first_copy) = tail.filter(|tail| tail.is_of(own.id) && tail.own().topic == own.topic) {
            return first_copy.sent_again(own.sent_at);
        }
        let mut text = String::with_capacity(tail.map_or(0, |tail| tail.text.len()) + 80);
        let _ = write!(text, "{own}");
        let mut highest = own.place;
        let mut entries = tail.into_iter().flat_map(Self::spans);
        if let Some((last_span, last)) = entries.next() {
            let is_replaced = |entry: &Entry<'_>| entry.topic == last.topic && entry.place <= last.place;
            let kept =
                [(last_span, last)].into_iter().chain(entries.filter(|(_, entry)| !is_replaced(entry)));
            for (span, entry) in kept.filter(|(_, entry)| entry.sent_at >= oldest).take(MOST_PREDECESSORS) {
                if text.len() + span.len() >= MOST_BYTES {
                    break;
                }
                text.extend([",", span]);
                highest = highest.max(entry.place);
            }
        }
        Self { text: text.into(), highest }
    }

    /// The same link on a copy that is sent at `time`.
    pub(crate) fn sent_again(&self, time: i64) -> Self {
        let mut text = Entry { sent_at: time, ..self.own() }.to_string();
        self.spans().skip(1).for_each(|(span, _)| text.extend([",", span]));
        Self { text: text.into(), highest: self.highest }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    pub(crate) fn highest(&self) -> i64 {
        self.highest
    }

    /// Sorts a key's events in the relay's order, in which one that committed late follows those that it names.
    pub(crate) fn rank(&self) -> i64 {
        self.highest.saturating_mul(2).saturating_add(i64::from(self.own().place < self.highest))
    }

    pub(crate) fn is_of(&self, event_id: &str) -> bool {
        self.text.strip_prefix(event_id).is_some_and(|rest| rest.starts_with(' '))
    }

    pub(crate) fn own(&self) -> Entry<'_> {
        self.spans().next().map(|(_, entry)| entry).unwrap_or_default()
    }

    /// A copy that is sent again after a crash can name itself, in place of its true predecessor. Its link is then never met.
    pub(crate) fn predecessors(&self) -> impl Iterator<Item = Entry<'_>> {
        self.text.split(',').skip(1).filter_map(Entry::parse)
    }

    fn spans(&self) -> impl Iterator<Item = (&str, Entry<'_>)> {
        self.text.split(',').filter_map(|span| Some((span, Entry::parse(span)?)))
    }
}

pub(crate) fn encode_topic(topic: &str) -> std::borrow::Cow<'_, str> {
    utf8_percent_encode(topic, SEPARATORS).into()
}

pub(crate) fn decode_topic(encoded: &str) -> String {
    percent_decode_str(encoded).decode_utf8_lossy().into_owned()
}

/// A time as a link has it.
pub(crate) fn micros(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .map_or(0, |since| since.as_micros().try_into().unwrap_or(i64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last link of a key whose events have these topics and places. An event's id and time are its place.
    fn last_of(events: &[(&str, i64)], oldest: i64) -> Link {
        let next = |tail: Option<Link>, &(topic, place): &(&str, i64)| {
            let own = Entry { id: &place.to_string(), topic: &encode_topic(topic), place, sent_at: place };
            Some(Link::after(tail.as_ref(), own, oldest))
        };
        events.iter().fold(None, next).unwrap()
    }

    #[test]
    fn a_link_names_the_last_event_of_each_topic() {
        let link = last_of(&[("a", 1), ("b, é", 2), ("a", 3), ("a", 4)], 0);
        assert_eq!(link.as_str(), "4 a 4 4,3 a 3 3,2 b%2C%20%C3%A9 2 2");
        assert_eq!(decode_topic(link.predecessors().last().unwrap().topic), "b, é");
        assert_eq!(Link::parse(link.as_str()).unwrap().rank(), link.rank());
    }

    #[test]
    fn an_event_that_committed_late_replaces_none() {
        let late = last_of(&[("a", 1), ("a", 3), ("a", 2)], 0);
        assert!(late.rank() > last_of(&[("a", 1), ("a", 3)], 0).rank());
        assert_eq!(last_of(&[("a", 1), ("a", 3), ("a", 2), ("a", 4)], 0).as_str(), "4 a 4 4,2 a 2 2,3 a 3 3");
    }

    #[test]
    fn the_last_event_keeps_its_link_when_it_is_sent_again() {
        assert_eq!(last_of(&[("a", 1), ("a", 2), ("a", 2)], 0).as_str(), "2 a 2 2,1 a 1 1");
    }

    #[test]
    fn entries_expire_singly() {
        assert_eq!(last_of(&[("a", 1), ("b", 5), ("c", 9)], 5).as_str(), "9 c 9 9,5 b 5 5");
    }

    #[test]
    fn a_link_is_bounded_and_keeps_the_latest() {
        for length in [1, 255] {
            let topics = Vec::from_iter((0..100).map(|n| format!("{n}{}", "é".repeat(length / 3))));
            let link = last_of(&Vec::from_iter(topics.iter().map(String::as_str).zip(0..)), 0);
            assert!(Link::parse(link.as_str()).is_some());
            assert_eq!(link.predecessors().next().unwrap().place, 98);
        }
    }

    #[test]
    fn only_a_whole_link_is_read() {
        for text in ["", "1 a 1", "1 a x 1", "1 a 1 1,", "1 é 1 1", "1 a 9223372036854775807 1"] {
            assert!(Link::parse(text).is_none(), "{text}");
        }
        assert_eq!(Link::parse("2 a 2 2 later, 1 a 1 1").unwrap().predecessors().count(), 1);
    }
}
