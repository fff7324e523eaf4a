//! Which topics a consumer reads, and since when. Its processes may name different ones, so the records are stored, as
//! positions are.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::consumer::arrival::Arrival;
use crate::consumer::batch::Batch;
use crate::consumer::calls::call;
use crate::consumer::received::Received;
use crate::link::{Entry, Link, encode_topic};
use crate::{Error, ErrorKind, Result};

const ROW_PREFIX: &str = "topic/";
/// A producer may put an id in its routing keys.
const MOST_RECORDS: usize = 1000;
const READ_INTERVAL: Duration = Duration::from_secs(2);
/// Other processes may be writing the same records.
const TRIES: usize = 5;

/// What is stored of one topic. Times are as in a link.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    /// As a link spells it. One that a source names may have wildcards.
    pub topic: String,
    /// The lease of a process with a source that names it.
    pub named_by: Option<String>,
    /// Its events come though no source names it, as through a queue's bindings.
    pub is_learned: bool,
    /// When a source that names it first read it.
    pub began_at: Option<i64>,
    /// Whether that source passed over what the topic held.
    pub at_latest: bool,
    /// When the earliest of the linked events that have come was sent.
    pub earliest: Option<i64>,
}

impl Record {
    /// Returns `None` for a stored position of any other kind.
    pub(crate) fn decode(stored: &str) -> Option<Self> {
        serde_json::from_str::<Self>(stored).ok().filter(|record| !record.topic.is_empty())
    }
}

/// Whether a source's `name` stands for `topic`. Between dots, `*` is any one part, and a last `>` is one or more.
pub(crate) fn matches(name: &str, topic: &str) -> bool {
    let mut parts = topic.split('.');
    for wanted in name.split('.') {
        match (wanted, parts.next()) {
            (_, None) => return false,
            (">", Some(_)) if name.ends_with('>') => return true,
            (_, Some(part)) if wanted != "*" && wanted != part => return false,
            _ => {}
        }
    }
    parts.next().is_none()
}

/// The records at one time.
#[derive(Default)]
pub(super) struct Topics {
    /// Each has the text that the database has for it.
    records: BTreeMap<String, (Record, String)>,
    /// What the sources of this process name, and then those of the others.
    names: Vec<String>,
}

impl Topics {
    pub(super) fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values().map(|(record, _)| record)
    }

    pub(super) fn record(&self, name: &str) -> Option<&Record> {
        self.records.get(name).map(|(record, _)| record)
    }

    /// The topic's record, or a new one.
    pub(super) fn to_change(&self, name: &str) -> Record {
        self.record(name).cloned().unwrap_or_else(|| Record { topic: name.to_owned(), ..Record::default() })
    }

    /// The name under which a source reads `topic`.
    pub(super) fn name_of(&self, topic: &str) -> Option<&str> {
        self.names.iter().map(String::as_str).find(|name| matches(name, topic))
    }

    pub(super) fn has_names(&self) -> bool {
        !self.names.is_empty()
    }

    /// The predecessors that the consumer should see.
    pub(super) fn counted<'l>(&self, link: &'l Link) -> impl Iterator<Item = Entry<'l>> {
        let own = link.own().topic;
        link.predecessors().filter(move |entry| {
            entry.topic == own
                || self.name_of(entry.topic).is_some()
                || self.record(entry.topic).is_some_and(|record| record.is_learned)
        })
    }

    /// The records that these arrivals change.
    pub(super) fn taught_by(&self, arrivals: &[Arrival]) -> Vec<Record> {
        let mut earliest = BTreeMap::new();
        for event in arrivals.iter().map(Arrival::event) {
            let own = event.own_link().map(Link::own);
            let topic = own.map_or_else(|| encode_topic(event.topic()), |own| own.topic.into());
            let time: &mut Option<i64> = earliest.entry(topic).or_default();
            *time = time.iter().copied().chain(own.map(|own| own.sent_at)).min();
        }
        let mut changed = BTreeMap::new();
        for (topic, time) in &earliest {
            let name = self.name_of(topic);
            let is_full = self.records.len() + changed.len() >= MOST_RECORDS;
            if name.is_none() && is_full && self.record(topic).is_none() {
                continue;
            }
            let stored_as = name.unwrap_or(topic);
            let record = changed.entry(stored_as).or_insert_with(|| self.to_change(stored_as));
            record.is_learned = name.is_none();
            record.earliest = record.earliest.into_iter().chain(*time).min();
        }
        changed.into_values().collect()
    }
}

