//! tokio-postgres over our own sockets. It takes a channel binding only from a TLS connector, so the socket,
//! which has negotiated TLS already, is handed over as the result of one.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use deadpool_postgres::{Connect, Manager, ManagerConfig, Pool, Runtime};
use tokio::io::Empty;
use tokio::task::JoinHandle;
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};
use tokio_postgres::tls::{self, TlsConnect, TlsStream};
use tokio_postgres::{AsyncMessage, Client, Config, Connection};
use txoutbox_core::futures::future::BoxFuture;
use txoutbox_core::{BoxError, Error, RelayHandle, Result, Rotating};

use super::route::Route;
use super::server::Binding;
use super::socket::{Socket, lost};
use super::target::Target;
use crate::drivers::tokio_postgres::diagnose;
use crate::notify;
use crate::postgres::PgOutbox;

/// A pool of up to `size` connections that reads `url` as libpq does. With several hosts, or with
/// `target_session_attrs=read-write`, it finds the primary, and moves as soon as another takes over.
///
/// It connects when it is first used, and waits 30 s for a free connection.
///
/// ```
/// let pool = txoutbox_postgres::pool("postgres://shop@db-1:5432,db-2:5432/shop", 10)?;
/// # Ok::<_, txoutbox_core::Error>(())
/// ```
pub fn pool(url: &str, size: usize) -> Result<Pool> {
    Target::parse(url)?.pool(size, Duration::from_secs(30))
}

/// Like [`pool`], and each new connection logs in as the latest URL says. That must keep its hosts and its database.
pub fn rotating_pool(url: &Rotating<String>, size: usize) -> Result<Pool> {
    Target::rotating(url)?.pool(size, Duration::from_secs(30))
}

impl Target {
    /// It connects when it is first used, and gives up on a free connection after `patience`.
    pub fn pool(&self, size: usize, patience: Duration) -> Result<Pool> {
        let manager = Manager::from_connect(Config::new(), self.clone(), ManagerConfig::default());
        let pool =
            Pool::builder(manager).max_size(size).runtime(Runtime::Tokio1).wait_timeout(Some(patience));
        pool.create_timeout(
            Some(self.servers.current()[0].timeout).filter(|&timeout| timeout < Duration::MAX),
        )
        .build()
        .map_err(lost)
    }

    /// Like `wake_on_notify`, on a connection of its own.
    pub async fn wake_on_notify(&self, outbox: &PgOutbox, relay: RelayHandle) {
        let listen = async || -> Result<Infallible, BoxError> {
            let (client, mut connection) = self.log_in().await?;
            let notifications = async {
                while let Some(message) =
                    std::future::poll_fn(|context| connection.poll_message(context)).await
                {
                    if let AsyncMessage::Notification(_) = message? {
                        relay.wake();
                    }
                }
                Ok(())
            };
            let listen = format!("LISTEN {}", notify::channel(outbox));
            tokio::try_join!(client.batch_execute(&listen), notifications)?;
            Err("the server closed the connection".into())
        };
        notify::keep_listening(listen).await
    }

    async fn log_in(&self) -> Result<(Client, Connection<Empty, Socket>), tokio_postgres::Error> {
        let route = self.route().await;
        let mut config = Config::new();
        let server = route
            .as_ref()
            .map_or_else(|_| Arc::clone(&self.servers.current()[0]), |route| Arc::clone(&route.server));
        config.user(&server.user).dbname(&server.database).application_name(&server.application);
        server.password.iter().for_each(|password| _ = config.password(password));
        server.options.iter().for_each(|options| _ = config.options(options));
        config.channel_binding(if server.binding == Binding::Require {
            ChannelBinding::Require
        } else {
            ChannelBinding::Prefer
        });
        config
            .ssl_mode(SslMode::Require)
            .ssl_negotiation(SslNegotiation::Direct)
            .connect_raw(tokio::io::empty(), Opener(route))
            .await
            .inspect_err(|error| self.servers.failed(&Error::new(diagnose(error).kind, "cannot log in")))
    }
}

impl Connect for Target {
    fn connect(&self, _: &Config) -> BoxFuture<'_, Result<(Client, JoinHandle<()>), tokio_postgres::Error>> {
        Box::pin(async {
            let (client, connection) = self.log_in().await?;
            // The client reports a failure at its next call.
            Ok((client, tokio::spawn(async { drop(connection.await) })))
        })
    }
}

/// Only from here can an error of ours become one of tokio-postgres's.
struct Opener(Result<Route>);

impl TlsConnect<Empty> for Opener {
    type Stream = Socket;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Socket>>;

    fn connect(self, _: Empty) -> Self::Future {
        Box::pin(async { Socket::open(self.0?).await })
    }
}

impl TlsStream for Socket {
    fn channel_binding(&self) -> tls::ChannelBinding {
        self.binding.clone().map_or_else(tls::ChannelBinding::none, tls::ChannelBinding::tls_server_end_point)
    }
}
