//! The consumer's database, as one process sees it over a bad link.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures::future::BoxFuture;
use tokio::time::{Instant, sleep};
use txoutbox_core::admin::Gap;
use txoutbox_core::consumer::{
    Batch, EarlyEvent, EarlyEvents, Fingerprint, History, Load, Received, Sighting, SkippedLimits,
};
use txoutbox_core::inbox::{Marker, Transactions, Work};
use txoutbox_core::store::{Change, Lease, Leases, Read, Row, RowRef, Scope};
use txoutbox_core::{BoxError, Error, ErrorKind, Inbox, Result, Store, async_trait};

use super::world::{Defect, LARGEST_BATCH, PARTITIONS, Process, World, injected, latency, number};

impl Process {
    /// The server does its part in a task of its own, even if the caller has died or given up.
    async fn call<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: impl FnOnce(Arc<World>) -> F,
    ) -> Result<T> {
        self.pause(latency()).await;
        let is_down = self.world.state().database_down || self.is_cut_off.load(SeqCst);
        if is_down || self.world.state().fault("database error") {
            return Err(injected());
        }
        let work = work(Arc::clone(&self.world));
        let is_late = fastrand::u8(..10) == 0 && self.world.state().fault("late write");
        let (answer, server) = tokio::sync::oneshot::channel();
        let task = tokio::spawn(async move {
            sleep(latency() * if is_late { 100 } else { 1 }).await;
            drop(answer.send(work.await));
        });
        self.world.state().tasks.push(task.abort_handle());
        if is_late {
            return Err(injected());
        }
        let result = server.await.unwrap_or_else(|_| Err(injected()));
        self.pause(latency()).await;
        if self.world.state().fault("success reported as failure") { Err(injected()) } else { result }
    }

    fn has(&self, defect: Defect) -> bool {
        self.world.defect == Some(defect)
    }
}

fn owned(ids: &[&str]) -> Vec<String> {
    ids.iter().map(|&id| id.to_owned()).collect()
}

fn borrowed(ids: &[String]) -> Vec<&str> {
    ids.iter().map(String::as_str).collect()
}

async fn insert(world: Arc<World>, mut batch: Batch) -> Result<()> {
    let streams: Vec<_> = batch.streams().map(|(stream, _)| stream.to_owned()).collect();
    let is_taken = || streams.iter().any(|stream| world.state().inserting.contains(stream));
    while is_taken() {
        world.state().note("overlapping intakes");
        if world.defect == Some(Defect::IntakesDoNotTakeTurns) {
            // As when one has reserved its ids, and the other takes the first rows.
            let arrivals = std::mem::take(&mut batch).arrivals().to_vec();
            arrivals.into_iter().rev().for_each(|arrival| batch.push("", arrival));
            break;
        }
        sleep(latency()).await;
    }
    world.state().inserting.extend(streams.iter().cloned());
    sleep(latency()).await;
    let inserted = world.received().insert(&batch).await;
    world.state().inserting.retain(|stream| !streams.contains(stream));
    inserted.inspect_err(|_| world.state().note("a stale position"))?;
    let rows = world.received().load().await?.rows as usize;
    let mut state = world.state();
    for arrival in batch.arrivals() {
        state.entries[number(arrival.event())].stored = true;
        // Each of three processes may use all the room that it has seen, and one batch more.
        state.require(
            rows <= 3 * (world.hard_bound + LARGEST_BATCH + PARTITIONS),
            "bounded",
            number(arrival.event()),
        );
    }
    Ok(())
}

#[async_trait]
impl Received for Process {
    fn consumer(&self) -> &str {
        "c"
    }

    fn store(&self) -> Arc<dyn Store> {
        Arc::new(self.clone())
    }

    fn early(&self) -> &dyn EarlyEvents {
        self
    }

    async fn insert(&self, batch: &Batch) -> Result<()> {
        let inserting = self.call(|world| insert(world, batch.clone())).await;
        if self.has(Defect::IntakeAnswersBeforeItCommits) { Ok(()) } else { inserting }
    }

    async fn try_writing(&self) -> Result<()> {
        self.call(|_| async { Ok(()) }).await
    }

    async fn positions(&self) -> Result<BTreeMap<String, String>> {
        self.call(|world| async move { world.received().positions().await }).await
    }

