//! A connection that is replaced when it breaks, and its idle channels.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use lapin::options::ConfirmSelectOptions;
use lapin::types::ShortString;
use lapin::{Channel, Connection};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};
use txoutbox_core::publisher::{Permit, Permits};
use txoutbox_core::{BoxError, PublishError};

use crate::connect::{Connector, outage};
use crate::queue::{self, Lifetime};

const HEARTBEAT_SECONDS: u16 = 10;
const OPEN_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CHANNELS: usize = 64;
const MAX_KNOWN_QUEUES: usize = 10_000;

pub(crate) struct Channels {
    connector: Connector,
    state: Mutex<Connected>,
    permits: Permits,
    confirms: AtomicU64,
}

#[derive(Default)]
struct Connected {
    connection: Option<Arc<Connection>>,
    idle: Vec<Channel>,
    /// Asking leaves an error in the broker's log, so the answer is kept for as long as the connection.
    durable_queues: HashSet<String>,
    last_failure: Option<(Instant, PublishError)>,
}

/// A channel in confirm mode, for one user. Unless it is given back, it is closed.
pub(crate) struct BorrowedChannel<'a> {
    pub channel: Channel,
    connection: Arc<Connection>,
    _permit: Permit<'a>,
}

impl BorrowedChannel<'_> {
    pub(crate) fn frame_bytes(&self) -> usize {
        self.connection.configuration().frame_max() as usize
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.connection
    }
}

impl Connected {
    fn uses(&self, connection: &Arc<Connection>) -> bool {
        self.connection.as_ref().is_some_and(|current| Arc::ptr_eq(current, connection))
    }
}

impl Channels {
    pub(crate) fn new(connector: Connector) -> Self {
        Self {
            connector,
            state: Default::default(),
            permits: Permits::new(MAX_CHANNELS),
            confirms: Default::default(),
        }
    }

    pub(crate) async fn lend(&self, topic: &str) -> Result<BorrowedChannel<'_>, PublishError> {
        let asked = Instant::now();
        let _permit = self.permits.acquire(topic).await;
        let mut state = self.state.lock().await;
        // Callers who queued behind a failed attempt share its result.
        if let Some((_, error)) = state.last_failure.as_ref().filter(|(at, _)| *at > asked) {
            return Err(error.clone());
        }
        let opened = timeout(OPEN_TIMEOUT, self.open(&mut state)).await;
        match opened.unwrap_or_else(|_| Err("RabbitMQ did not answer".into())) {
            Ok((channel, connection)) => Ok(BorrowedChannel { channel, connection, _permit }),
            Err(cause) => {
                let error = outage(cause);
                *state =
                    Connected { last_failure: Some((Instant::now(), error.clone())), ..Connected::default() };
                Err(error)
            }
        }
    }

    async fn open(&self, state: &mut Connected) -> Result<(Channel, Arc<Connection>), BoxError> {
        let connection = match state.connection.clone().filter(|connection| connection.status().connected()) {
            Some(connection) => connection,
            None => {
                state.idle.clear();
                state.durable_queues.clear();
                Arc::clone(
                    state.connection.insert(Arc::new(self.connector.connect(HEARTBEAT_SECONDS, None).await?)),
                )
            }
        };
        while let Some(channel) = state.idle.pop() {
            if channel.status().connected() {
                return Ok((channel, connection));
            }
        }
        let channel = connection.create_channel().await?;
        channel.confirm_select(ConfirmSelectOptions::default()).await?;
        Ok((channel, connection))
    }

    pub(crate) async fn give_back(&self, lent: BorrowedChannel<'_>) {
        let mut state = self.state.lock().await;
        if state.uses(&lent.connection) {
            state.idle.push(lent.channel);
        }
    }

    /// Whether the queue of this name confirms messages that a restart would lose.
    pub(crate) async fn is_transient(&self, lent: &BorrowedChannel<'_>, queue: &str) -> lapin::Result<bool> {
        let Ok(name) = ShortString::try_new(queue) else { return Ok(false) };
        if queue.is_empty() || self.state.lock().await.durable_queues.contains(queue) {
            return Ok(false);
        }
        let lifetime = queue::lifetime(&lent.connection, name).await?;
        let mut state = self.state.lock().await;
        if matches!(lifetime, Lifetime::Durable) && state.uses(&lent.connection) {
            if state.durable_queues.len() >= MAX_KNOWN_QUEUES {
                state.durable_queues.clear();
            }
            state.durable_queues.insert(queue.to_owned());
        }
        Ok(matches!(lifetime, Lifetime::Transient))
    }

    /// The next queue of this name may be of another kind.
    pub(crate) async fn note_a_missing_queue(&self, queue: &str) {
        self.state.lock().await.durable_queues.remove(queue);
    }

    pub(crate) fn note_a_confirm(&self) {
        self.confirms.fetch_add(1, Relaxed);
        self.connector.note_an_answer();
    }

    /// A node that is cut off from its cluster keeps its connections and confirms nothing. This resolves when
    /// the channel's node has been left for that reason.
    pub(crate) async fn left_for_silence(&self, lent: &BorrowedChannel<'_>) {
        while let Some(patience) = self.connector.patience() {
            let confirms = self.confirms.load(Relaxed);
            sleep(patience).await;
            let mut state = self.state.lock().await;
            if !state.uses(&lent.connection) {
                return;
            } else if self.confirms.load(Relaxed) == confirms && !lent.connection.status().blocked() {
                self.connector.note_a_silence();
                *state = Connected::default();
                return;
            }
        }
        std::future::pending().await
    }
}
