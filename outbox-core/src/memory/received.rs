use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use async_trait::async_trait;

use super::MemoryStore;
use super::early::EarlyRows;
use crate::admin::{Gap, Outcome};
use crate::consumer::{
    Batch, EarlyEvent, EarlyEvents, Fingerprint, History, Load, Presence, Received, Sighting, SkippedLimits,
};
use crate::{Error, ErrorKind, Event, Result, Store};

/// One consumer's events in memory. [`MemoryInbox::received`](super::MemoryInbox::received) makes it.
#[derive(Clone, Debug)]
pub struct MemoryReceived {
    consumer: Arc<str>,
    store: MemoryStore,
    pub(super) markers: Arc<Mutex<BTreeSet<String>>>,
    records: Arc<Mutex<Records>>,
    consumers: Weak<Consumers>,
}

/// An inbox's consumers, under each of their names.
pub(super) type Consumers = Mutex<HashMap<String, MemoryReceived>>;

#[derive(Debug, Default)]
struct Records {
    positions: BTreeMap<String, String>,
    claims: HashMap<String, Fingerprint>,
    gaps: Vec<Gap>,
    early: EarlyRows,
    /// The events that were skipped, and those that are missing.
    passed: HashMap<String, Presence>,
    /// The events whose markers a discard has left.
    discarded: BTreeSet<String>,
}

impl MemoryReceived {
    /// The consumer of this name, which is new if there is none.
    pub(super) fn among(consumers: &Arc<Consumers>, name: &str) -> Self {
        let new = || {
            let store = MemoryStore::new();
            store.contents.lock().deletes_published = true;
            let consumers = Arc::downgrade(consumers);
            Self { consumer: name.into(), store, markers: Arc::default(), records: Arc::default(), consumers }
        };
        consumers.lock().entry(name.to_owned()).or_insert_with(new).clone()
    }

    /// The events that are neither handled nor dead, in their order. Those that wait for a predecessor come last.
    pub fn waiting(&self) -> Vec<Event> {
        let mut waiting = self.store.unsent();
        waiting.extend(self.records.lock().early.arrivals().map(|arrival| arrival.event().clone()));
        waiting
    }

    /// The dead events, in their order.
    pub fn dead(&self) -> Vec<Event> {
        self.store.dead()
    }

    /// What its brokers have lost.
    pub fn gaps(&self) -> Vec<Gap> {
        self.records.lock().gaps.clone()
    }

    /// Tries a dead, failing or skipped event again, with its attempts reset, or lets an early one go on. Returns whether there
    /// was one.
    pub fn retry(&self, event_id: &str) -> bool {
        self.admit_now(&[event_id]) > 0 || self.store.send_again_by_text(event_id)
    }

    fn admit_now(&self, event_ids: &[&str]) -> usize {
        let mut contents = self.store.contents.lock();
        let early = &mut self.records.lock().early;
        event_ids.iter().filter_map(|id| early.remove(id)).map(|arrival| contents.receive(&arrival)).count()
    }

    /// Deletes an event, and marks it so that a copy is passed over. Returns whether there was one.
    pub fn discard(&self, event_id: &str) -> bool {
        let mut markers = self.markers.lock();
        let has_row = self.store.contents.lock().remove(event_id);
        let found = has_row || self.records.lock().early.remove(event_id).is_some();
        if found && markers.insert(event_id.to_owned()) {
            self.records.lock().discarded.insert(event_id.to_owned());
        }
        found
    }
}

#[async_trait]
impl Received for MemoryReceived {
    fn consumer(&self) -> &str {
        &self.consumer
    }

    fn formerly(&self, former: &str) -> Result<Arc<dyn Received>> {
        let Some(consumers) = self.consumers.upgrade() else { return Ok(Arc::new(self.clone())) };
        let former = Self::among(&consumers, former);
        if former.consumer != self.consumer && !self.markers.lock().is_empty() {
            return Err(Error::new(ErrorKind::Config, "this name has handled events of its own"));
        }
        consumers.lock().insert(self.consumer.to_string(), former.clone());
        Ok(Arc::new(former))
    }

    fn store(&self) -> Arc<dyn Store> {
        Arc::new(self.store.clone())
    }

    fn early(&self) -> &dyn EarlyEvents {
        self
    }

    async fn insert(&self, batch: &Batch) -> Result<()> {
        let markers = self.markers.lock();
        let mut contents = self.store.contents.lock();
        let Records { positions, early, .. } = &mut *self.records.lock();
        for (stream, _) in batch.streams() {
            let stored = positions.get(stream).map_or("", |stored| stored);
            if batch.expected(stream).is_some_and(|expected| expected != stored) {
                return Err(Error::new(ErrorKind::Conflict, "a stream's position has changed"));
            }
        }
        let new = || batch.arrivals().iter().filter(|arrival| !markers.contains(arrival.event().id()));
        if new().any(|arrival| arrival.early_rank().is_none() && early.has(arrival.event().id())) {
            return Err(Error::new(ErrorKind::Conflict, "one of the events is early"));
        }
        for arrival in new() {
            match arrival.early_rank() {
                Some(_) if contents.has(arrival.event().id()) => {}
                Some(rank) => early.add(arrival, rank),
                None => contents.receive(arrival),
            }
        }
        positions
            .extend(batch.streams().filter_map(|(stream, to)| Some((stream.to_owned(), to?.to_owned()))));
        Ok(())
    }

    async fn try_writing(&self) -> Result<()> {
        Ok(())
    }

    async fn positions(&self) -> Result<BTreeMap<String, String>> {
        Ok(self.records.lock().positions.clone())
    }

