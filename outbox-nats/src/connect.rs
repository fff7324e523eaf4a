use std::time::Duration;

use async_nats::{ConnectOptions, Event, ServerAddr};
use percent_encoding::percent_decode_str;
use tokio::sync::watch;
use txoutbox_core::{BoxError, Error, ErrorKind, Result};

use crate::server_errors::ServerErrors;
use crate::{NatsPublisher, nodes};

fn wrong(message: &str, cause: impl Into<BoxError>) -> Error {
    Error::new(ErrorKind::Config, message).with_source(cause)
}

impl NatsPublisher {
    /// How long one try to connect may take. Give options of your own the same, so that a frozen node is soon passed over.
    pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

    /// A publisher for `nats://host:port` or `tls://host:port`, or several with commas between them.
    /// A URL may hold `user:password@` or `token@`. It does not wait for the server.
    pub async fn connect(urls: &str) -> Result<Self> {
        Self::open(urls, Self::default_options()?).await
    }

    /// The options that [`connect`](Self::connect) uses: TLS where the URL or the server asks for it,
    /// with the system's authorities, and no need for a process-wide provider. A server has 2 s to let it in.
    pub fn default_options() -> Result<ConnectOptions> {
        let options = ConnectOptions::new().connection_timeout(Self::CONNECT_TIMEOUT);
        Ok(options.tls_optional().tls_client_config(txoutbox_tls::Tls::default().config()?))
    }

    /// Like [`connect`](Self::connect), with more options: credentials, say. It replaces their name,
    /// ping interval, event callback and rules for reconnecting.
    pub async fn connect_with(urls: &str, options: ConnectOptions) -> Result<Self> {
        // The options may have no TLS settings of their own.
        if urls.contains("tls://") {
            txoutbox_tls::ensure_a_default_provider();
        }
        Self::open(urls, options).await
    }

    async fn open(urls: &str, mut options: ConnectOptions) -> Result<Self> {
        let servers: Result<Vec<ServerAddr>, _> = urls.split(',').map(str::parse).collect();
        let servers = servers
            .map_err(|_| Error::new(ErrorKind::Config, "the server is not a URL like nats://host:4222"))?;
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        options = match servers.first().map(|server| (server.username(), server.password())) {
            Some((Some(user), Some(password))) => options.user_and_password(decode(user), decode(password)),
            Some((Some(token), None)) => options.token(decode(token)),
            _ => options,
        };
        let (heard, server_errors) = watch::channel(ServerErrors::default());
        let options = nodes::in_turn(options)
            .name("txoutbox")
            .retry_on_initial_connect()
            .max_reconnects(None)
            .reconnect_delay_callback(|attempts| {
                Duration::from_millis(100) * (attempts.clamp(1, 21) - 1) as u32
            })
            .ping_interval(Duration::from_secs(if servers.len() > 1 { 2 } else { 5 }))
            .event_callback(move |event| {
                if let Event::ServerError(_) | Event::ClientError(_) = event {
                    heard.send_modify(|server_errors| server_errors.note(event.to_string()));
                }
                std::future::ready(())
            });
        let client =
            options.connect(servers).await.map_err(|cause| wrong("the NATS settings are wrong", cause))?;
        let mut publisher = Self::new(client);
        publisher.server_errors = server_errors;
        publisher.nodes.is_ours = true;
        Ok(publisher)
    }
}
