use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;

use super::MemoryStore;
use crate::consumer::{Batch, Load, Received};
use crate::{Event, Result, Store};

/// One consumer's events in memory. [`MemoryInbox::received`](super::MemoryInbox::received) makes it.
#[derive(Clone, Debug)]
pub struct MemoryReceived {
    consumer: Arc<str>,
    store: MemoryStore,
    pub(super) markers: Arc<Mutex<BTreeSet<String>>>,
    positions: Arc<Mutex<BTreeMap<String, String>>>,
}

impl MemoryReceived {
    pub(super) fn new(consumer: &str) -> Self {
        let (store, markers, positions): (MemoryStore, _, _) = Default::default();
        store.0.lock().deletes_published = true;
        Self { consumer: consumer.into(), store, markers, positions }
    }

    /// The events that are neither handled nor dead, in their order.
    pub fn waiting(&self) -> Vec<Event> {
        self.store.unsent()
    }

    /// The dead events, in their order.
    pub fn dead(&self) -> Vec<Event> {
        self.store.dead()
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
        let (markers, mut contents) = (self.markers.lock(), self.store.0.lock());
        let new = batch.arrivals().iter().filter(|arrival| !markers.contains(arrival.event().id()));
        new.for_each(|arrival| contents.receive(arrival));
        let positions =
            batch.streams().filter_map(|(stream, position)| Some((stream.to_owned(), position?.to_owned())));
        self.positions.lock().extend(positions);
        Ok(())
    }

    async fn position(&self, stream: &str) -> Result<Option<String>> {
        Ok(self.positions.lock().get(stream).cloned())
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
