//! A store and a broker that misbehave in every way that real ones can.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::sleep;
use txoutbox_core::publisher::Limits;
use txoutbox_core::store::{Change, Lease, Leases, Read, Row, RowRef, Scope};
use txoutbox_core::{
    Error, ErrorKind, Event, Message, PublishError, Publisher, Result, Store, Uuid, async_trait,
};

use super::ledger::{Flaw, Ledger};

#[derive(Default)]
pub(crate) struct Weather {
    /// The chance, in percent, that a call goes wrong.
    pub fault_rate: u8,
    pub database_down: bool,
    /// Each relay sees only its own lease, so that all of them work on every shard.
    pub split_brain: bool,
    pub down_topics: Vec<String>,
    pub flaws_mended: bool,
    /// The messages whose rows another session has locked.
    pub locked: Vec<usize>,
}

/// Awaiting it commits a transaction, and dropping it rolls that back.
pub(crate) type Commit = Pin<Box<dyn Future<Output = ()> + Send>>;

/// An outbox, as its writers and its operator see it. A message is known by its [`number`].
#[async_trait]
pub(crate) trait Table: Send + Sync {
    /// Whether nothing can happen between a write and its answer.
    fn is_instant(&self) -> bool;
    /// For one relay.
    fn store(&self) -> Arc<dyn Store>;
    async fn begin(&self, messages: Vec<Message>) -> Commit;
    async fn dead(&self) -> Vec<usize>;
    async fn first_unsent(&self) -> Option<usize>;
    /// Retries or replays.
    async fn send_again(&self, event_id: Uuid) -> bool;
    async fn discard(&self, event_id: Uuid) -> bool;
}

pub(crate) struct World {
    pub table: Box<dyn Table>,
    pub max_attempts: Option<u32>,
    pub max_in_flight: usize,
    pub max_run: usize,
    pub skips_dead: bool,
    pub ledger: Mutex<Ledger>,
    pub weather: Mutex<Weather>,
}

pub(crate) fn number(event: &Event) -> usize {
    event.id().parse::<Uuid>().unwrap().as_u128() as usize
}

fn latency() -> Duration {
    Duration::from_millis(if fastrand::u8(..20) == 0 { fastrand::u64(..400) } else { fastrand::u64(1..20) })
}

impl World {
    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap()
    }

    pub(crate) fn weather(&self) -> MutexGuard<'_, Weather> {
        self.weather.lock().unwrap()
    }

    fn fault(&self, what: &'static str) -> bool {
        let happens = fastrand::u8(..100) < self.weather().fault_rate;
        if happens {
            self.ledger().note(what);
        }
        happens
    }
}

/// One relay's connections.
#[derive(Clone)]
pub(crate) struct Link {
    pub world: Arc<World>,
    pub store: Arc<dyn Store>,
    pub relay: Arc<Mutex<String>>,
}

impl Link {
    /// The server does its part in a task of its own, even if the caller has died or given up.
    async fn call<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let lost = || Error::new(ErrorKind::Unavailable, "injected");
        let (before, after) = (latency(), latency());
        if self.world.weather().database_down || self.world.fault("store error") {
            sleep(before).await;
            return Err(lost());
        }
        let late = fastrand::u8(..10) == 0 && self.world.fault("late write");
        let server = tokio::spawn(async move {
            sleep(if late { before * 100 } else { before }).await;
            work.await
        });
        if late {
            return Err(lost());
        }
        let result = server.await.unwrap();
        sleep(after).await;
        if self.world.fault("success reported as failure") { Err(lost()) } else { result }
    }

    fn remember(&self, rows: Vec<Row>) -> Vec<Row> {
        self.world
            .ledger()
            .rows
            .extend(rows.iter().map(|row| (row.reference.id, number(row.event.as_ref().unwrap()))));
        rows
    }
}

#[async_trait]
impl Store for Link {
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases> {
        if let Some(claim) = claim {
            self.relay.lock().unwrap().clone_from(&claim.relay);
        }
        let (store, claim) = (self.store.clone(), claim.cloned());
        let mut leases = self.call(async move { store.lease(claim.as_ref()).await }).await?;
        if self.world.weather().split_brain {
            leases.live.retain(|lease| lease.relay == *self.relay.lock().unwrap());
        }
        Ok(leases)
    }

