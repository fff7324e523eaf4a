//! A consumer's database in memory, which can be restored, and which one process can lose.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::Mutex;
use txoutbox_core::admin::{Gap, Rewind, StreamStatus};
use txoutbox_core::consumer::{
    Batch, EarlyEvent, EarlyEvents, Fingerprint, History, Load, Received, Sighting, SkippedLimits,
};
use txoutbox_core::memory::{MemoryInbox, MemoryReceived};
use txoutbox_core::store::{Change, Lease, Leases, Read, Row, RowRef, Scope};
use txoutbox_core::{Error, ErrorKind, Event, PublishError, Publisher, Result, Store, async_trait};

/// An effect keeps only this much of its payload.
const NAME_BYTES: usize = 20;

pub(super) struct Contents {
    pub received: MemoryReceived,
    /// The start of each applied event's payload.
    pub effects: Vec<String>,
    markers: Vec<String>,
    pub has_lost_markers: bool,
    pub largest_batch: usize,
    /// How many messages have been offered, repeats included.
    pub arrivals: usize,
}

/// What a consumer with no waiting event has stored.
pub(super) struct Backup {
    positions: BTreeMap<String, String>,
    markers: Vec<String>,
    effects: Vec<String>,
}

/// One process's link to the database.
#[derive(Clone)]
pub(super) struct Database {
    consumer: Arc<str>,
    pub contents: Arc<Mutex<Contents>>,
    pub is_cut_off: Arc<AtomicBool>,
}

impl Database {
    pub(super) fn new(consumer: &str) -> Self {
        let contents = Contents {
            received: MemoryInbox::<()>::new().received(consumer),
            effects: Vec::new(),
            markers: Vec::new(),
            has_lost_markers: false,
            largest_batch: 0,
            arrivals: 0,
        };
        Self { consumer: consumer.into(), contents: Arc::new(contents.into()), is_cut_off: Arc::default() }
    }

    pub(super) fn another_link(&self) -> Self {
        Self { is_cut_off: Arc::default(), ..self.clone() }
    }

    pub(super) fn memory(&self) -> MemoryReceived {
        self.contents.lock().received.clone()
    }

    fn reach(&self) -> Result<MemoryReceived> {
        if self.is_cut_off.load(Relaxed) {
            return Err(Error::new(ErrorKind::Unavailable, "this process has lost its database"));
        }
        Ok(self.memory())
    }

    pub(super) async fn back_up(&self) -> Backup {
        let positions = self.memory().positions().await.unwrap();
        let contents = self.contents.lock();
        Backup { positions, markers: contents.markers.clone(), effects: contents.effects.clone() }
    }

    pub(super) async fn restore(&self, Backup { positions, markers, effects }: Backup) {
        let received = MemoryInbox::<()>::new().received(&self.consumer);
        let mut batch = Batch::new();
        positions.into_iter().for_each(|(stream, position)| batch.set_position(&stream, position));
        received.insert(&batch).await.unwrap();
        received.mark(&Vec::from_iter(markers.iter().map(String::as_str))).await.unwrap();
        let mut contents = self.contents.lock();
        contents.received = received;
        contents.markers = markers;
        contents.effects = effects;
    }

    pub(super) async fn logs(&self) -> Vec<StreamStatus> {
        let positions = self.memory().positions().await.unwrap();
        positions.iter().filter_map(|(stream, stored)| StreamStatus::read(stream, stored)).collect()
    }

    pub(super) async fn rewind(&self, to: &Rewind) {
        let positions = self.memory().positions().await.unwrap();
        let mut batch = Batch::new();
        for StreamStatus { stream, .. } in self.logs().await {
            batch.set_position(&stream, to.request(&stream, &positions[&stream]).unwrap());
        }
        self.memory().insert(&batch).await.unwrap();
    }
}

/// The consumer forwards to this.
#[async_trait]
impl Publisher for Database {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        let payload = event.payload().map_or(&[][..], |payload| &payload[..payload.len().min(NAME_BYTES)]);
        self.contents.lock().effects.push(String::from_utf8_lossy(payload).trim_end().to_owned());
        Ok(())
    }
}

