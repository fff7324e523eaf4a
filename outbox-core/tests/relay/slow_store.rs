//! Stores that are slow, or that cannot write some rows.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tokio::time::sleep;
use txoutbox_core::memory::MemoryStore;
use txoutbox_core::store::{Change, Lease, Leases, Read, Row, RowId, RowRef, Scope};
use txoutbox_core::{Error, ErrorKind, Message, PublishError, Relay, Result, Store, async_trait};

use crate::behaviour::{Broker, SECOND, fill, quick, spawn, within};

const READ_OF_A_BUFFER: Duration = Duration::from_millis(4);

#[derive(Clone, Default)]
struct Awkward {
    store: MemoryStore,
    time_per_byte: Duration,
    sweep_takes: Duration,
    /// More rows than this run into a statement timeout.
    most_rows: Option<usize>,
    first_row_is_locked: Arc<AtomicBool>,
    ignores_writes: bool,
    /// As a reader of the log does, it announces rows, and has at most this many for each read.
    reads_ahead: Option<usize>,
    /// Of reads of fresh rows, and of settles.
    calls: Arc<[AtomicUsize; 2]>,
}

impl Awkward {
    fn check_size(&self, rows: usize) -> Result<()> {
        match self.most_rows {
            Some(most) if rows > most => Err(Error::new(ErrorKind::Unavailable, "statement timeout")),
            _ => Ok(()),
        }
    }

    async fn transfer(&self, rows: Vec<Row>) -> Result<Vec<Row>> {
        sleep(
            self.time_per_byte
                * rows.iter().flat_map(|row| &row.event).map(|event| event.size() as u32).sum(),
        )
        .await;
        self.check_size(rows.len()).map(|()| rows)
    }
}

#[async_trait]
impl Store for Awkward {
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases> {
        self.store.lease(claim).await
    }

    async fn fresh(&self, read: &Read) -> Result<Vec<Row>> {
        self.calls[0].fetch_add(1, SeqCst);
        let mut rows = self.store.fresh(read).await?;
        if let Some(buffer) = self.reads_ahead {
            rows.truncate(buffer);
            sleep(READ_OF_A_BUFFER).await;
        }
        self.transfer(rows).await
    }

    async fn due(&self, read: &Read) -> Result<Vec<Row>> {
        self.transfer(self.store.due(read).await?).await
    }

    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        self.calls[1].fetch_add(1, SeqCst);
        self.check_size(changes.len())?;
        if self.first_row_is_locked.load(SeqCst) && changes.iter().any(|(row, _)| row.id == RowId(1)) {
            return Err(Error::new(ErrorKind::Conflict, "locked"));
        }
        if self.ignores_writes { Ok(()) } else { self.store.settle(changes).await }
    }

    async fn unblock(&self, scope: &Scope) -> Result<()> {
        if let Scope::Keys(_) = scope
            && !self.sweep_takes.is_zero()
        {
            return Ok(());
        }
        sleep(self.sweep_takes).await;
        self.store.unblock(scope).await
    }

    async fn is_drained(&self) -> Result<bool> {
        self.store.is_drained().await
    }

    async fn notified(&self) {
        match self.reads_ahead {
            Some(_) => sleep(READ_OF_A_BUFFER).await,
            None => std::future::pending().await,
        }
    }
}

async fn drains_within(limit: Duration, store: Awkward, messages: usize) {
    let broker = Broker::new(|_| quick());
    assert!(Relay::new(store, broker.clone()).run_until_empty(sleep(limit)).await.unwrap());
    assert_eq!(broker.tries().len(), messages);
}

#[tokio::test(start_paused = true)]
async fn a_slow_link_carries_a_backlog_and_the_largest_message() {
    let slow = Awkward { time_per_byte: Duration::from_micros(2), ..Awkward::default() };
    for bytes in [100_000; 200].into_iter().chain([10 << 20]) {
        slow.store.enqueue(Message::new("t", vec![0; bytes])).unwrap();
    }
    drains_within(120 * SECOND, slow, 201).await;
}

#[tokio::test(start_paused = true)]
async fn a_full_read_ahead_buffer_is_not_taken_for_the_end_of_the_backlog() {
    let log = Awkward { reads_ahead: Some(1000), ..Awkward::default() };
    fill(&log.store, "t", 50_000, 1000);
    drains_within(3 * 50 * READ_OF_A_BUFFER, log, 50_000).await;
}

#[tokio::test(start_paused = true)]
async fn statements_that_time_out_are_made_smaller() {
    let strict = Awkward { most_rows: Some(300), ..Awkward::default() };
    fill(&strict.store, "t", 12_000, 1000);
    drains_within(10 * SECOND, strict, 12_000).await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_sweep_gets_more_time_although_other_calls_are_quick() {
    let slow = Awkward { sweep_takes: 15 * SECOND, ..Awkward::default() };
    fill(&slow.store, "t", 1, 1);
    let row = slow.fresh(&Read::new(txoutbox_core::store::Shards::ALL, 1)).await.unwrap().remove(0);
    slow.settle(&[(row.reference, Change::Park { due: false })]).await.unwrap();
    drains_within(60 * SECOND, slow, 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_locked_row_costs_only_its_key_and_is_not_sent_again() {
    for first_fails in [false, true] {
        let awkward = Awkward { first_row_is_locked: Arc::new(true.into()), ..Awkward::default() };
        let locked = Arc::clone(&awkward.first_row_is_locked);
        let broker =
            Broker::new(move |event| match first_fails && locked.load(SeqCst) && event.topic() == "locked" {
                true => (Duration::ZERO, Err(PublishError::failed("no"))),
                false => quick(),
            });
        fill(&awkward.store, "locked", 50, 1);
        fill(&awkward.store, "good", 30_000, 1000);
        let (handle, _stop, _) = spawn(Relay::new(awkward.clone(), broker.clone()));
        within(5 * SECOND, || awkward.store.unsent().len() == if first_fails { 50 } else { 1 }).await;
        assert!(handle.health().is_ready());
        awkward.first_row_is_locked.store(false, SeqCst);
        within(5 * SECOND, || awkward.store.unsent().is_empty()).await;
        assert_eq!(broker.tries().len(), 30_050 + usize::from(first_fails));
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_ignores_writes_ends_the_relay() {
    let deaf = Awkward { ignores_writes: true, ..Awkward::default() };
    let broker = Broker::new(|_| quick());
    fill(&deaf.store, "t", 10, 10);
    let error = Relay::new(deaf, broker.clone()).run_until(sleep(60 * SECOND)).await.unwrap_err();
    assert!(error.to_string().contains("is unchanged") && broker.tries().len() <= 60, "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_dense_stream_is_read_and_settled_in_batches() {
    let store = Awkward::default();
    let broker = Broker::new(|_| (Duration::ZERO, Ok(())));
    let (handle, _stop, _task) = spawn(Relay::new(store.clone(), broker.clone()));
    for _ in 0..1000 {
        fill(&store.store, "t", 10, 10);
        handle.wake();
        sleep(SECOND / 1000).await;
    }
    within(SECOND / 10, || broker.tries().len() == 10_000 && store.store.unsent().is_empty()).await;
    let [reads, settles] = store.calls.each_ref().map(|calls| calls.load(SeqCst));
    assert!(reads < 150 && settles < 50, "{reads} reads and {settles} settles");
}
