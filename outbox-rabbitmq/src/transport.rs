//! What stands between a source's socket and lapin. It makes [frames](crate::frames) readable, and bounds memory.
//!
//! RabbitMQ limits a prefetch only by the number of messages, and lapin reads all that comes. So the transport stops
//! reading while the source has enough bytes waiting, and TCP leaves the rest with the broker.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use async_rs::traits::Reactor;
use async_rs::util::RuntimeParts;
use async_rs::{Runtime, Tokio};
use futures::{AsyncRead, AsyncWrite, Stream};
use lapin::tcp::{AMQPUriTcpExt, OwnedTLSConfig};
use lapin::uri::AMQPUri;
use lapin::{AsyncTcpStream, Connection, ConnectionProperties};
use parking_lot::{Mutex, MutexGuard};

use crate::frames::{self, Frame};

/// A source's queues share this much room for messages that wait.
const MAX_WAITING_BYTES: u64 = 8 << 20;
/// A queue's share is never less, so that a whole prefetch of small messages fits.
const LEAST_SHARE_BYTES: u64 = 1 << 20;
/// lapin takes no larger frame.
const MAX_FRAME_BYTES: usize = 16 << 20;
const READ_BYTES: usize = 64 << 10;

type Socket = AsyncTcpStream<<Tokio as Reactor>::TcpStream>;

/// Counts the bytes that a connection has read and its source has not yet taken.
#[derive(Clone)]
pub(crate) struct FlowControl(Arc<Mutex<Flow>>);

struct Flow {
    /// No further message is read while this much waits.
    max_waiting_bytes: u64,
    waiting_bytes: u64,
    is_aborted: bool,
    reader: Option<Waker>,
}

impl Flow {
    fn is_full(&self) -> bool {
        self.waiting_bytes >= self.max_waiting_bytes
    }

    fn wake_the_reader(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }
}

impl FlowControl {
    /// Controls the connection of one queue, in a source that has this many `queues`.
    pub(crate) fn for_one_of(queues: usize) -> Self {
        let max_waiting_bytes = (MAX_WAITING_BYTES / queues.max(1) as u64).max(LEAST_SHARE_BYTES);
        Self::new(max_waiting_bytes)
    }

    /// For a connection whose prefetch is its only bound.
    pub(crate) fn unlimited() -> Self {
        Self::new(u64::MAX)
    }

    fn new(max_waiting_bytes: u64) -> Self {
        let flow = Flow { max_waiting_bytes, waiting_bytes: 0, is_aborted: false, reader: None };
        Self(Arc::new(Mutex::new(flow)))
    }

    /// Gives the control of the last connection away, and starts anew with the same share.
    pub(crate) fn take(&mut self) -> Self {
        let next = Self::new(self.lock().max_waiting_bytes);
        std::mem::replace(self, next)
    }

    fn lock(&self) -> MutexGuard<'_, Flow> {
        self.0.lock()
    }

    /// Resolves once reading has stopped. No reply to a request gets through then.
    pub(crate) async fn fills(&self) {
        while !self.lock().is_full() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// The source has taken a body of this size.
    pub(crate) fn release(&self, bytes: usize) {
        let mut flow = self.lock();
        let was_full = flow.is_full();
        flow.waiting_bytes = flow.waiting_bytes.saturating_sub(bytes as u64);
        if was_full {
            flow.wake_the_reader();
        }
    }

    /// Drops the socket without the closing handshake.
    pub(crate) fn abort(&self) {
        let mut flow = self.lock();
        flow.is_aborted = true;
        flow.wake_the_reader();
    }
}

