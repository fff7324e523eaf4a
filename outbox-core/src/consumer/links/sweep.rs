//! Visits the early events, beside the receivers. Every process does, since each may have other sources.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::admission::{Admission, KEYS_PER_READ};
use super::judge::{Judge, OnGap};
use super::progress::{Grace, Progress};
use super::topics::{Record, Topics};
use crate::consumer::backpressure::Backpressure;
use crate::consumer::calls::call;
use crate::engine::{Engine, Outage};
use crate::{RelayHandle, Result};

/// The least rest after a pass that found early events. It is longer if that took long.
const SHORTEST_REST: Duration = Duration::from_millis(100);
/// While none waits, this bounds how late it notices those that another process stores, or an operator's retry.
const LONGEST_REST: Duration = Duration::from_secs(1);

pub(in crate::consumer) struct Sweep {
    pub admission: Arc<Admission>,
    sources: Vec<Arc<Progress>>,
    backpressure: Arc<Backpressure>,
    on_gap: OnGap,
    grace: Grace,
    handle: RelayHandle,
    process: String,
    lease: Duration,
    /// When the last pass began that left no event waiting for a source.
    settled: watch::Sender<Option<Instant>>,
}

#[derive(Default)]
struct Memory {
    /// Since when the consumer has been able to take what an intake is sent.
    open_since: Option<Instant>,
    names_checked_at: Option<Instant>,
    outage: Outage,
}

/// What a pass has left.
#[derive(PartialEq)]
enum Left {
    Nothing,
    /// Only events that wait for an operator.
    Held,
    Waiting,
}

impl Sweep {
    pub(in crate::consumer) fn new(
        engine: &Engine,
        sources: Vec<Arc<Progress>>,
        backpressure: Arc<Backpressure>,
        on_gap: OnGap,
        grace: Grace,
    ) -> Self {
        let names = sources.iter().flat_map(|source| source.names.clone()).collect();
        Self {
            admission: Arc::new(Admission::new(Arc::clone(&backpressure.received), names)),
            sources,
            backpressure,
            on_gap,
            grace,
            handle: engine.handle.clone(),
            process: engine.id.clone(),
            lease: engine.options.lease,
            settled: watch::Sender::new(None),
        }
    }

    /// Waits until no early event that is stored by now waits for a source.
    pub(in crate::consumer) async fn settle(&self) {
        let asked = Some(Instant::now());
        self.admission.has_early.notify_one();
        drop(self.settled.subscribe().wait_for(|settled| *settled >= asked).await);
    }

    pub(in crate::consumer) async fn run(self: Arc<Self>) -> Infallible {
        let mut memory = Memory::default();
        loop {
            if !self.handle.health().has_lease {
                memory.open_since = None;
                sleep(SHORTEST_REST).await;
                continue;
            }
            let began = Instant::now();
            let left = match self.pass(&mut memory).await {
                Ok(left) => {
                    memory.outage.end();
                    left
                }
                Err(error) => {
                    memory.outage.note(&error, Instant::now());
                    memory.open_since = None;
                    sleep(LONGEST_REST).await;
                    continue;
                }
            };
            self.sources.iter().for_each(|source| source.set_awaited(left == Left::Waiting));
            if left != Left::Waiting {
                self.settled.send_replace(Some(began));
            }
            if left != Left::Nothing {
                self.handle.wake();
                sleep(SHORTEST_REST.max(began.elapsed() * 10)).await;
            }
            if left != Left::Waiting {
                let _ = timeout(LONGEST_REST, self.admission.has_early.notified()).await;
            }
        }
    }

    async fn pass(&self, memory: &mut Memory) -> Result<Left> {
        let received = &*self.admission.received;
        let open_since = *memory.open_since.get_or_insert_with(Instant::now);
        self.register_sources(memory).await?;
        let mut keys = call(received.early().keys(None, KEYS_PER_READ)).await?;
        if keys.is_empty() {
            return Ok(Left::Nothing);
        }
        // A full backlog refuses webhooks, and the predecessor may be among them.
        if !self.backpressure.has_room().await? {
            memory.open_since = None;
        }
        // This is read before the events are, so that whatever the positions cover is seen.
        let intake_caught_up = Instant::now().checked_sub(self.grace.of_queues);
        let positions = call(received.positions()).await?;
        let judge = Judge {
            consumer: received.consumer(),
            on_gap: self.on_gap,
            topics: self.admission.register.take_from(&positions),
            sources: self
                .sources
                .iter()
                .map(|source| (&source.names[..], source.standing(&positions)))
                .collect(),
            intake_caught_up: intake_caught_up
                .filter(|&time| memory.open_since.is_some() && time >= open_since),
            markers_expired_before: call(received.history()).await?.markers_expired_before,
        };

        let mut is_waiting = false;
        loop {
            let last = keys.get(KEYS_PER_READ - 1).cloned();
            is_waiting |= self.admission.release(keys, &judge.topics, &HashMap::new(), Some(&judge)).await?;
            let Some(last) = last else { return Ok(if is_waiting { Left::Waiting } else { Left::Held }) };
            keys = call(received.early().keys(Some(&last), KEYS_PER_READ)).await?;
        }
    }

    /// Stores what this process's sources name, and takes back what only processes that have ended named.
    async fn register_sources(&self, memory: &mut Memory) -> Result<()> {
        let register = &self.admission.register;
        let is_due = memory.names_checked_at.is_none_or(|at| at.elapsed() >= self.lease / 2);
        if !is_due && !register.last().is_some_and(|topics| self.has_news_for(&topics)) {
            return Ok(());
        }
        let named_by =
            Vec::from_iter(register.recent().await?.records().filter_map(|record| record.named_by.clone()));
        let mut ended =
            HashSet::<_>::from_iter(named_by.into_iter().filter(|process| *process != self.process));
        if !ended.is_empty() {
            for lease in call(self.admission.received.store().lease(None)).await?.live {
                ended.remove(&lease.relay);
            }
        }
        register.update(|topics| self.records(topics, &ended)).await?;
        memory.names_checked_at = Some(Instant::now());
        Ok(())
    }

    /// Whether a source has begun to read, and its records do not say so.
    fn has_news_for(&self, topics: &Topics) -> bool {
        let mut names =
            self.sources.iter().filter(|source| source.began().is_some()).flat_map(|source| &source.names);
        names.any(|name| topics.record(name).is_none_or(|record| record.began_at.is_none()))
    }

    fn records(&self, topics: &Topics, ended: &HashSet<String>) -> Vec<Record> {
        let is_named =
            |record: &Record| record.named_by.as_ref().is_some_and(|process| !ended.contains(process));
        let given_up = topics.records().filter(|record| !is_named(record));
        let mut records = HashMap::<_, _>::from_iter(
            given_up.map(|record| (&record.topic, Record { named_by: None, ..record.clone() })),
        );
        for (source, name) in
            self.sources.iter().flat_map(|source| source.names.iter().map(move |name| (source, name)))
        {
            let mut record = Record { is_learned: false, ..topics.to_change(name) };
            if !is_named(&record) {
                record.named_by = Some(self.process.clone());
            }
            if let Some(began) = source.began().filter(|_| record.began_at.is_none()) {
                record.began_at = Some(began.at);
                record.at_latest = began.at_latest;
            }
            records.insert(name, record);
        }
        records.into_values().collect()
    }
}
