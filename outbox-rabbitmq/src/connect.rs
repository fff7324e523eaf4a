use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::tcp::OwnedTLSConfig;
use lapin::uri::AMQPUri;
use lapin::{Connection, ConnectionProperties};
use tokio::time::timeout;
use txoutbox_core::{BoxError, Error, ErrorKind, PublishError, Result};

use crate::transport::{self, FlowControl};

pub(crate) const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// A node has this long to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(500);
/// Where there is another node to go to, a silent one is given up after two of these.
const CLUSTERS_HEARTBEAT_SECONDS: u16 = 2;
/// How long a node of a cluster may leave a request unanswered, at first.
const SILENCE: Duration = Duration::from_secs(2);
const SILENCES_TO_DOUBLE: u32 = 6;

/// Connects to the node at this place, with this many seconds between heartbeats unless it has been told otherwise.
/// A connection that will receive messages is given flow control.
type Dial = Arc<
    dyn Fn(usize, u16, Option<FlowControl>) -> BoxFuture<'static, lapin::Result<Connection>> + Send + Sync,
>;

pub(crate) struct Connector {
    dial: Dial,
    nodes: usize,
    /// This is false if the service makes the connections.
    has_flow_control: bool,
    /// The node after the last one that it used, which has probably failed.
    next: AtomicUsize,
    /// How many attempts have met silence since the last answer.
    silences: AtomicU32,
}

impl Connector {
    pub(crate) fn to_urls(
        urls: &str,
        tls: impl Fn() -> OwnedTLSConfig + Send + Sync + 'static,
    ) -> Result<Self> {
        let uris = split(urls).map(parse).collect::<Result<Vec<_>>>()?;
        let nodes = uris.len();
        let dial = move |place: usize, heartbeat, flow| {
            let mut uri = uris[place].clone();
            let tls = tls();
            uri.query.heartbeat.get_or_insert(heartbeat);
            async move {
                let properties = ConnectionProperties::default().with_connection_name("txoutbox".into());
                match flow {
                    Some(flow) => transport::connect(uri, properties, tls, flow).await,
                    None => {
                        let runtime = lapin::runtime::default_runtime()?;
                        Connection::connect_uri_with_config(uri, properties, tls, runtime).await
                    }
                }
            }
            .boxed()
        };
        Ok(Self { has_flow_control: true, ..Self::new(Arc::new(dial), nodes) })
    }

    pub(crate) fn by_calling<F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = lapin::Result<Connection>> + Send + 'static,
    {
        Self::new(Arc::new(move |_, _, _| connect().boxed()), 1)
    }

    fn new(dial: Dial, nodes: usize) -> Self {
        Self { dial, nodes, has_flow_control: false, next: AtomicUsize::new(0), silences: AtomicU32::new(0) }
    }

    /// Makes a connector for another connection, which may be to another node.
    pub(crate) fn fork(&self) -> Self {
        Self { has_flow_control: self.has_flow_control, ..Self::new(Arc::clone(&self.dial), self.nodes) }
    }

    pub(crate) fn has_flow_control(&self) -> bool {
        self.has_flow_control
    }

    pub(crate) fn has_several_nodes(&self) -> bool {
        self.nodes > 1
    }

    /// How long to wait for a node before trying another, if there is one. It grows while no node answers in time,
    /// so that a slow link gets through in the end.
    pub(crate) fn patience(&self) -> Option<Duration> {
        let doublings = (self.silences.load(Relaxed) / SILENCES_TO_DOUBLE).min(8);
        self.has_several_nodes().then(|| SILENCE * (1 << doublings))
    }

    pub(crate) fn note_a_silence(&self) {
        self.silences.fetch_add(1, Relaxed);
    }

    pub(crate) fn note_an_answer(&self) {
        self.silences.store(0, Relaxed);
    }

    /// Connects to the first node that answers.
    pub(crate) async fn connect(
        &self,
        heartbeat: u16,
        flow: Option<&FlowControl>,
    ) -> lapin::Result<Connection> {
        let heartbeat =
            if self.has_several_nodes() { heartbeat.min(CLUSTERS_HEARTBEAT_SECONDS) } else { heartbeat };
        let (place, connection) = self.first_of(self.nodes, heartbeat, flow).await?;
        self.next.store(place + 1, Relaxed);
        Ok(connection)
    }

    /// Connects to any node but the one in use. There must be several.
    pub(crate) async fn connect_elsewhere(&self) -> lapin::Result<Connection> {
        Ok(self.first_of(self.nodes - 1, CLUSTERS_HEARTBEAT_SECONDS, None).await?.1)
    }

    async fn first_of(
        &self,
        nodes: usize,
        heartbeat: u16,
        flow: Option<&FlowControl>,
    ) -> lapin::Result<(usize, Connection)> {
        let first = self.next.load(Relaxed);
        let mut places = (0..nodes).map(|n| (first + n) % self.nodes);
        let mut tries = FuturesUnordered::new();
        loop {
            tries.extend(
                places.next().map(|place| {
                    (self.dial)(place, heartbeat, flow.cloned()).map(move |tried| (place, tried))
                }),
            );
            match timeout(HEAD_START, tries.select_next_some()).await {
                Ok((place, Ok(connection))) => return Ok((place, connection)),
                Ok((_, Err(error))) if tries.is_empty() && places.len() == 0 => return Err(error),
                _ => {}
            }
        }
    }
}

/// A password may have a comma too, but no `://`.
fn split(urls: &str) -> impl Iterator<Item = &str> {
    let starts_a_url = |rest: &str| {
        rest.split_once("://").is_some_and(|(scheme, _)| scheme.trim().chars().all(char::is_alphabetic))
    };
    let ends = urls.match_indices(',').map(|(at, _)| at).filter(move |at| starts_a_url(&urls[at + 1..]));
    ends.chain([urls.len()]).scan(0, |start, end| Some(urls[std::mem::replace(start, end + 1)..end].trim()))
}

fn parse(url: &str) -> Result<AMQPUri> {
    // The parser's message can quote the password.
    let uri = url.parse::<AMQPUri>().ok().filter(|uri| !uri.authority.host.contains(','));
    let mut uri = uri.ok_or_else(|| {
        let message = "the broker is not a URL like amqp://user:password@host:5672/vhost, or several whole ones with commas between them";
        Error::new(ErrorKind::Config, message)
    })?;
    // A URL that ends in `/` names the empty virtual host, which nobody means.
    if uri.vhost.is_empty() {
        uri.vhost = "/".to_owned();
    }
    Ok(uri)
}

/// An error that closed only the channel.
pub(crate) fn soft_error(error: &lapin::Error) -> Option<&AMQPSoftError> {
    let lapin::ErrorKind::ProtocolError(error) = error.kind() else { return None };
    if let AMQPErrorKind::Soft(soft) = error.kind() { Some(soft) } else { None }
}

pub(crate) fn outage(cause: BoxError) -> PublishError {
    let is_refused = cause.downcast_ref().and_then(soft_error) == Some(&AMQPSoftError::ACCESSREFUSED);
    PublishError::unavailable(cause).with_refused_credentials(is_refused)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_comma_before_a_scheme_parts_two_urls() {
        let urls: Vec<_> = super::split("amqp://u:p,q@a/v, amqps://u:p,q@b").collect();
        assert_eq!(urls, ["amqp://u:p,q@a/v", "amqps://u:p,q@b"]);
    }
}
