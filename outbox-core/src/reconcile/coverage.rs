//! Which events a consumer should have. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, SystemTime};

use super::WrittenEvent;
use crate::consumer::links::topics::{Record, matches};
use crate::link::decode_topic;
use crate::{Error, Result};

/// A writer may put an id in its topics.
const MOST_REMEMBERED_TOPICS: usize = 10_000;

/// What is compared, and what is not.
pub(super) struct Coverage {
    /// The topics that the caller has named, if any.
    named: BTreeSet<String>,
    readings: Vec<Reading>,
    remembered: HashMap<String, Topic>,
    since: Option<SystemTime>,
    until: SystemTime,
    /// How far the writer's clock may be ahead of the consumer's.
    skew: Duration,
}

/// A name under which the consumer reads, or has read. It may have wildcards.
struct Reading {
    name: String,
    is_current: bool,
    /// What was sent before this was passed over.
    began_at_latest: Option<SystemTime>,
}

#[derive(Clone, Copy)]
struct Topic {
    is_covered: bool,
    began_at_latest: Option<SystemTime>,
}

/// Whether an event is looked for in the consumer's database.
pub(super) enum Scope {
    Within,
    TooOld,
    OtherTopic,
    Unpublished,
    Recent,
}

/// Why the consumer's database has nothing of an event.
pub(super) enum Absence {
    Missing,
    BeforeStart,
    MarkerMayHaveExpired,
}

fn readings(positions: &BTreeMap<String, String>) -> Vec<Reading> {
    let chosen_at_latest = |name: &str| {
        let mut rows = positions.keys().filter(|row| row.starts_with("latest/"));
        rows.any(|row| row.strip_suffix(name).is_some_and(|rest| rest.ends_with('/')))
    };
    let reading = |record: Record| {
        let name = decode_topic(&record.topic);
        let began_at_latest = match record.began_at {
            Some(micros) if record.at_latest => {
                SystemTime::UNIX_EPOCH.checked_add(Duration::from_micros(micros.unsigned_abs()))
            }
            // Its process chose a first position, and ended before it could say when.
            None if chosen_at_latest(&name) => Some(SystemTime::now()),
            _ => None,
        };
        // A topic that no source ever named stays, since a loss is just what makes its events stop coming.
        let is_current = record.named_by.is_some() || record.is_learned || record.began_at.is_none();
        Reading { name, is_current, began_at_latest }
    };
    positions.values().filter_map(|stored| Record::decode(stored)).map(reading).collect()
}

impl Coverage {
    pub(super) fn new(
        named: BTreeSet<String>,
        positions: &BTreeMap<String, String>,
        since: Option<SystemTime>,
        until: SystemTime,
        skew: Duration,
    ) -> Self {
        Self { named, readings: readings(positions), remembered: HashMap::new(), since, until, skew }
    }

    /// The names of the topics that are covered.
    pub(super) fn topics(&self) -> Vec<String> {
        if !self.named.is_empty() {
            return self.named.iter().cloned().collect();
        }
        self.readings
            .iter()
            .filter(|reading| reading.is_current)
            .map(|reading| reading.name.clone())
            .collect()
    }

    pub(super) fn scope(&mut self, event: &WrittenEvent) -> Result<Scope> {
        let Some(topic) = &event.topic else {
            if self.since.is_some() || !self.named.is_empty() {
                return Err(Error::invalid(
                    "a plain list of ids has no topics or times to choose by; leave out --topic and --since",
                ));
            }
            return Ok(Scope::Within);
        };
        if self.named.is_empty() && !self.readings.iter().any(|reading| reading.is_current) {
            return Err(Error::invalid(
                "the consumer's database does not say which topics it reads, as when it uses only an inbox, is of an \
                 older release, or has yet to receive anything; name each with --topic",
            ));
        }
        Ok(match event.published_at {
            Some(time) if Some(time) < self.since => Scope::TooOld,
            _ if !self.topic(topic).is_covered => Scope::OtherTopic,
            None => Scope::Unpublished,
            Some(time) if time >= self.until => Scope::Recent,
            Some(_) => Scope::Within,
        })
    }

