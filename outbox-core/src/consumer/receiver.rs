//! One source's loop: receive, store, acknowledge.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use metrics::Gauge;
use tokio::sync::oneshot;
use tokio::time::error::Elapsed;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::backpressure::Backpressure;
use super::calls::{BACKOFF, call};
use super::identity::Identify;
use super::links::Admission;
use super::store::store;
use super::{Arrival, Batch, Feed};
use crate::dead_letters::is_dead_letter;
use crate::engine::{Outage, Throttle};
use crate::{Error, ErrorKind, RelayHandle, Result};

/// A source that takes longer over one call is closed, and starts afresh.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(60);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);
const LOOK_INTERVAL: Duration = Duration::from_millis(20);
/// A topic can have a thousand partitions with the same trouble.
const ERRORS_LOGGED: usize = 5;
/// After waiting for room, the receiver takes at least this many messages. A broker has sent them ahead, and may count
/// each time that it has to send them anew.
const LEAST_AFTER_A_WAIT: usize = 256;

pub(super) struct Receiver {
    pub feed: Feed,
    pub admission: Arc<Admission>,
    pub backpressure: Arc<Backpressure>,
    pub handle: RelayHandle,
    pub identify: Option<Identify>,
    pub unavailable: Gauge,
    pub until_empty: bool,
    /// With `until_empty`, this is told when the broker first has no more.
    pub drained: Option<oneshot::Sender<()>>,
}

#[derive(Default)]
struct Connection {
    can_write: bool,
    has_received: bool,
    is_open: bool,
    is_refused: bool,
    /// How many more messages are taken before the backlog is asked for room again.
    rows_before_check: usize,
    /// Whether its last event was early, while early events are at their bound. A log rests by itself.
    is_ahead: bool,
    errors: u32,
    is_unavailable: bool,
    has_named_the_id_header: bool,
    /// How many shards the process had. That changes when another process comes or goes.
    shards: usize,
    database: Outage,
    broker: Throttle,
}

impl Receiver {
    /// It goes on when the broker has no more, since another source's early events may need its word on that.
    pub(super) async fn run(mut self, stop: CancellationToken) -> Result<()> {
        let mut connection = Connection::default();
        let result = tokio::select! {
            biased;
            () = stop.cancelled() => Ok(()),
            result = self.receive_all(&mut connection) => result,
        };
        self.recovered(&mut connection);
        self.close().await;
        result
    }

    /// Receives while the process has its lease. Without one it may have lost its database, and would keep messages from
    /// the processes that can store them.
    async fn receive_all(&mut self, connection: &mut Connection) -> Result<()> {
        let health = self.handle.health.clone();
        loop {
            health.wait_for(|health| health.has_lease).await;
            tokio::select! {
                biased;
                result = self.take_turns(connection) => return result,
                _ = health.wait_for(|health| !health.has_lease) => {}
            }
            connection.can_write = false;
            self.close().await;
        }
    }

    async fn take_turns(&mut self, connection: &mut Connection) -> Result<()> {
        loop {
            tokio::task::coop::consume_budget().await;
            self.wait_for_room(connection).await?;
            let began = Instant::now();
            match self.turn(connection).await {
                Ok(true) => {
                    self.recovered(connection);
                    let _ = self.drained.take().map(|drained| drained.send(()));
                }
                Ok(false) if self.feed.troubles().is_empty() => self.recovered(connection),
                Ok(false) => {
                    connection.errors = 0;
                    self.report(self.feed.troubles(), "cannot read a stream; any others go on", connection);
                }
                Err(error) if is_fatal(&error, connection.has_received) => return Err(error),
                Err(error) => {
                    self.report(&[error], "cannot receive; trying again", connection);
                    // The database may be down too, and subscribing would then cost redeliveries for nothing.
                    connection.can_write = false;
                    self.back_off(connection, began).await;
                }
            }
        }
    }