/// Reads and writes the records, and keeps a recent copy.
pub(super) struct Register {
    received: Arc<dyn Received>,
    own_names: Vec<String>,
    last: Mutex<Option<(Instant, Arc<Topics>)>>,
}

impl Register {
    pub(super) fn new(received: Arc<dyn Received>, own_names: Vec<String>) -> Self {
        Self { received, own_names, last: Mutex::default() }
    }

    /// The records as they were last read, however long ago.
    pub(super) fn last(&self) -> Option<Arc<Topics>> {
        self.last.lock().as_ref().map(|(_, topics)| Arc::clone(topics))
    }

    pub(super) async fn recent(&self) -> Result<Arc<Topics>> {
        let last = self.last.lock().clone();
        match last {
            Some((read_at, topics)) if read_at.elapsed() < READ_INTERVAL => Ok(topics),
            _ => Ok(self.take_from(&call(self.received.positions()).await?)),
        }
    }

    /// Keeps the records among positions that have just been read.
    pub(super) fn take_from(&self, positions: &BTreeMap<String, String>) -> Arc<Topics> {
        let mut topics = Topics { names: self.own_names.clone(), ..Topics::default() };
        for (record, stored) in
            positions.values().filter_map(|stored| Some((Record::decode(stored)?, stored)))
        {
            if record.named_by.is_some() && !self.own_names.contains(&record.topic) {
                topics.names.push(record.topic.clone());
            }
            topics.records.insert(record.topic.clone(), (record, stored.clone()));
        }
        let topics = Arc::new(topics);
        *self.last.lock() = Some((Instant::now(), Arc::clone(&topics)));
        topics
    }

    /// Stores the records that `change` returns. It is asked again if another process has changed one of them.
    pub(super) async fn update(&self, change: impl Fn(&Topics) -> Vec<Record>) -> Result<Arc<Topics>> {
        let mut topics = self.recent().await?;
        let mut error = Error::new(ErrorKind::Unavailable, "cannot store which topics the consumer reads");
        for _ in 0..TRIES {
            let mut batch = Batch::new();
            for record in change(&topics).iter().filter(|record| topics.record(&record.topic) != Some(record))
            {
                let stored = topics.records.get(&record.topic).map_or("", |(_, stored)| stored);
                let row = format!("{ROW_PREFIX}{}", record.topic);
                batch.replace_position(&row, stored, serde_json::json!(record).to_string());
            }
            if batch.streams().next().is_none() {
                return Ok(topics);
            }
            let written = call(self.received.insert(&batch)).await;
            topics = self.take_from(&call(self.received.positions()).await?);
            match written {
                Ok(()) => return Ok(topics),
                Err(cause) => error = error.with_source(cause),
            }
        }
        Err(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stands_for_its_topics_and_no_others() {
        for (name, topics, others) in [
            ("orders", &["orders"][..], &["orders.paid", "order", ""][..]),
            ("orders.*", &["orders.paid"], &["orders", "orders.paid.eu", "other.paid"]),
            ("*.paid", &["orders.paid"], &["paid", "orders.sent"]),
            ("orders.>", &["orders.paid", "orders.paid.eu"], &["orders"]),
            (">", &["orders", "orders.paid"], &[]),
        ] {
            assert!(topics.iter().all(|topic| matches(name, topic)), "{name}");
            assert!(!others.iter().any(|topic| matches(name, topic)), "{name}");
        }
    }
}
