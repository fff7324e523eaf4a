//! The writer's and the consumer's databases, as a process sees them over a bad link.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tokio::time::Instant;
use txoutbox_core::admin::Gap;
use txoutbox_core::consumer::{
    Batch, EarlyEvent, EarlyEvents, Fingerprint, History, Load, Received, Sighting, SkippedLimits,
};
use txoutbox_core::memory::MemoryReceived;
use txoutbox_core::store::{Change, Key, Lease, Leases, Read, Row, RowId, RowRef, Scope, Tail, Tails};
use txoutbox_core::{Result, Store, async_trait};

use super::world::{Defect, Process, World, number};

const CONSUMER: &str = "c";

impl World {
    pub(super) fn received(&self) -> MemoryReceived {
        self.inbox.received(CONSUMER)
    }

    fn tails(&self) -> &dyn Tails {
        self.outbox.tails().unwrap()
    }

    async fn insert(&self, batch: &Batch) -> Result<()> {
        self.received().insert(batch).await?;
        let mut state = self.state();
        for arrival in batch.arrivals() {
            let event = arrival.event();
            state.last_stored.insert(event.key().unwrap().parse().unwrap(), Instant::now());
            if arrival.early_rank().is_some() {
                state.note("an event was early");
            }
            if !event.id().starts_with("bridged") {
                state.tell(format_args!(
                    "stored {}, early at {:?}",
                    number(event.id()),
                    arrival.early_rank()
                ));
                let now = state.tick();
                state.entries[number(event.id())].stored.get_or_insert(now);
            }
        }
        Ok(())
    }
}

impl Process {
    fn table(&self) -> Arc<dyn Store> {
        if self.is_relay { Arc::new(self.world.outbox.clone()) } else { self.world.received().store() }
    }

    fn with_defects(&self, mut rows: Vec<Row>) -> Vec<Row> {
        for row in rows.iter_mut().filter(|_| self.world.has(Defect::EveryKeyedRowIsLinked)) {
            row.order_key = row.event.as_ref().unwrap().key().map(Key::new);
        }
        rows
    }
}

#[async_trait]
impl Store for Process {
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases> {
        self.call(self.table().lease(claim)).await
    }

    async fn fresh(&self, read: &Read) -> Result<Vec<Row>> {
        Ok(self.with_defects(self.call(self.table().fresh(read)).await?))
    }

    async fn due(&self, read: &Read) -> Result<Vec<Row>> {
        self.call(self.table().due(read)).await
    }

    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        if self.is_relay && changes.len() > 1 && self.fails("a relay died before it settled") {
            self.is_dying.store(true, SeqCst);
            self.frozen.store(true, SeqCst);
        }
        self.call(self.table().settle(changes)).await
    }

    async fn unblock(&self, scope: &Scope) -> Result<()> {
        self.call(self.table().unblock(scope)).await
    }

    async fn is_drained(&self) -> Result<bool> {
        self.table().is_drained().await
    }

    fn tails(&self) -> Option<&dyn Tails> {
        self.is_relay.then_some(self)
    }
}

#[async_trait]
impl Tails for Process {
    fn place(&self, row: RowId) -> i64 {
        self.world.tails().place(row)
    }

    async fn tails(&self, key_hashes: &[i64]) -> Result<HashMap<i64, String>> {
        self.call(self.world.tails().tails(key_hashes)).await
    }

    async fn links(&self, rows: &[RowId]) -> Result<Vec<String>> {
        let mut links = self.call(self.world.tails().links(rows)).await?;
        links.retain(|link| {
            match self.world.state().entries[number(link.split(' ').next().unwrap())].is_replayed {
                true => !self.world.has(Defect::ReplaysHaveNoLink),
                false => self.world.keeps_links,
            }
        });
        Ok(links)
    }

    async fn write(&self, tails: &[Tail<'_>], links: &[(RowId, &str)]) -> Result<()> {
        let writing = async {
            let written = links.iter().map(|(_, link)| number(link.split(' ').next().unwrap()));
            self.world.state().written.extend(written);
            self.world.tails().write(tails, links).await
        };
        self.call(writing).await
    }
}

#[async_trait]
impl Received for Process {
    fn consumer(&self) -> &str {
        CONSUMER
    }