    /// No marker ever expires here.
    async fn history(&self) -> Result<History> {
        let has_markers = !self.markers.lock().is_empty();
        let load = self.load().await?;
        Ok(History {
            has_had_events: has_markers || load.rows + load.early_rows > 0,
            markers_expired_before: None,
        })
    }

    async fn record_gap(&self, gap: &Gap) -> Result<()> {
        let markers = self.markers.lock();
        let contents = self.store.contents.lock();
        let Records { gaps, early, .. } = &mut *self.records.lock();
        let has_come = |id: &String| markers.contains(id) || contents.has(id) || early.has(id);
        if gaps.iter().all(|known| known.id != gap.id) && !gap.event_id.as_ref().is_some_and(has_come) {
            gaps.push(gap.clone());
        }
        Ok(())
    }

    async fn claim(&self, claims: &[(&str, Fingerprint)]) -> Result<()> {
        let markers = self.markers.lock();
        let contents = self.store.contents.lock();
        let mut records = self.records.lock();
        for &(id, fingerprint) in claims.iter().filter(|(id, _)| !markers.contains(*id) && !contents.has(id))
        {
            records.claims.entry(id.to_owned()).or_insert(fingerprint);
        }
        Ok(())
    }

    async fn claims(&self, event_ids: &[&str]) -> Result<HashMap<String, Fingerprint>> {
        let claims = &self.records.lock().claims;
        Ok(event_ids.iter().filter_map(|&id| Some((id.to_owned(), *claims.get(id)?))).collect())
    }

    async fn load(&self) -> Result<Load> {
        let contents = self.store.contents.lock();
        let mut load = contents.load();
        for arrival in self.records.lock().early.arrivals() {
            load.early_rows += 1;
            load.early_bytes += arrival.event().size() as u64;
        }
        Ok(load)
    }

    async fn applied(&self, event_ids: &[&str]) -> Result<Vec<String>> {
        let markers = self.markers.lock();
        Ok(event_ids.iter().filter_map(|&id| markers.get(id).cloned()).collect())
    }

    async fn outcomes(&self, event_ids: &[&str]) -> Result<HashMap<String, Outcome>> {
        let markers = self.markers.lock();
        let contents = self.store.contents.lock();
        let Records { early, passed, discarded, .. } = &*self.records.lock();
        let outcome = |id: &str| {
            if discarded.contains(id) {
                Some(Outcome::Discarded)
            } else if markers.contains(id) {
                Some(Outcome::Applied)
            } else if contents.has(id) && !contents.is_skipped(id) || early.has(id) {
                Some(Outcome::Waiting)
            } else {
                (passed.get(id) == Some(&Presence::Admitted)).then_some(Outcome::Skipped)
            }
        };
        Ok(event_ids.iter().filter_map(|&id| Some((id.to_owned(), outcome(id)?))).collect())
    }

    async fn mark(&self, event_ids: &[&str]) -> Result<()> {
        self.markers.lock().extend(event_ids.iter().map(|&id| id.to_owned()));
        Ok(())
    }

    async fn skip(&self, event_ids: &[&str]) -> Result<()> {
        self.records.lock().passed.extend(event_ids.iter().map(|&id| (id.to_owned(), Presence::Admitted)));
        Ok(())
    }

    async fn keep_skipped(&self, event_ids: &[&str]) -> Result<()> {
        let mut contents = self.store.contents.lock();
        event_ids.iter().for_each(|id| contents.keep_skipped(id));
        Ok(())
    }

    async fn trim_skipped(&self, limits: &SkippedLimits) -> Result<u64> {
        Ok(self.store.contents.lock().trim_skipped(limits))
    }

    async fn record_runs(&self, event_ids: &[&str], runs: u32) -> Result<()> {
        let mut contents = self.store.contents.lock();
        event_ids.iter().for_each(|id| contents.record_runs(id, runs));
        Ok(())
    }
}

#[async_trait]
impl EarlyEvents for MemoryReceived {
    async fn look(&self, event_ids: &[&str], keys: &[&str]) -> Result<Sighting> {
        let markers = self.markers.lock();
        let contents = self.store.contents.lock();
        let Records { early, passed, gaps, .. } = &*self.records.lock();
        let presence = |id: &str| {
            let admitted = (markers.contains(id) || contents.has(id)).then_some(Presence::Admitted);
            admitted.max(early.has(id).then_some(Presence::Early)).max(passed.get(id).copied())
        };
        Ok(Sighting {
            events: event_ids.iter().filter_map(|&id| Some((id.to_owned(), presence(id)?))).collect(),
            last_ranks: keys
                .iter()
                .filter_map(|&key| Some((key.to_owned(), early.last_rank(key)?)))
                .collect(),
            has_gaps: gaps.iter().any(|gap| gap.event_id.is_some()),
        })
    }

    async fn keys(&self, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        Ok(self.records.lock().early.keys_after(after).take(limit).cloned().collect())
    }

    async fn first(&self, keys: &[&str], limit: usize) -> Result<Vec<EarlyEvent>> {
        let early = &self.records.lock().early;
        Ok(keys.iter().flat_map(|key| early.of_key(key).take(limit)).collect())
    }

    async fn admit(&self, event_ids: &[&str]) -> Result<()> {
        self.admit_now(event_ids);
        Ok(())
    }

    async fn note_missing(&self, event_ids: &[&str]) -> Result<()> {
        let passed = &mut self.records.lock().passed;
        for &id in event_ids {
            passed.entry(id.to_owned()).or_insert(Presence::Missing);
        }
        Ok(())
    }

    async fn mend_gaps(&self, event_ids: &[&str]) -> Result<()> {
        self.records
            .lock()
            .gaps
            .retain(|gap| gap.event_id.as_deref().is_none_or(|id| !event_ids.contains(&id)));
        Ok(())
    }
}