    async fn fresh(&self, read: &Read) -> Result<Vec<Row>> {
        let (store, read) = (self.store.clone(), read.clone());
        Ok(self.remember(self.call(async move { store.fresh(&read).await }).await?))
    }

    async fn due(&self, read: &Read) -> Result<Vec<Row>> {
        let (store, read) = (self.store.clone(), read.clone());
        Ok(self.remember(self.call(async move { store.due(&read).await }).await?))
    }

    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        let (world, mut changes) = (Arc::clone(&self.world), changes.to_vec());
        for (row, change) in &changes {
            world.ledger().check_change(row.id, change, world.max_attempts);
        }
        let is_locked =
            |(row, _): &(RowRef, _)| world.weather().locked.contains(&world.ledger().rows[&row.id]);
        let mut failure = None;
        if let Some(position) = changes.iter().position(is_locked) {
            world.ledger().note("locked row");
            changes.truncate(fastrand::usize(..=position));
            failure = Some(ErrorKind::Conflict);
        } else if world.fault("partial settle") {
            changes.truncate(fastrand::usize(..changes.len()));
            failure = Some(ErrorKind::Unavailable);
        }
        let store = self.store.clone();
        self.call(async move {
            let excuse = |number: usize| world.ledger().entries[number].excused = true;
            let skipped =
                changes.iter().filter(|(_, change)| matches!(change, Change::Dead { hold: false, .. }));
            for (row, _) in skipped.filter(|_| !world.table.is_instant()) {
                let number = world.ledger().rows[&row.id];
                excuse(number);
            }
            store.settle(&changes).await?;
            if world.skips_dead && world.table.is_instant() {
                world.table.dead().await.into_iter().for_each(excuse);
            }
            failure.map_or(Ok(()), |kind| Err(Error::new(kind, "injected")))
        })
        .await
    }

    async fn unblock(&self, scope: &Scope) -> Result<()> {
        let (store, scope) = (self.store.clone(), scope.clone());
        self.call(async move { store.unblock(&scope).await }).await
    }

    async fn is_drained(&self) -> Result<bool> {
        self.store.is_drained().await
    }

    fn shard_count(&self) -> u8 {
        self.store.shard_count()
    }
}

#[async_trait]
impl Publisher for Link {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        let (world, number) = (Arc::clone(&self.world), number(event));
        let flaw =
            if world.weather().flaws_mended { Flaw::None } else { world.ledger().entries[number].flaw };
        let down = world.weather().down_topics.iter().any(|topic| topic == event.topic());
        sleep(latency()).await;
        if flaw == Flaw::Hangs || (down && number.is_multiple_of(2)) {
            return std::future::pending().await;
        } else if down || world.fault("broker unavailable") {
            return Err(PublishError::unavailable("injected"));
        } else if flaw == Flaw::Rejected {
            world.ledger().entries[number].rejections += 1;
            return Err(PublishError::rejected("injected"));
        } else if flaw == Flaw::Fails || world.fault("publish failed") {
            world.ledger().entries[number].failures += 1;
            return Err(PublishError::failed("injected"));
        }
        // A message can land long after the relay has given up on it.
        let on_the_wire = if world.fault("late arrival") { latency() * 200 } else { latency() };
        let landed = tokio::spawn(async move {
            sleep(on_the_wire).await;
            world.ledger().accept(number);
        });
        landed.await.unwrap();
        if self.world.fault("lost acknowledgement") {
            Err(PublishError::unavailable("injected"))
        } else {
            Ok(())
        }
    }

    fn limits(&self, _topic: &str) -> Limits {
        Limits::default().with_in_flight(self.world.max_in_flight).with_run(self.world.max_run)
    }

    /// It stops at the first failure, so the broker has a prefix.
    async fn publish_run(&self, events: &[Event]) -> Result<usize, PublishError> {
        for (sent, event) in events.iter().enumerate() {
            if let Err(error) = self.publish(event).await {
                self.world.ledger().note("part of a run");
                return if sent == 0 { Err(error) } else { Ok(sent) };
            }
        }
        self.world.ledger().note("a whole run");
        Ok(events.len())
    }
}