pub(crate) async fn connect(
    uri: AMQPUri,
    properties: ConnectionProperties,
    tls: OwnedTLSConfig,
    flow: FlowControl,
) -> lapin::Result<Connection> {
    let tokio = Runtime::tokio_current();
    let runtime = Runtime::new(RuntimeParts::new(Tokio::current(), TransportReactor(Tokio::current())));
    let open = async move |uri: AMQPUri, _| {
        let connecting = uri.connect_with_config_async(tls.as_ref(), &tokio);
        let limit = uri.query.connection_timeout().unwrap_or(Duration::MAX);
        let socket = tokio::time::timeout(limit, connecting).await.map_err(io::Error::from)??;
        Ok(AsyncTcpStream::Plain(Transport::new(socket, flow.clone())))
    };
    Connection::connector(uri, runtime, open, properties).await
}

struct Transport {
    socket: Socket,
    flow: FlowControl,
    /// The first `filled` bytes are from the socket, and begin with a frame.
    input: Vec<u8>,
    filled: usize,
    /// Whole frames for lapin.
    output: io::Cursor<Vec<u8>>,
    /// Whether a message is being held back.
    is_paused: bool,
    owes_a_heartbeat: bool,
}

impl Transport {
    fn new(socket: Socket, flow: FlowControl) -> Self {
        Self {
            socket,
            flow,
            input: vec![0; READ_BYTES],
            filled: 0,
            output: io::Cursor::default(),
            is_paused: false,
            owes_a_heartbeat: false,
        }
    }

    /// Refills the output with the whole frames that may pass.
    fn pass_frames(&mut self, reader: &Waker) -> io::Result<()> {
        let mut flow = self.flow.lock();
        if flow.is_aborted {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        flow.reader = Some(reader.clone());
        self.output.set_position(0);
        let output = self.output.get_mut();
        output.clear();
        self.is_paused = false;

        let mut passed = 0;
        while let Some(length) = frames::length(&self.input[passed..self.filled]) {
            if length > MAX_FRAME_BYTES {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidData,
                    "the server does not speak AMQP 0-9-1",
                ));
            }
            let Some(frame) = self.input[passed..self.filled].get(..length).map(Frame) else { break };
            if frame.begins_a_delivery() && flow.is_full() {
                self.is_paused = true;
                break;
            }
            flow.waiting_bytes = flow.waiting_bytes.saturating_add(frame.body_bytes().unwrap_or(0));
            frame.write_readably(output);
            passed += length;
        }
        if passed > 0 {
            self.input.copy_within(passed..self.filled, 0);
            self.filled -= passed;
        }
        if std::mem::take(&mut self.owes_a_heartbeat) {
            output.extend(frames::HEARTBEAT);
        }
        Ok(())
    }
}

impl AsyncRead for Transport {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        loop {
            let count = this.output.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Poll::Ready(Ok(count));
            }
            this.pass_frames(cx.waker())?;
            if !this.output.get_ref().is_empty() {
                continue;
            }
            if this.is_paused {
                return Poll::Pending;
            }
            if this.filled == this.input.len() {
                this.input.resize(this.filled + READ_BYTES, 0);
            }
            match ready!(Pin::new(&mut this.socket).poll_read(cx, &mut this.input[this.filled..]))? {
                0 => return Poll::Ready(Ok(0)),
                count => this.filled += count,
            }
        }
    }
}

impl AsyncWrite for Transport {
    /// During a pause the broker's heartbeats cannot be read, and lapin would take it for dead. So each of lapin's own
    /// is answered here.
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.is_paused {
            self.owes_a_heartbeat = true;
            self.flow.lock().wake_the_reader();
        }
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_close(cx)
    }
}

/// lapin takes the type of its socket from its reactor. This one lends Tokio's timers, and opens no socket itself.
#[derive(Clone, Debug)]
struct TransportReactor(Tokio);

impl Reactor for TransportReactor {
    type TcpStream = Transport;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn register<H: Read + Write + Send + 'static>(
        &self,
        _socket: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        Err::<Transport, _>(io::ErrorKind::Unsupported.into())
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(
        &self,
        _: SocketAddr,
    ) -> impl Future<Output = io::Result<Transport>> + Send + 'static {
        std::future::ready(Err(io::ErrorKind::Unsupported.into()))
    }
}
