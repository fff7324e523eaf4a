//! Leaves a node of a cluster that gives no answers.
//!
//! The client notices only a connection that breaks. A node that is cut off from the others keeps its connections,
//! and a request that is sent during an election is dropped in silence.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_nats::connection::State;
use async_nats::{Client, ConnectOptions, ReconnectToServer, Server, ServerAddr};
use futures::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// Longer than a frozen node may hold up the connection.
const CONNECT_WAIT: Duration = Duration::from_secs(3);
const LEAST_PATIENCE: Duration = Duration::from_secs(1);
const MOST_PATIENCE: Duration = Duration::from_secs(4);

pub(crate) struct Nodes {
    pub client: Client,
    /// A client that the service also uses is never made to reconnect.
    pub is_ours: bool,
    liveness: Mutex<Liveness>,
}

struct Liveness {
    /// The last answer, or the last move to another node.
    at: Instant,
    /// The patience follows the pace of the answers, so that a slow cluster is not taken for a silent one.
    patience: Duration,
    /// The number of the last connection that was left.
    left: Option<u64>,
}

impl Nodes {
    pub(crate) fn new(client: Client) -> Self {
        let liveness = Mutex::new(Liveness { at: Instant::now(), patience: LEAST_PATIENCE, left: None });
        Self { client, is_ours: false, liveness }
    }

    fn liveness(&self) -> MutexGuard<'_, Liveness> {
        self.liveness.lock()
    }

    /// The connection's number, which grows at each reconnection.
    pub(crate) fn connection(&self) -> u64 {
        self.client.statistics().connects.load(Relaxed)
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.client.server_info().cluster.is_some()
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.client.connection_state() == State::Connected && self.liveness().left != Some(self.connection())
    }

    /// Waits a little for a connection, and returns whether there is one.
    pub(crate) async fn connects(&self) -> bool {
        let wait = async {
            while !self.is_connected() {
                sleep(CONNECT_WAIT / 60).await;
            }
        };
        timeout(CONNECT_WAIT, wait).await.is_ok()
    }

    /// `None` if a cluster takes too long over the request.
    pub(crate) async fn patiently<T>(&self, request: impl Future<Output = T>) -> Option<T> {
        let mut request = pin!(request);
        let began = Instant::now();
        let mut waited = Duration::ZERO;
        while let patience = { self.liveness().patience }
            && waited < patience
        {
            match timeout_at(began + patience, &mut request).await {
                Ok(answer) => return Some(answer),
                Err(_) => waited = patience,
            }
        }
        if self.is_cluster() { None } else { Some(request.await) }
    }

    pub(crate) fn note_an_answer(&self, asked: Instant) {
        let mut liveness = self.liveness();
        let now = Instant::now();
        liveness.at = now;
        liveness.patience = (4 * (now - asked)).clamp(LEAST_PATIENCE, MOST_PATIENCE);
    }

    /// Moves to another node, unless this one is new or answers others. Returns whether it did.
    pub(crate) fn leave_if_silent(&self) -> bool {
        let mut liveness = self.liveness();
        let leaves = self.is_ours
            && liveness.at.elapsed() >= LEAST_PATIENCE
            && self.client.connection_state() == State::Connected
            && self.is_cluster()
            && matches!(self.client.force_reconnect().now_or_never(), Some(Ok(())));
        if leaves {
            let patience = liveness.patience.mul_f32(1.03).min(MOST_PATIENCE);
            *liveness = Liveness { at: Instant::now(), patience, left: Some(self.connection()) };
        }
        leaves
    }

    /// Leaves the node if it gave no answer to a request that a sound node would have answered.
    pub(crate) fn or_leave<T, E>(&self, answer: Result<T, E>) -> Result<T, E> {
        answer.inspect_err(|_| _ = self.leave_if_silent())
    }
}

/// Left to itself the client picks at random, and so often returns to the node that it has just left.
pub(crate) fn in_turn(options: ConnectOptions) -> ConnectOptions {
    let last = Mutex::new(None::<ServerAddr>);
    options.reconnect_to_server_callback(move |mut servers: Vec<Server>, _| {
        let mut last = last.lock();
        let was = servers.iter().position(|server| Some(&server.addr) == last.as_ref());
        match was {
            Some(place) => servers.rotate_left(place + 1),
            None => fastrand::shuffle(&mut servers),
        }
        let others = &servers[..servers.len() - usize::from(was.is_some())];
        *last = others.iter().min_by_key(|server| server.failed_attempts).map(|server| server.addr.clone());
        std::future::ready(last.clone().map(|addr| ReconnectToServer { addr, delay: None }))
    })
}