    /// Returns whether the broker has no more, if that is asked for.
    async fn turn(&mut self, connection: &mut Connection) -> Result<bool> {
        let health = self.handle.health();
        if std::mem::replace(&mut connection.shards, health.shards) != health.shards {
            self.feed.tracker.check_soon();
        }
        if self.feed.source.is_exclusive() && !health.leads {
            if std::mem::take(&mut connection.is_open) {
                self.close().await;
            }
            let health = self.handle.health.clone();
            if timeout(KEEP_ALIVE_INTERVAL, health.wait_for(|health| health.leads)).await.is_ok() {
                return Ok(false);
            }
        } else {
            connection.is_open = true;
            self.feed.tracker.keeps_resting = self.waits_for_an_outage();
            self.feed.subscription.room = self.backpressure.rows_left();
            let batch = timeout(SOURCE_TIMEOUT, self.feed.receive()).await;
            let batch = self.close_if_late(batch).await?;
            if !connection.has_received {
                self.fail_if_misconfigured()?;
            }
            connection.has_received = true;
            let rows = batch.arrivals.len();
            connection.rows_before_check =
                if rows == 0 { 0 } else { connection.rows_before_check.saturating_sub(rows) };
            if batch.streams().next().is_some() {
                if !self.store(batch, connection).await? {
                    // The database was restored, an operator has rewound, or another process has read on.
                    self.close().await;
                    return Ok(false);
                }
                let acknowledged = timeout(SOURCE_TIMEOUT, self.feed.acknowledge()).await;
                self.close_if_late(acknowledged).await?;
                connection.is_ahead = self.backpressure.is_full_of_early() && {
                    let resting =
                        timeout(SOURCE_TIMEOUT, self.feed.rest_what_is_ahead(&self.admission)).await;
                    self.close_if_late(resting).await?
                };
                return Ok(false);
            }
        }
        if !self.until_empty {
            return Ok(false);
        }
        // A source that cannot say whether it is drained must end the run. Clearing this flag makes its error fatal.
        connection.has_received = false;
        let is_drained = timeout(SOURCE_TIMEOUT, self.feed.is_drained()).await;
        self.close_if_late(is_drained).await
    }

    /// Whether early events are at their bound while a source cannot be read. Reading on would only add to them.
    fn waits_for_an_outage(&self) -> bool {
        self.backpressure.is_full_of_early() && self.handle.unavailable_sources.load(Relaxed) > 0
    }

    /// A run that must end cannot wait for an operator to rewind a stream, so that fails it too.
    fn fail_if_misconfigured(&mut self) -> Result<()> {
        let is_fatal = |error: &Error| match error.kind() {
            ErrorKind::Config => true,
            ErrorKind::InvalidInput => self.until_empty,
            _ => false,
        };
        match self.feed.troubles().iter().position(is_fatal) {
            Some(place) => Err(Error::new(ErrorKind::Config, format!("{:#}", self.feed.troubles()[place]))),
            None => Ok(()),
        }
    }

    async fn close(&mut self) {
        let _ = timeout(CLOSE_TIMEOUT, self.feed.close()).await;
    }

    async fn close_if_late<T>(&mut self, answer: Result<Result<T>, Elapsed>) -> Result<T> {
        if let Ok(result) = answer {
            return result;
        }
        self.close().await;
        Err(Error::new(
            ErrorKind::Unavailable,
            format!("the broker did not answer within {SOURCE_TIMEOUT:?}"),
        ))
    }

    /// Tells the health, the metrics and the log.
    fn report(&self, errors: &[Error], what: &str, connection: &mut Connection) {
        self.note_unavailable(connection);
        if errors.iter().any(is_a_refused_login) {
            connection.is_refused = true;
            self.handle.note_source(true);
        }
        let Some(suppressed) = connection.broker.pass(Instant::now()) else { return };
        for error in errors.iter().take(ERRORS_LOGGED) {
            tracing::warn!(error = format!("{error:#}"), suppressed, "{what}");
        }
    }

    fn note_unavailable(&self, connection: &mut Connection) {
        if !std::mem::replace(&mut connection.is_unavailable, true) {
            self.handle.unavailable_sources.fetch_add(1, Relaxed);
            self.unavailable.increment(1);
        }
    }

