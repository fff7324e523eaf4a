//! One source's loop: receive, store, acknowledge.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use metrics::Gauge;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::backpressure::Backpressure;
use super::calls::call;
use super::store::store;
use super::{Batch, Received, Source, Subscription};
use crate::backoff::Backoff;
use crate::dead_letters::is_dead_letter;
use crate::engine::{Outage, Throttle};
use crate::{Error, ErrorKind, Event, RelayHandle, Result, within};

/// A source that takes longer over one call is closed, and starts afresh.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(60);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);
const LOOK_INTERVAL: Duration = Duration::from_millis(20);
const ERROR_BACKOFF: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(1) };
/// After waiting for room, the receiver takes at least this many messages. A broker has sent them ahead, and may count
/// each time that it has to send them anew.
const LEAST_AFTER_A_WAIT: usize = 256;

/// Gives a message its id, where it can.
pub(super) type Identify = Arc<dyn Fn(&Event) -> Option<String> + Send + Sync>;

pub(super) struct Receiver {
    pub source: Box<dyn Source>,
    pub received: Arc<dyn Received>,
    pub subscription: Subscription,
    pub backpressure: Arc<Backpressure>,
    pub handle: RelayHandle,
    pub identify: Option<Identify>,
    pub unavailable: Gauge,
    pub until_empty: bool,
}

#[derive(Default)]
struct Connection {
    can_write: bool,
    has_received: bool,
    is_open: bool,
    is_refused: bool,
    /// How many more messages are taken before the backlog is asked for room again.
    rows_before_check: usize,
    errors: u32,
    database: Outage,
    broker: Throttle,
}

impl Receiver {
    /// Runs until `stop`, or with `until_empty` until the broker has no more.
    pub(super) async fn run(mut self, stop: CancellationToken) -> Result<()> {
        let mut connection = Connection::default();
        let result = tokio::select! {
            biased;
            () = stop.cancelled() => Ok(()),
            result = self.receive_all(&mut connection) => result,
        };
        self.recovered(&mut connection);
        let _ = timeout(CLOSE_TIMEOUT, self.source.close()).await;
        result
    }

    async fn receive_all(&mut self, connection: &mut Connection) -> Result<()> {
        loop {
            tokio::task::coop::consume_budget().await;
            self.wait_for_room(connection).await?;
            let began = Instant::now();
            match self.turn(connection).await {
                Ok(true) => return Ok(()),
                Ok(false) => self.recovered(connection),
                Err(error) if is_fatal(&error, connection.has_received) => return Err(error),
                Err(error) => {
                    if is_a_refused_login(&error) {
                        connection.is_refused = true;
                        self.handle.note_source(true);
                    }
                    if let Some(suppressed) = connection.broker.pass(Instant::now()) {
                        tracing::warn!(
                            error = format!("{error:#}"),
                            suppressed,
                            "cannot receive; waiting for the broker"
                        );
                    }
                    // The database may be down too, and subscribing would then cost redeliveries for nothing.
                    connection.can_write = false;
                    self.back_off(connection, began).await;
                }
            }
        }
    }

    /// Returns whether it is done.
    async fn turn(&mut self, connection: &mut Connection) -> Result<bool> {
        if self.source.is_exclusive() && !self.handle.health().leads {
            if std::mem::take(&mut connection.is_open) {
                let _ = timeout(CLOSE_TIMEOUT, self.source.close()).await;
            }
            let mut health = self.handle.health.subscribe();
            if timeout(KEEP_ALIVE_INTERVAL, health.wait_for(|health| health.leads)).await.is_ok() {
                return Ok(false);
            }
        } else {
            connection.is_open = true;
            self.subscription.room = self.backpressure.rows_left();
            let batch = match timeout(SOURCE_TIMEOUT, self.source.receive(&self.subscription)).await {
                Ok(batch) => batch?,
                Err(_) => return Err(self.close_after_timeout().await),
            };
            connection.has_received = true;
            let rows = batch.arrivals.len();
            connection.rows_before_check =
                if rows == 0 { 0 } else { connection.rows_before_check.saturating_sub(rows) };
            if !batch.streams.is_empty() {
                self.store(batch, connection).await?;
                return match timeout(SOURCE_TIMEOUT, self.source.acknowledge()).await {
                    Ok(acknowledged) => acknowledged.map(|()| false),
                    Err(_) => Err(self.close_after_timeout().await),
                };
            }
        }
        if !self.until_empty {
            return Ok(false);
        }
        // A source that cannot say whether it is drained must end the run. Clearing this flag makes its error fatal.
        connection.has_received = false;
        within(SOURCE_TIMEOUT, "the broker", self.source.is_drained(&self.subscription)).await
    }

