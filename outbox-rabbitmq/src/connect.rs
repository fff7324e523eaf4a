use futures::FutureExt;
use futures::future::BoxFuture;
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::tcp::OwnedTLSConfig;
use lapin::uri::AMQPUri;
use lapin::{Connection, ConnectionProperties};
use txoutbox_core::{Error, ErrorKind, Result};

/// Connects, with this many seconds between heartbeats unless it has been told otherwise.
pub(crate) type Connector = Box<dyn Fn(u16) -> BoxFuture<'static, lapin::Result<Connection>> + Send + Sync>;

pub(crate) fn to_url(
    url: &str,
    tls: impl Fn() -> OwnedTLSConfig + Send + Sync + 'static,
) -> Result<Connector> {
    // The parser's message can quote the password.
    let wrong = |_| {
        Error::new(ErrorKind::Config, "the broker is not a URL like amqp://user:password@host:5672/vhost")
    };
    let mut uri: AMQPUri = url.parse().map_err(wrong)?;
    // A URL that ends in `/` names the empty virtual host, which nobody means.
    if uri.vhost.is_empty() {
        uri.vhost = "/".to_owned();
    }
    Ok(Box::new(move |heartbeat| {
        let (mut uri, tls) = (uri.clone(), tls());
        uri.query.heartbeat.get_or_insert(heartbeat);
        Box::pin(async move {
            let properties = ConnectionProperties::default().with_connection_name("txoutbox".into());
            Connection::connect_uri_with_config(uri, properties, tls, lapin::runtime::default_runtime()?)
                .await
        })
    }))
}

pub(crate) fn by_calling<F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Connector
where
    F: Future<Output = lapin::Result<Connection>> + Send + 'static,
{
    Box::new(move |_| connect().boxed())
}

/// An error that closed only the channel.
pub(crate) fn soft_error(error: &lapin::Error) -> Option<&AMQPSoftError> {
    let lapin::ErrorKind::ProtocolError(error) = error.kind() else { return None };
    if let AMQPErrorKind::Soft(soft) = error.kind() { Some(soft) } else { None }
}