    /// Nothing is asked of the broker until a write has succeeded, and the backlog has room.
    async fn wait_for_room(&mut self, connection: &mut Connection) -> Result<()> {
        let mut kept_alive = Instant::now();
        while connection.rows_before_check == 0 || !connection.can_write {
            let asking = async {
                if !connection.can_write {
                    call(self.admission.received.try_writing()).await?;
                }
                self.backpressure.has_room().await
            };
            match while_keeping_alive(&mut self.feed, &mut kept_alive, asking).await {
                Ok(has_room) => {
                    connection.database.end();
                    connection.can_write = true;
                    let must_rest =
                        connection.is_ahead && !connection.is_unavailable && self.waits_for_an_outage();
                    if has_room && !must_rest {
                        break;
                    }
                    while_keeping_alive(&mut self.feed, &mut kept_alive, sleep(LOOK_INTERVAL)).await;
                    if (self.feed.source.is_exclusive() || self.feed.tracker.has_a_queue())
                        && !must_rest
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

    /// The batch stays in memory until it is stored. It returns `false` if it no longer follows what is stored.
    async fn store(&mut self, mut batch: Batch, connection: &mut Connection) -> Result<bool> {
        // The id that a dead letter's headers or payload give is its original's.
        for arrival in batch.arrivals.iter_mut().filter(|arrival| !is_dead_letter(arrival.event())) {
            self.read_id(arrival, connection);
        }
        let rows = batch.arrivals.len();
        let bytes = batch.bytes();
        let mut kept_alive = Instant::now();
        let mut parts = vec![batch];
        loop {
            let storing = store(&self.admission, &mut parts);
            match while_keeping_alive(&mut self.feed, &mut kept_alive, storing).await {
                Ok(is_stored) => {
                    connection.database.end();
                    self.backpressure.note_stored(rows, bytes);
                    return Ok(is_stored);
                }
                Err(error) if error.kind() == ErrorKind::Schema => return Err(error),
                Err(error) => connection.database.note(&error, Instant::now()),
            }
            self.back_off(connection, Instant::now()).await;
        }
    }

    fn read_id(&self, arrival: &mut Arrival, connection: &mut Connection) {
        arrival.read_as_cloud_event();
        let event = arrival.event();
        if let Some(identify) = &self.identify {
            if let Some(id) = identify(event).filter(|id| !id.is_empty()) {
                *arrival = arrival.clone().with_id(id);
            }
        } else if !connection.has_named_the_id_header
            && event.has_fallback_id()
            && event.header("id").is_some()
        {
            connection.has_named_the_id_header = true;
            // The header may as well name an order, whose later events would then be taken for repeats.
            tracing::warn!(
                topic = ?event.topic(),
                "messages have a header `id` and no `event-id`, so one that is sent again takes effect again; if that \
                 header is the event's id, as from Debezium's outbox router, give `--id-header id` or `id_header(\"id\")`"
            );
        }
    }

    /// Counts from `since`, as a source that has waited for its timeout has waited enough.
    async fn back_off(&mut self, connection: &mut Connection, since: Instant) {
        self.note_unavailable(connection);
        let wait = sleep_until(since + BACKOFF.after(connection.errors));
        connection.errors = connection.errors.saturating_add(1);
        while_keeping_alive(&mut self.feed, &mut Instant::now(), wait).await;
    }

    fn recovered(&self, connection: &mut Connection) {
        connection.errors = 0;
        if std::mem::take(&mut connection.is_refused) {
            self.handle.note_source(false);
        }
        if std::mem::take(&mut connection.is_unavailable) {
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
    feed: &mut Feed,
    kept_alive: &mut Instant,
    work: impl Future<Output = T>,
) -> T {
    let mut work = pin!(work);
    loop {
        if let Ok(done) = tokio::time::timeout_at(*kept_alive + KEEP_ALIVE_INTERVAL, &mut work).await {
            return done;
        }
        *kept_alive = Instant::now();
        let mut keeping = pin!(timeout(CLOSE_TIMEOUT, feed.keep_alive()));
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
