//! One connection, which is made when it is needed and dropped when it fails.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::{Mutex, MutexGuard};
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, FromRedisValue, Pipeline, RedisError, RedisResult,
};
use txoutbox_core::publisher::FailureClass;
use txoutbox_core::{Error, ErrorKind, PublishError, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
/// What a server answers when it can take no write at all.
const OUTAGES: [&str; 10] = [
    "OOM",
    "LOADING",
    "READONLY",
    "MASTERDOWN",
    "CLUSTERDOWN",
    "BUSY",
    "NOREPLICAS",
    "MISCONF",
    "TRYAGAIN",
    "NOAUTH",
];

type Connecting = Shared<BoxFuture<'static, Result<MultiplexedConnection, PublishError>>>;

pub(crate) struct Link {
    client: Client,
    current: Mutex<Option<Connecting>>,
    connections: AtomicU64,
}

/// The URL stays out of the error, because it may hold a password.
pub(crate) fn client(url: &str) -> Result<Client> {
    Client::open(url).map_err(|_| {
        Error::new(ErrorKind::Config, "write the URL of Redis like redis://user:password@host:6379/0")
    })
}

fn unavailable(error: RedisError) -> PublishError {
    let is_login = error.kind() == redis::ErrorKind::AuthenticationFailed
        || matches!(error.code(), Some("NOAUTH" | "WRONGPASS"));
    PublishError::unavailable(error).with_refused_credentials(is_login)
}

pub(crate) fn classified(error: RedisError) -> PublishError {
    match error.code() {
        Some(code) if !OUTAGES.contains(&code) => PublishError::failed(error),
        _ => unavailable(error),
    }
}

impl Link {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, current: Mutex::default(), connections: AtomicU64::new(0) }
    }

    /// The connection's number, which grows at each reconnection.
    pub(crate) fn connection(&self) -> u64 {
        self.connections.load(Relaxed)
    }

    fn current(&self) -> MutexGuard<'_, Option<Connecting>> {
        self.current.lock()
    }

    fn connect(&self) -> Connecting {
        self.connections.fetch_add(1, Relaxed);
        let client = self.client.clone();
        if matches!(client.get_connection_info().addr(), ConnectionAddr::TcpTls { .. }) {
            txoutbox_tls::ensure_a_default_provider();
        }
        let config = AsyncConnectionConfig::new().set_connection_timeout(Some(CONNECT_TIMEOUT));
        let config = config.set_response_timeout(Some(RESPONSE_TIMEOUT));
        async move { client.get_multiplexed_async_connection_with_config(&config).await.map_err(unavailable) }
            .boxed()
            .shared()
    }

    pub(crate) async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, PublishError> {
        self.exchange(|mut connection| async move { command.query_async(&mut connection).await }).await
    }

    pub(crate) async fn ask_all<T: FromRedisValue>(&self, commands: &Pipeline) -> Result<T, PublishError> {
        self.exchange(|mut connection| async move { commands.query_async(&mut connection).await }).await
    }

    async fn exchange<T, F>(&self, query: impl FnOnce(MultiplexedConnection) -> F) -> Result<T, PublishError>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let connecting = self.current().get_or_insert_with(|| self.connect()).clone();
        let answer = async { query(connecting.clone().await?).await.map_err(classified) };
        // After a failover, the name leads to another server.
        answer.await.inspect_err(|error| {
            let is_outage = error.class() == FailureClass::Unavailable;
            self.current().take_if(|current| is_outage && current.ptr_eq(&connecting));
        })
    }

    /// The next request connects anew.
    pub(crate) fn disconnect(&self) {
        *self.current() = None;
    }
}