    async fn close_after_timeout(&mut self) -> Error {
        let _ = timeout(CLOSE_TIMEOUT, self.source.close()).await;
        Error::new(ErrorKind::Unavailable, format!("the broker did not answer within {SOURCE_TIMEOUT:?}"))
    }

    /// Nothing is asked of the broker until a write has succeeded, and the backlog has room.
    async fn wait_for_room(&mut self, connection: &mut Connection) -> Result<()> {
        let mut kept_alive = Instant::now();
        while connection.rows_before_check == 0 || !connection.can_write {
            let asking = async {
                if !connection.can_write {
                    call(self.received.insert(&Batch::new())).await?;
                }
                self.backpressure.has_room().await
            };
            match while_keeping_alive(&mut self.source, &mut kept_alive, asking).await {
                Ok(has_room) => {
                    connection.database.end();
                    connection.can_write = true;
                    if has_room {
                        break;
                    }
                    while_keeping_alive(&mut self.source, &mut kept_alive, sleep(LOOK_INTERVAL)).await;
                    if self.source.is_exclusive()
                        && self.backpressure.has_room().await.is_ok_and(|has_room| has_room)
                    {
                        connection.rows_before_check = LEAST_AFTER_A_WAIT;
                    }
                }
                Err(error) if is_fatal(&error, connection.has_received) => return Err(error),
                Err(error) => {
                    connection.database.note(&error, Instant::now());
                    self.back_off(connection, Instant::now()).await;
                }
            }
        }
        Ok(())
    }

    /// The batch stays in memory until it is stored, however long that takes.
    async fn store(&mut self, mut batch: Batch, connection: &mut Connection) -> Result<()> {
        // The id that a dead letter's headers or payload give is its original's.
        for arrival in batch.arrivals.iter_mut().filter(|arrival| !is_dead_letter(arrival.event())) {
            arrival.read_as_cloud_event();
            let id = self.identify.as_ref().and_then(|identify| identify(arrival.event()));
            if let Some(id) = id.filter(|id| !id.is_empty()) {
                *arrival = arrival.clone().with_id(id);
            }
        }
        let rows = batch.arrivals.len();
        let bytes = batch.bytes();
        let mut kept_alive = Instant::now();
        let mut parts = vec![batch];
        while let Err(error) =
            while_keeping_alive(&mut self.source, &mut kept_alive, store(&*self.received, &mut parts)).await
        {
            if error.kind() == ErrorKind::Schema {
                return Err(error);
            }
            connection.database.note(&error, Instant::now());
            self.back_off(connection, Instant::now()).await;
        }
        connection.database.end();
        self.backpressure.note_stored(rows, bytes);
        Ok(())
    }

    /// Counts from `since`, as a source that has waited for its timeout has waited enough.
    async fn back_off(&mut self, connection: &mut Connection, since: Instant) {
        if connection.errors == 0 {
            self.handle.unavailable_sources.fetch_add(1, Relaxed);
            self.unavailable.increment(1);
        }
        let wait = sleep_until(since + ERROR_BACKOFF.after(connection.errors));
        connection.errors = connection.errors.saturating_add(1);
        while_keeping_alive(&mut self.source, &mut Instant::now(), wait).await;
    }

    fn recovered(&self, connection: &mut Connection) {
        if std::mem::take(&mut connection.is_refused) {
            self.handle.note_source(false);
        }
        if std::mem::take(&mut connection.errors) > 0 {
            self.handle.unavailable_sources.fetch_sub(1, Relaxed);
            self.unavailable.decrement(1);
        }
    }
}

fn is_a_refused_login(error: &Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref());
    cause.is_some_and(crate::PublishError::has_refused_credentials)
}

fn is_fatal(error: &Error, has_received: bool) -> bool {
    error.kind() == ErrorKind::Schema || error.kind() == ErrorKind::Config && !has_received
}

/// Waits for `work`, and keeps the source alive meanwhile. The work may hold a lock, so it goes on during a
/// keep-alive.
async fn while_keeping_alive<T>(
    source: &mut Box<dyn Source>,
    kept_alive: &mut Instant,
    work: impl Future<Output = T>,
) -> T {
    let mut work = pin!(work);
    loop {
        if let Ok(done) = tokio::time::timeout_at(*kept_alive + KEEP_ALIVE_INTERVAL, &mut work).await {
            return done;
        }
        *kept_alive = Instant::now();
        let mut keeping = pin!(timeout(CLOSE_TIMEOUT, source.keep_alive()));
        tokio::select! {
            biased;
            _ = &mut keeping => {}
            done = &mut work => {
                let _ = keeping.await;
                return done;
            }
        }
    }
}
