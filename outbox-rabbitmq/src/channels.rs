//! A connection that is replaced when it breaks, and its idle channels.

use std::sync::Arc;
use std::time::Duration;

use lapin::options::ConfirmSelectOptions;
use lapin::{Channel, Connection};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use txoutbox_core::publisher::{Permit, Permits};
use txoutbox_core::{BoxError, PublishError};

use crate::connect::Connector;

const HEARTBEAT_SECONDS: u16 = 10;
const OPEN_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CHANNELS: usize = 64;

pub(crate) struct Channels {
    connector: Connector,
    state: Mutex<State>,
    permits: Permits,
}

#[derive(Default)]
struct State {
    connection: Option<Arc<Connection>>,
    idle: Vec<Channel>,
    last_failure: Option<(Instant, PublishError)>,
}

/// A channel in confirm mode, for one user. Unless it is given back, it is closed.
pub(crate) struct Lent<'a> {
    pub channel: Channel,
    pub frame_bytes: usize,
    _permit: Permit<'a>,
}

impl Channels {
    pub(crate) fn new(connector: Connector) -> Self {
        Self { connector, state: Mutex::default(), permits: Permits::new(MAX_CHANNELS) }
    }

    pub(crate) async fn lend(&self, topic: &str) -> Result<Lent<'_>, PublishError> {
        let (asked, _permit) = (Instant::now(), self.permits.acquire(topic).await);
        let mut state = self.state.lock().await;
        // Those who queued behind a failed attempt share its result.
        if let Some((_, error)) = state.last_failure.as_ref().filter(|(at, _)| *at > asked) {
            return Err(error.clone());
        }
        let opened = timeout(OPEN_TIMEOUT, self.open(&mut state)).await;
        match opened.unwrap_or_else(|_| Err("RabbitMQ did not answer".into())) {
            Ok((channel, frame_bytes)) => Ok(Lent { channel, frame_bytes, _permit }),
            Err(cause) => {
                let error = PublishError::unavailable(cause);
                *state = State { last_failure: Some((Instant::now(), error.clone())), ..State::default() };
                Err(error)
            }
        }
    }

    async fn open(&self, state: &mut State) -> Result<(Channel, usize), BoxError> {
        let connection = match state.connection.clone().filter(|connection| connection.status().connected()) {
            Some(connection) => connection,
            None => {
                state.idle.clear();
                Arc::clone(state.connection.insert(Arc::new((self.connector)(HEARTBEAT_SECONDS).await?)))
            }
        };
        let frame_bytes = connection.configuration().frame_max() as usize;
        while let Some(channel) = state.idle.pop() {
            if channel.status().connected() {
                return Ok((channel, frame_bytes));
            }
        }
        let channel = connection.create_channel().await?;
        channel.confirm_select(ConfirmSelectOptions::default()).await?;
        Ok((channel, frame_bytes))
    }

    pub(crate) async fn give_back(&self, lent: Lent<'_>) {
        self.state.lock().await.idle.push(lent.channel);
    }
}