    /// It goes by when the event was first due, since a copy can have arrived long before its row was marked.
    pub(super) fn absence(&mut self, event: &WrittenEvent, expired_before: Option<SystemTime>) -> Absence {
        // Whoever gives a plain list says that the consumer should have all of it.
        let began_at_latest = event.topic.as_ref().and_then(|topic| self.topic(topic).began_at_latest);
        let earliest = event.not_sent_before().checked_sub(self.skew).unwrap_or(SystemTime::UNIX_EPOCH);
        if Some(earliest) <= began_at_latest {
            Absence::BeforeStart
        } else if Some(earliest) <= expired_before {
            Absence::MarkerMayHaveExpired
        } else {
            Absence::Missing
        }
    }

    fn topic(&mut self, name: &str) -> Topic {
        if let Some(&topic) = self.remembered.get(name) {
            return topic;
        }
        let readings = || self.readings.iter().filter(|reading| matches(&reading.name, name));
        let is_read = readings().any(|reading| reading.is_current);
        let topic = Topic {
            is_covered: if self.named.is_empty() { is_read } else { self.named.contains(name) },
            // A source that began at the start has `None`, which is the least.
            began_at_latest: readings().map(|reading| reading.began_at_latest).min().flatten(),
        };
        if self.remembered.len() == MOST_REMEMBERED_TOPICS {
            self.remembered.clear();
        }
        self.remembered.insert(name.to_owned(), topic);
        topic
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BEGAN: u64 = 1000;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn event(topic: &str, due_at: u64) -> WrittenEvent {
        WrittenEvent::new(String::new(), topic.to_owned(), at(due_at), Some(at(5000)))
    }

    fn named(topic: &str, at_latest: bool) -> Record {
        Record {
            topic: crate::link::encode_topic(topic).into_owned(),
            named_by: Some("process".to_owned()),
            began_at: Some(crate::link::micros(at(BEGAN))),
            at_latest,
            ..Record::default()
        }
    }

    fn coverage(records: &[Record], skew: u64) -> Coverage {
        let row =
            |record: &Record| (format!("topic/{}", record.topic), serde_json::json!(record).to_string());
        let mut positions = BTreeMap::from_iter(records.iter().map(row));
        positions.insert("latest/kafka/cut-short".to_owned(), "chosen".to_owned());
        Coverage::new(BTreeSet::new(), &positions, None, at(9000), Duration::from_secs(skew))
    }

    #[test]
    fn it_covers_what_sources_name_or_bring_and_not_what_they_have_given_up() {
        let learned = Record { topic: "bound".to_owned(), is_learned: true, ..Record::default() };
        let given_up = Record { named_by: None, ..named("former", false) };
        let mut coverage = coverage(&[named("orders.>", false), named("a b", false), learned, given_up], 0);
        for (topic, is_covered) in
            [("orders.paid", true), ("a b", true), ("bound", true), ("orders", false), ("former", false)]
        {
            assert_eq!(matches!(coverage.scope(&event(topic, 0)), Ok(Scope::Within)), is_covered, "{topic}");
        }
    }

    #[test]
    fn an_event_from_before_a_start_at_latest_is_missing_only_if_another_source_reads_all() {
        let cut_short = Record { began_at: None, ..named("cut-short", false) };
        let mut coverage = coverage(&[named("a.*", true), named("a.all", false), cut_short], 0);
        assert!(matches!(coverage.absence(&event("a.new", BEGAN - 1), None), Absence::BeforeStart));
        assert!(matches!(coverage.absence(&event("a.new", BEGAN + 1), None), Absence::Missing));
        assert!(matches!(coverage.absence(&event("a.all", BEGAN - 1), None), Absence::Missing));
        assert!(matches!(coverage.absence(&event("cut-short", BEGAN + 1), None), Absence::BeforeStart));
    }

    #[test]
    fn a_start_at_latest_excuses_no_id_of_a_plain_list() {
        let mut coverage = coverage(&[named("old", false), named("added", true)], 0);
        let plain = WrittenEvent { topic: None, ..event("old", BEGAN - 1) };
        assert!(matches!(coverage.absence(&plain, None), Absence::Missing));
    }

    #[test]
    fn a_writers_clock_that_is_ahead_does_not_make_an_expired_marker_a_loss() {
        let mut coverage = coverage(&[named("t", false)], 300);
        let expired_before = Some(at(2000));
        assert!(matches!(coverage.absence(&event("t", 2299), expired_before), Absence::MarkerMayHaveExpired));
        assert!(matches!(coverage.absence(&event("t", 2301), expired_before), Absence::Missing));
    }
}