    async fn history(&self) -> Result<History> {
        self.call(|world| async move { world.received().history().await }).await
    }

    async fn record_gap(&self, gap: &Gap) -> Result<()> {
        let gap = gap.clone();
        self.call(|world| async move { world.received().record_gap(&gap).await }).await
    }

    async fn claim(&self, claims: &[(&str, Fingerprint)]) -> Result<()> {
        let claims = Vec::from_iter(claims.iter().map(|&(id, claim)| (id.to_owned(), claim)));
        self.call(|world| async move {
            world.received().claim(&Vec::from_iter(claims.iter().map(|(id, claim)| (&**id, *claim)))).await
        })
        .await
    }

    async fn claims(&self, event_ids: &[&str]) -> Result<HashMap<String, Fingerprint>> {
        let ids = owned(event_ids);
        self.call(|world| async move { world.received().claims(&borrowed(&ids)).await }).await
    }

    async fn load(&self) -> Result<Load> {
        let load = self.call(|world| async move { world.received().load().await }).await?;
        if load.rows as usize >= self.world.hard_bound {
            self.world.state().note("hard bound");
        }
        Ok(if self.has(Defect::IntakeUndercounts) { Load::default() } else { load })
    }

    async fn applied(&self, event_ids: &[&str]) -> Result<Vec<String>> {
        let ids = owned(event_ids);
        self.call(|world| async move { world.received().applied(&borrowed(&ids)).await }).await
    }

    async fn mark(&self, event_ids: &[&str]) -> Result<()> {
        self.world.received().mark(event_ids).await
    }

    async fn skip(&self, event_ids: &[&str]) -> Result<()> {
        self.world.received().skip(event_ids).await
    }

    async fn keep_skipped(&self, event_ids: &[&str]) -> Result<()> {
        self.world.received().keep_skipped(event_ids).await
    }

    async fn trim_skipped(&self, limits: &SkippedLimits) -> Result<u64> {
        self.world.received().trim_skipped(limits).await
    }

    async fn record_runs(&self, event_ids: &[&str], runs: u32) -> Result<()> {
        self.world.state().note("a run written down");
        let ids = owned(event_ids);
        self.call(|world| async move { world.received().record_runs(&borrowed(&ids), runs).await }).await
    }
}

#[async_trait]
impl EarlyEvents for Process {
    async fn look(&self, event_ids: &[&str], keys: &[&str]) -> Result<Sighting> {
        let (ids, keys) = (owned(event_ids), owned(keys));
        self.call(
            |world| async move { world.received().early().look(&borrowed(&ids), &borrowed(&keys)).await },
        )
        .await
    }

    async fn keys(&self, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        let after = after.map(str::to_owned);
        self.call(|world| async move { world.received().early().keys(after.as_deref(), limit).await }).await
    }

    async fn first(&self, keys: &[&str], limit: usize) -> Result<Vec<EarlyEvent>> {
        let keys = owned(keys);
        self.call(|world| async move { world.received().early().first(&borrowed(&keys), limit).await }).await
    }

    async fn admit(&self, event_ids: &[&str]) -> Result<()> {
        let ids = owned(event_ids);
        self.call(|world| async move { world.received().early().admit(&borrowed(&ids)).await }).await
    }

    async fn note_missing(&self, event_ids: &[&str]) -> Result<()> {
        let ids = owned(event_ids);
        self.call(|world| async move { world.received().early().note_missing(&borrowed(&ids)).await }).await
    }

    async fn mend_gaps(&self, event_ids: &[&str]) -> Result<()> {
        let ids = owned(event_ids);
        self.call(|world| async move { world.received().early().mend_gaps(&borrowed(&ids)).await }).await
    }
}

#[async_trait]
impl Store for Process {
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases> {
        let claim = claim.cloned();
        self.call(|world| async move { world.received().store().lease(claim.as_ref()).await }).await
    }

    async fn fresh(&self, read: &Read) -> Result<Vec<Row>> {
        let read = read.clone();
        self.call(|world| async move { world.received().store().fresh(&read).await }).await
    }

