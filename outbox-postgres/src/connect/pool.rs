//! tokio-postgres over our own sockets. It takes a channel binding only from a TLS connector, so the socket,
//! which has negotiated TLS already, is handed over as the result of one.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use deadpool_postgres::{Connect, Manager, ManagerConfig, Pool, Runtime};
use tokio::io::{AsyncRead, AsyncWrite, Empty, ReadBuf};
use tokio::task::JoinHandle;
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};
use tokio_postgres::tls::{self, TlsConnect, TlsStream};
use tokio_postgres::{AsyncMessage, Client, Config, Connection};
use txoutbox_core::futures::future::BoxFuture;
use txoutbox_core::{BoxError, Error, RelayHandle, Result};

use super::socket::{Socket, lost};
use super::target::{Binding, Target};
use crate::{PgOutbox, notify};

impl Target {
    /// It connects when it is first used, and gives up on a free connection after `patience`.
    pub fn pool(&self, size: usize, patience: Duration) -> Result<Pool> {
        let manager = Manager::from_connect(Config::new(), self.clone(), ManagerConfig::default());
        let pool =
            Pool::builder(manager).max_size(size).runtime(Runtime::Tokio1).wait_timeout(Some(patience));
        pool.create_timeout(Some(self.timeout).filter(|&timeout| timeout < Duration::MAX))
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
        let mut config = Config::new();
        config.user(&self.user).dbname(&self.database).application_name(&self.application);
        self.password.iter().for_each(|password| _ = config.password(password));
        self.options.iter().for_each(|options| _ = config.options(options));
        config.channel_binding(if self.binding == Binding::Require {
            ChannelBinding::Require
        } else {
            ChannelBinding::Prefer
        });
        config
            .ssl_mode(SslMode::Require)
            .ssl_negotiation(SslNegotiation::Direct)
            .connect_raw(tokio::io::empty(), Opener(self))
            .await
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

struct Opener<'a>(&'a Target);

impl<'a> TlsConnect<Empty> for Opener<'a> {
    type Stream = Socket;
    type Error = Error;
    type Future = BoxFuture<'a, Result<Socket>>;

    fn connect(self, _: Empty) -> Self::Future {
        Box::pin(Socket::open(self.0))
    }
}

impl TlsStream for Socket {
    fn channel_binding(&self) -> tls::ChannelBinding {
        self.binding.clone().map_or_else(tls::ChannelBinding::none, tls::ChannelBinding::tls_server_end_point)
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
