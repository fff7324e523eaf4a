use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use async_trait::async_trait;

use super::MemoryStore;
use crate::admin::Gap;
use crate::consumer::{Batch, Fingerprint, History, Load, Received};
use crate::{Error, ErrorKind, Event, Result, Store};

/// One consumer's events in memory. [`MemoryInbox::received`](super::MemoryInbox::received) makes it.
#[derive(Clone, Debug)]
pub struct MemoryReceived {
    consumer: Arc<str>,
    store: MemoryStore,
    pub(super) markers: Arc<Mutex<BTreeSet<String>>>,
    records: Arc<Mutex<Records>>,
}

#[derive(Debug, Default)]
struct Records {
    positions: BTreeMap<String, String>,
    claims: HashMap<String, Fingerprint>,
    gaps: Vec<Gap>,
}

impl MemoryReceived {
    pub(super) fn new(consumer: &str) -> Self {
        let store = MemoryStore::new();
        store.0.lock().deletes_published = true;
        Self { consumer: consumer.into(), store, markers: Arc::default(), records: Arc::default() }
    }

    /// The events that are neither handled nor dead, in their order.
    pub fn waiting(&self) -> Vec<Event> {
        self.store.unsent()
    }

    /// The dead events, in their order.
    pub fn dead(&self) -> Vec<Event> {
        self.store.dead()
    }

    /// What its brokers have dropped before it was read.
    pub fn gaps(&self) -> Vec<Gap> {
        self.records.lock().gaps.clone()
    }

    /// Tries a dead or failing event again, with its attempts reset. Returns whether there was one.
    pub fn retry(&self, event_id: &str) -> bool {
        self.store.send_again_by_text(event_id)
    }

    /// Deletes an event, and marks it so that a copy is passed over. Returns whether there was one.
    pub fn discard(&self, event_id: &str) -> bool {
        let mut markers = self.markers.lock();
        let found = self.store.0.lock().remove(event_id);
        markers.extend(found.then(|| event_id.to_owned()));
        found
    }
}

#[async_trait]
impl Received for MemoryReceived {
    fn consumer(&self) -> &str {
        &self.consumer
    }

    fn store(&self) -> Arc<dyn Store> {
        Arc::new(self.store.clone())
    }

    async fn insert(&self, batch: &Batch) -> Result<()> {
        let markers = self.markers.lock();
        let mut contents = self.store.0.lock();
        let positions = &mut self.records.lock().positions;
        for (stream, _) in batch.streams() {
            let stored = positions.get(stream).map_or("", |stored| stored);
            if batch.expected(stream).is_some_and(|expected| expected != stored) {
                return Err(Error::new(ErrorKind::Conflict, "a stream's position has changed"));
            }
        }
        let new = batch.arrivals().iter().filter(|arrival| !markers.contains(arrival.event().id()));
        new.for_each(|arrival| contents.receive(arrival));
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
        Ok(History {
            has_had_events: has_markers || self.store.0.lock().load().rows > 0,
            has_lost_markers: false,
        })
    }

    async fn record_gap(&self, gap: &Gap) -> Result<()> {
        let gaps = &mut self.records.lock().gaps;
        if gaps.iter().all(|known| known.id != gap.id) {
            gaps.push(gap.clone());
        }
        Ok(())
    }

    async fn claim(&self, claims: &[(&str, Fingerprint)]) -> Result<()> {
        let markers = self.markers.lock();
        let contents = self.store.0.lock();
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
        Ok(self.store.0.lock().load())
    }

    async fn applied(&self, event_ids: &[&str]) -> Result<Vec<String>> {
        let markers = self.markers.lock();
        Ok(event_ids.iter().filter_map(|&id| markers.get(id).cloned()).collect())
    }

    async fn mark(&self, event_ids: &[&str]) -> Result<()> {
        self.markers.lock().extend(event_ids.iter().map(|&id| id.to_owned()));
        Ok(())
    }

    async fn record_runs(&self, event_ids: &[&str], runs: u32) -> Result<()> {
        let mut contents = self.store.0.lock();
        event_ids.iter().for_each(|id| contents.record_runs(id, runs));
        Ok(())
    }
}
