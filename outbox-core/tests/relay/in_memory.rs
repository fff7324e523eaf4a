//! What the relay keeps in memory, and for how long.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::SystemTime;

use futures::FutureExt;
use tokio::time::sleep;
use txoutbox_core::memory::{MemoryInbox, MemoryPublisher, MemoryStore};
use txoutbox_core::store::{Change, Lease, Leases, Read, Row, RowRef, Scope, Shards};
use txoutbox_core::{Message, OnDead, PublishError, Relay, RelaySet, Result, Store, async_trait};

use crate::behaviour::{Broker, NEVER, SECOND, fill, quick, spawn, within};

/// Counts the rows that are read.
#[derive(Clone, Default)]
struct Counting {
    store: MemoryStore,
    rows_read: Arc<AtomicUsize>,
}

impl Counting {
    fn count(&self, rows: Vec<Row>) -> Vec<Row> {
        self.rows_read.fetch_add(rows.len(), SeqCst);
        rows
    }
}

#[async_trait]
impl Store for Counting {
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases> {
        self.store.lease(claim).await
    }

    async fn fresh(&self, read: &Read) -> Result<Vec<Row>> {
        self.store.fresh(read).await.map(|rows| self.count(rows))
    }

    async fn due(&self, read: &Read) -> Result<Vec<Row>> {
        self.store.due(read).await.map(|rows| self.count(rows))
    }

    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        self.store.settle(changes).await
    }

    async fn unblock(&self, scope: &Scope) -> Result<()> {
        self.store.unblock(scope).await
    }

    async fn is_drained(&self) -> Result<bool> {
        self.store.is_drained().await
    }
}

#[tokio::test(start_paused = true)]
async fn a_keys_backlog_that_expires_or_is_skipped_is_not_read_again_for_each_row() {
    const ROWS: usize = 2000;
    for expiry in [SystemTime::UNIX_EPOCH, SystemTime::now() + NEVER] {
        let counting = Counting::default();
        for _ in 0..ROWS {
            counting.store.enqueue(Message::new("t", "").key("k").expires_at(expiry)).unwrap();
        }
        let broker = Broker::new(|_| (SECOND / 1000, Err(PublishError::rejected("no"))));
        let relay = Relay::new(counting.clone(), broker).on_dead(OnDead::Skip);
        assert!(relay.run_until_empty(sleep(NEVER)).await.unwrap());
        assert_eq!(counting.store.dead().len(), ROWS);
        assert!(counting.rows_read.load(SeqCst) <= 2 * ROWS, "{:?}", counting.rows_read);
    }
}

#[tokio::test(start_paused = true)]
async fn rows_that_are_discarded_while_they_wait_in_memory_are_not_sent() {
    let store = MemoryStore::new();
    let ids =
        Vec::from_iter((0..20).map(|n| store.enqueue(Message::new("t", n.to_string()).key("k")).unwrap()));
    let broker = Broker::new(|_| (2 * SECOND, Ok(())));
    let _relay = spawn(Relay::new(store.clone(), broker.clone()));
    within(SECOND, || broker.tries().len() == 1).await;
    ids[1..19].iter().for_each(|&id| assert!(store.discard(id)));
    within(60 * SECOND, || store.unsent().is_empty()).await;
    let sent = Vec::from_iter(broker.tries().iter().map(|(_, event)| event.payload().unwrap().clone()));
    assert_eq!(sent, ["0", "19"]);
}

/// That is how a dead relay's lease looks after the store's clock is set back.
#[tokio::test(start_paused = true)]
async fn a_lease_that_nobody_renews_ends_however_long_it_has_left() {
    let store = MemoryStore::new();
    let broker = Broker::new(|_| quick());
    store.lease(Some(&Lease::new("dead", Shards::ALL, 3600 * SECOND))).await.unwrap();
    fill(&store, "t", 200, 200);
    let _first = spawn(Relay::new(store.clone(), broker.clone()));
    within(13 * SECOND, || store.unsent().is_empty()).await;

    let (patient, ..) = &spawn(Relay::new(store.clone(), broker.clone()).lease(3600 * SECOND));
    within(2 * SECOND, || patient.health().shards == 32).await;
    for _ in 0..600 {
        sleep(SECOND / 10).await;
        assert_eq!(patient.health().shards, 32, "a live relay keeps a long lease");
    }
}

/// A debug build copies a future at each call, so large ones that are nested overflow a worker's stack.
#[test]
fn the_futures_that_users_nest_are_small() {
    let relay = || Relay::new(MemoryStore::new(), MemoryPublisher::new());
    let consumer = || MemoryInbox::<()>::new().consumer("c");
    let set = RelaySet::new("set");
    let nested = relay().run_until(consumer().run_until(set.run_until(pending()).map(drop)).map(drop));
    let bytes = size_of_val(&nested) + size_of_val(&relay().run_until_empty(pending()));
    assert!(bytes + size_of_val(&consumer().run_until_empty(pending())) < 16 << 10, "{bytes}");
}
