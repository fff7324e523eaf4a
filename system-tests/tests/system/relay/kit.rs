//! The conformance suites fail for adapters that are broken in the ways that they look for.

use std::sync::Mutex;
use std::time::Duration;

use txoutbox::admin::{Actor, Entry, Filter, Progress, Repair, Status};
use txoutbox::memory::{MemoryPublisher, MemoryStore};
use txoutbox::publisher::Limits;
use txoutbox::store::{Change, Lease, Leases, Read, Row, RowRef, Scope};
use txoutbox::{Admin, Event, PublishError, Publisher, Result, Store, async_trait};
use txoutbox_testkit::{check_admin, check_late_commit, check_publisher_runs};

use crate::support::{Db, Kind};

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    ReadsPastACursor,
    RepairsWithoutTheFilter,
    ListsWithoutTheFilter,
    CleansUpEverything,
    GoesOnAfterAFailure,
    SendsBackwards,
    CountsWhatItDidNotSend,
}

struct Broken<T> {
    inner: T,
    fault: Fault,
    cursor: Mutex<Option<u128>>,
}

fn broken<T>(inner: T, fault: Fault) -> Broken<T> {
    Broken { inner, fault, cursor: Mutex::default() }
}

impl<S: Store> Broken<S> {
    fn real(&self) -> &dyn Admin {
        self.inner.admin().unwrap()
    }
}

#[async_trait]
impl<S: Store> Store for Broken<S> {
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases> {
        self.inner.lease(claim).await
    }

    async fn fresh(&self, read: &Read) -> Result<Vec<Row>> {
        let mut rows = self.inner.fresh(read).await?;
        rows.retain(|row| Some(row.reference.id.0) > *self.cursor.lock().unwrap());
        Ok(rows)
    }

    async fn due(&self, read: &Read) -> Result<Vec<Row>> {
        self.inner.due(read).await
    }

    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        if self.fault == Fault::ReadsPastACursor {
            *self.cursor.lock().unwrap() = changes.last().map(|(row, _)| row.id.0);
        }
        self.inner.settle(changes).await
    }

    async fn unblock(&self, scope: &Scope) -> Result<()> {
        self.inner.unblock(scope).await
    }

    async fn is_drained(&self) -> Result<bool> {
        Ok(self.inner.is_drained().await? || self.fault == Fault::ReadsPastACursor)
    }

    fn admin(&self) -> Option<&dyn Admin> {
        Some(self)
    }
}

#[async_trait]
impl<S: Store> Admin for Broken<S> {
    async fn status(&self) -> Result<Status> {
        self.real().status().await
    }

    async fn list(&self, filter: &Filter, before: Option<i64>, limit: usize) -> Result<Vec<Entry>> {
        let mut filter = filter.clone();
        filter.event_ids.take_if(|ids| ids.is_empty() && self.fault == Fault::ListsWithoutTheFilter);
        self.real().list(&filter, before, limit).await
    }

    async fn reveal(&self, by: &Actor, event_id: &str) -> Result<Option<Event>> {
        self.real().reveal(by, event_id).await
    }

    async fn preview(&self, repair: Repair, filter: &Filter) -> Result<u64> {
        self.real().preview(repair, filter).await
    }

    async fn repair_as(
        &self,
        by: &Actor,
        repair: Repair,
        filter: &Filter,
        progress: Progress<'_>,
    ) -> Result<u64> {
        let mut filter = filter.clone();
        filter.topic.take_if(|_| self.fault == Fault::RepairsWithoutTheFilter);
        self.real().repair_as(by, repair, &filter, progress).await
    }

    async fn set_paused_as(&self, by: &Actor, topic: &str, paused: bool) -> Result<()> {
        self.real().set_paused_as(by, topic, paused).await
    }

    async fn cleanup(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        tokio::time::sleep(Duration::from_millis(5)).await;
        self.real()
            .cleanup(
                if self.fault == Fault::CleansUpEverything { Duration::ZERO } else { retention },
                progress,
            )
            .await
    }

    async fn cleanup_inbox(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        self.real().cleanup_inbox(retention, progress).await
    }

    async fn cleanup_versions(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        self.real().cleanup_versions(retention, progress).await
    }
}

#[async_trait]
impl Publisher for Broken<MemoryPublisher> {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        if event.payload().is_some_and(|payload| payload == "spoilt") {
            return Err(PublishError::rejected("spoilt"));
        }
        self.inner.publish(event).await
    }

    fn limits(&self, _topic: &str) -> Limits {
        Limits::default().with_run(10)
    }

    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        let mut order = Vec::from_iter(0..events.len());
        let mut first_failure = None;
        match self.fault {
            Fault::SendsBackwards => order.reverse(),
            Fault::CountsWhatItDidNotSend => order.truncate(1),
            _ => {}
        }
        for place in order {
            if first_failure.is_none() || self.fault == Fault::GoesOnAfterAFailure {
                first_failure =
                    first_failure.or(self.publish(&events[place]).await.err().map(|error| (place, error)));
            }
        }
        first_failure
            .map_or(Ok(events.len()), |(place, error)| if place == 0 { Err(error) } else { Ok(place) })
    }
}

/// What the suite says, if it fails.
async fn verdict(suite: impl Future<Output = ()>) -> String {
    let panic = futures::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(suite)).await.err();
    panic.map_or("conforms".to_owned(), |panic| *panic.downcast().unwrap())
}

#[tokio::test]
async fn a_store_with_a_cursor_misses_the_late_commit() {
    for (fault, expected) in
        [(Fault::None, "conforms"), (Fault::ReadsPastACursor, "however late they commit")]
    {
        let store = MemoryStore::new();
        let suite = check_late_commit(
            broken(store.clone(), fault),
            async |messages| store.begin(messages).unwrap(),
            async |transaction| drop(transaction.commit().unwrap()),
        );
        let verdict = verdict(suite).await;
        assert!(verdict.contains(expected), "{verdict}");
    }
}

#[tokio::test]
async fn an_admin_that_does_too_much_fails() {
    for (fault, expected) in [
        (Fault::None, "conforms"),
        (Fault::RepairsWithoutTheFilter, "changes only its rows"),
        (Fault::ListsWithoutTheFilter, "selects exactly its rows"),
        (Fault::CleansUpEverything, "has not expired"),
    ] {
        let db = Db::new(Kind::Sqlite).await;
        let verdict = verdict(check_admin(broken(db.store(), fault), async |messages| {
            drop(db.enqueue(messages).await)
        }))
        .await;
        assert!(verdict.contains(expected), "{verdict}");
    }
}

#[tokio::test]
async fn a_run_with_a_gap_fails() {
    for (fault, expected) in [
        (Fault::None, "conforms"),
        (Fault::GoesOnAfterAFailure, "arrived without event 0"),
        (Fault::SendsBackwards, "arrived without event 0"),
        (Fault::CountsWhatItDidNotSend, "were acknowledged"),
    ] {
        let broker = MemoryPublisher::new();
        let spoil = |event: Event| event.with_payload("spoilt");
        let verdict = verdict(check_publisher_runs(broken(broker.clone(), fault), "t", spoil, async || {
            broker.events()
        }))
        .await;
        assert!(verdict.contains(expected), "{verdict}");
    }
}