    fn store(&self) -> Arc<dyn Store> {
        Arc::new(self.clone())
    }

    fn early(&self) -> &dyn EarlyEvents {
        self
    }

    async fn insert(&self, batch: &Batch) -> Result<()> {
        self.call(self.world.insert(batch)).await
    }

    async fn try_writing(&self) -> Result<()> {
        self.call(async { Ok(()) }).await
    }

    async fn positions(&self) -> Result<BTreeMap<String, String>> {
        self.call(self.world.received().positions()).await
    }

    async fn history(&self) -> Result<History> {
        self.call(self.world.received().history()).await
    }

    async fn record_gap(&self, gap: &Gap) -> Result<()> {
        self.world.require_lost(gap.event_id.as_ref().unwrap(), "no false gap");
        self.world.state().note("a gap");
        self.call(self.world.received().record_gap(gap)).await
    }

    async fn claim(&self, claims: &[(&str, Fingerprint)]) -> Result<()> {
        self.call(self.world.received().claim(claims)).await
    }

    async fn claims(&self, event_ids: &[&str]) -> Result<HashMap<String, Fingerprint>> {
        self.call(self.world.received().claims(event_ids)).await
    }

    async fn load(&self) -> Result<Load> {
        let mut load = self.call(self.world.received().load()).await?;
        if self.world.has(Defect::EarlyEventsFillTheBound) {
            load.rows += load.early_rows;
        }
        Ok(load)
    }

    async fn applied(&self, event_ids: &[&str]) -> Result<Vec<String>> {
        self.call(self.world.received().applied(event_ids)).await
    }

    async fn mark(&self, event_ids: &[&str]) -> Result<()> {
        self.call(self.world.received().mark(event_ids)).await
    }

    async fn skip(&self, event_ids: &[&str]) -> Result<()> {
        self.call(self.world.received().skip(if self.world.has(Defect::SkipsAreForgotten) {
            &[]
        } else {
            event_ids
        }))
        .await
    }

    async fn keep_skipped(&self, event_ids: &[&str]) -> Result<()> {
        self.world.received().keep_skipped(event_ids).await
    }

    async fn trim_skipped(&self, limits: &SkippedLimits) -> Result<u64> {
        self.world.received().trim_skipped(limits).await
    }

    async fn record_runs(&self, event_ids: &[&str], runs: u32) -> Result<()> {
        self.call(self.world.received().record_runs(event_ids, runs)).await
    }
}

#[async_trait]
impl EarlyEvents for Process {
    async fn look(&self, event_ids: &[&str], keys: &[&str]) -> Result<Sighting> {
        let keys = if self.world.has(Defect::EventsWithNoLinkDoNotQueue) { &[] } else { keys };
        self.call(self.world.received().early().look(event_ids, keys)).await
    }

    async fn keys(&self, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        let limit = if self.world.has(Defect::NobodySweeps) { 0 } else { limit };
        self.call(self.world.received().early().keys(after, limit)).await
    }

    async fn first(&self, keys: &[&str], limit: usize) -> Result<Vec<EarlyEvent>> {
        let mut events = self.call(self.world.received().early().first(keys, limit)).await?;
        if self.world.has(Defect::EarlyEventsGoInOrderOfArrival) {
            events.iter_mut().for_each(|event| event.rank = event.arrival);
        }
        Ok(events)
    }

    async fn admit(&self, event_ids: &[&str]) -> Result<()> {
        self.world.state().tell(format_args!("admitting {event_ids:?}"));
        self.call(self.world.received().early().admit(event_ids)).await
    }

    async fn note_missing(&self, event_ids: &[&str]) -> Result<()> {
        event_ids.iter().for_each(|id| self.world.require_lost(id, "no false wait"));
        self.call(self.world.received().early().note_missing(event_ids)).await
    }

    async fn mend_gaps(&self, event_ids: &[&str]) -> Result<()> {
        self.call(self.world.received().early().mend_gaps(event_ids)).await
    }
}