#[async_trait]
impl Received for Database {
    fn consumer(&self) -> &str {
        &self.consumer
    }

    fn store(&self) -> Arc<dyn Store> {
        Arc::new(self.clone())
    }

    fn early(&self) -> &dyn EarlyEvents {
        self
    }

    async fn insert(&self, batch: &Batch) -> Result<()> {
        self.reach()?.insert(batch).await?;
        let bytes = batch.arrivals().iter().map(|arrival| arrival.event().size()).sum();
        let mut contents = self.contents.lock();
        contents.largest_batch = contents.largest_batch.max(bytes);
        contents.arrivals += batch.arrivals().len();
        Ok(())
    }

    async fn try_writing(&self) -> Result<()> {
        self.reach().map(drop)
    }

    async fn positions(&self) -> Result<BTreeMap<String, String>> {
        self.reach()?.positions().await
    }

    async fn history(&self) -> Result<History> {
        let mut history = self.reach()?.history().await?;
        history.markers_expired_before = self.contents.lock().has_lost_markers.then(SystemTime::now);
        Ok(history)
    }

    async fn record_gap(&self, gap: &Gap) -> Result<()> {
        self.reach()?.record_gap(gap).await
    }

    async fn claim(&self, claims: &[(&str, Fingerprint)]) -> Result<()> {
        self.reach()?.claim(claims).await
    }

    async fn claims(&self, event_ids: &[&str]) -> Result<HashMap<String, Fingerprint>> {
        self.reach()?.claims(event_ids).await
    }

    async fn load(&self) -> Result<Load> {
        self.reach()?.load().await
    }

    async fn applied(&self, event_ids: &[&str]) -> Result<Vec<String>> {
        self.reach()?.applied(event_ids).await
    }

    async fn mark(&self, event_ids: &[&str]) -> Result<()> {
        self.reach()?.mark(event_ids).await?;
        self.contents.lock().markers.extend(event_ids.iter().map(|&id| id.to_owned()));
        Ok(())
    }

    async fn skip(&self, event_ids: &[&str]) -> Result<()> {
        self.reach()?.skip(event_ids).await
    }

    async fn keep_skipped(&self, event_ids: &[&str]) -> Result<()> {
        self.reach()?.keep_skipped(event_ids).await
    }

    async fn trim_skipped(&self, limits: &SkippedLimits) -> Result<u64> {
        self.reach()?.trim_skipped(limits).await
    }

    async fn record_runs(&self, event_ids: &[&str], runs: u32) -> Result<()> {
        self.reach()?.record_runs(event_ids, runs).await
    }
}

#[async_trait]
impl EarlyEvents for Database {
    async fn look(&self, event_ids: &[&str], keys: &[&str]) -> Result<Sighting> {
        self.reach()?.early().look(event_ids, keys).await
    }

    async fn keys(&self, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        self.reach()?.early().keys(after, limit).await
    }

    async fn first(&self, keys: &[&str], limit: usize) -> Result<Vec<EarlyEvent>> {
        self.reach()?.early().first(keys, limit).await
    }

    async fn admit(&self, event_ids: &[&str]) -> Result<()> {
        self.reach()?.early().admit(event_ids).await
    }

    async fn note_missing(&self, event_ids: &[&str]) -> Result<()> {
        self.reach()?.early().note_missing(event_ids).await
    }

    async fn mend_gaps(&self, event_ids: &[&str]) -> Result<()> {
        self.reach()?.early().mend_gaps(event_ids).await
    }
}

#[async_trait]
impl Store for Database {
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases> {
        self.reach()?.store().lease(claim).await
    }

    async fn fresh(&self, read: &Read) -> Result<Vec<Row>> {
        self.reach()?.store().fresh(read).await
    }

    async fn due(&self, read: &Read) -> Result<Vec<Row>> {
        self.reach()?.store().due(read).await
    }

    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        self.reach()?.store().settle(changes).await
    }

    async fn unblock(&self, scope: &Scope) -> Result<()> {
        self.reach()?.store().unblock(scope).await
    }

    async fn is_drained(&self) -> Result<bool> {
        self.reach()?.store().is_drained().await
    }
}