    async fn due(&self, read: &Read) -> Result<Vec<Row>> {
        let read = read.clone();
        let rows = self.call(|world| async move { world.received().store().due(&read).await }).await?;
        Ok(if self.has(Defect::StoreLosesDueRows) { Vec::new() } else { rows })
    }

    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        let changes = changes.to_vec();
        self.call(|world| async move {
            world.received().store().settle(&changes).await?;
            let mut state = world.state();
            let blames_a_crash = |(_, change): &(_, Change)| matches!(change, Change::Dead { error, .. } if error.contains("process ended"));
            if changes.iter().any(blames_a_crash) && state.interruptions >= 2 {
                world.received().dead().iter().for_each(|event| state.entries[number(event)].rejections += 1);
            }
            for number in world.received().dead().iter().map(number) {
                let entry = &state.entries[number];
                let is_deserved = entry.is_unreadable || entry.rejections > 0 || world.max_attempts.is_some_and(|max| entry.failures >= max);
                state.require(is_deserved, "outages are free", number);
                state.note("dead");
            }
            Ok(())
        })
        .await
    }

    async fn unblock(&self, scope: &Scope) -> Result<()> {
        let scope = scope.clone();
        self.call(|world| async move { world.received().store().unblock(&scope).await }).await
    }

    async fn is_drained(&self) -> Result<bool> {
        self.world.received().store().is_drained().await
    }
}

pub(super) struct Transaction {
    world: Arc<World>,
    id: u64,
    markers: Vec<String>,
    pub effects: Vec<usize>,
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.world.state().locks.retain(|_, (holder, _)| *holder != self.id);
    }
}

#[async_trait]
impl Inbox for Process {
    type Transaction = Transaction;

    async fn begin(&self, _: &Marker<'_>) -> Result<Option<Transaction>> {
        unreachable!("a consumer begins work")
    }

    fn transactions(&self) -> Option<&dyn Transactions<Transaction>> {
        Some(self)
    }

    async fn commit(&self, transaction: Transaction) -> Result<()> {
        self.call(|world| async move {
            let is_ours = |id: &String| {
                world.state().locks.get(&id.parse().unwrap()).is_some_and(|lock| lock.0 == transaction.id)
            };
            if !transaction.markers.iter().all(is_ours) {
                return Err(injected());
            } else if world.state().fault("serialization failure") {
                return Err(Error::new(ErrorKind::Conflict, "injected"));
            } else if world.defect != Some(Defect::InboxForgetsMarkers) {
                world.received().mark(&borrowed(&transaction.markers)).await?;
            }
            transaction.effects.iter().for_each(|&number| world.state().take_effect(number));
            Ok(())
        })
        .await
    }

    fn roll_back<'a>(&'a self, _: Transaction, cause: &'a BoxError) -> BoxFuture<'a, ErrorKind> {
        let ours = cause.downcast_ref::<Error>().filter(|_| !self.has(Defect::InboxBlamesHandlersForOutages));
        Box::pin(std::future::ready(ours.map_or(ErrorKind::Handler, Error::kind)))
    }
}

#[async_trait]
impl Transactions<Transaction> for Process {
    async fn begin_work(&self, work: &Work<'_>, _: Option<Transaction>) -> Result<Option<Transaction>> {
        let markers = owned(work.event_ids);
        let timeout = work.timeout;
        self.call(|world| async move {
            let is_new = world.received().applied(&borrowed(&markers)).await?.is_empty();
            let id = fastrand::u64(..);
            let mut state = world.state();
            let numbers = Vec::from_iter(markers.iter().map(|id| id.parse::<usize>().unwrap()));
            if numbers
                .iter()
                .any(|number| state.locks.get(number).is_some_and(|&(_, end)| Instant::now() < end))
            {
                state.note("a marker was locked");
                return Err(Error::new(ErrorKind::Conflict, "locked"));
            }
            state.note(match (is_new, numbers.len()) {
                (false, _) => "a repeat",
                (_, 1) => "one event",
                _ => "a batch",
            });
            state.locks.extend(
                numbers
                    .into_iter()
                    .filter(|_| is_new)
                    .map(|number| (number, (id, Instant::now() + 2 * timeout))),
            );
            drop(state);
            Ok(is_new.then(|| Transaction { world, id, markers, effects: Vec::new() }))
        })
        .await
    }

    async fn commit_work(&self, transaction: Transaction) -> Result<Option<Transaction>> {
        self.commit(transaction).await.map(|()| None)
    }

    async fn release(&self, _: Transaction) {}
}
