//! A replication connection. `postgres-protocol` does the authentication and the encoding.
//!
//! The ready-made client, `pgwire-replication`, installs a process-wide TLS provider and bounds its
//! buffer by count alone. This library may do neither.

use bytes::{Buf, BytesMut};
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use txoutbox_core::{BoxError, Error, ErrorKind, Result, limits};
use txoutbox_sql::dialect::Dialect;
use txoutbox_sql::drivers::database_error;

use super::frames::{Frame, Frames};
use super::target::Target;
use crate::Postgres;

/// Room for the largest payload as hex.
const MAX_MESSAGE: usize = 2 * limits::PAYLOAD_BYTES + (2 << 20);
const KEPT_OF_OVERSIZED: usize = 1 << 20;
const READ_SIZE: usize = 256 << 10;

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Socket for S {}

pub(super) struct Connection {
    socket: Box<dyn Socket>,
    frames: Frames<MAX_MESSAGE, KEPT_OF_OVERSIZED>,
}

pub(super) fn lost(cause: impl Into<BoxError>) -> Error {
    database_error(ErrorKind::Unavailable, cause)
}

impl Connection {
    /// Connects, and starts to stream from where the slot was last confirmed.
    pub(super) async fn start(target: &Target, slot: &str) -> Result<Self> {
        let socket = open(target).await?;
        let mut connection = Self { socket, frames: Frames::default() };
        let parameters = [
            ("user", &*target.user),
            ("database", &target.database),
            ("replication", "database"),
            ("application_name", "txoutbox"),
            ("client_encoding", "UTF8"),
            ("bytea_output", "hex"),
        ];
        connection.send(|out| frontend::startup_message(parameters, out)).await?;
        connection.authenticate(target).await?;
        while connection.next().await?.tag != b'Z' {}
        let start = format!(
            "START_REPLICATION SLOT \"{slot}\" LOGICAL 0/0 (proto_version '1', publication_names '\"{slot}\"')"
        );
        connection.send(|out| frontend::query(&start, out)).await?;
        while connection.next().await?.tag != b'W' {}
        Ok(connection)
    }

    async fn authenticate(&mut self, target: &Target) -> Result<()> {
        let refused = |cause: BoxError| database_error(ErrorKind::Config, cause);
        let password = target.password.as_bytes();
        let mut scram = None;
        loop {
            let Frame { tag: b'R', mut body, .. } = self.next().await? else { continue };
            match (body.try_get_u32().map_err(lost)?, &mut scram) {
                (0, None) => return Ok(()),
                (3, None) => self.send(|out| frontend::password_message(password, out)).await?,
                (5, None) => {
                    let hash = md5_hash(
                        target.user.as_bytes(),
                        password,
                        body.try_get_u32().map_err(lost)?.to_be_bytes(),
                    );
                    self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
                }
                (10, None) => {
                    let first = scram
                        .insert(sasl::ScramSha256::new(password, sasl::ChannelBinding::unsupported()))
                        .message();
                    self.send(|out| frontend::sasl_initial_response(sasl::SCRAM_SHA_256, first, out)).await?;
                }
                (11, Some(exchange)) => {
                    exchange.update(&body).map_err(|cause| refused(cause.into()))?;
                    self.send(|out| frontend::sasl_response(exchange.message(), out)).await?;
                }
                (12, Some(exchange)) => {
                    exchange.finish(&body).map_err(|cause| refused(cause.into()))?;
                    scram = None;
                }
                (method, _) => {
                    return Err(refused(format!("authentication step {method} is not supported").into()));
                }
            }
        }
    }

    /// Lets the server discard the log up to `position`, and asks it to show that it is there.
    pub(super) async fn confirm(&mut self, position: u64, ask: bool) -> Result<()> {
        let position = position.to_be_bytes();
        let status = [&b"r"[..], &position, &position, &position, &[0; 8], &[ask.into()]].concat();
        self.send(|out| frontend::CopyData::new(&status[..]).map(|data| data.write(out))).await
    }

    /// Returns once the server has hung up, and so has read everything that we sent.
    pub(super) async fn close(mut self) -> Result<()> {
        let terminate = |out: &mut BytesMut| {
            frontend::terminate(out);
            Ok(())
        };
        self.send(terminate).await?;
        tokio::io::copy(&mut self.socket, &mut tokio::io::sink()).await.map(drop).map_err(lost)
    }

    async fn send(&mut self, encode: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<()> {
        let mut out = BytesMut::new();
        encode(&mut out).map_err(lost)?;
        self.socket.write_all(&out).await.map_err(lost)?;
        self.socket.flush().await.map_err(lost)
    }

    async fn next(&mut self) -> Result<Frame> {
        loop {
            match self.buffered()? {
                Some(frame) => return Ok(frame),
                None => self.fill().await?,
            }
        }
    }

    /// Reads once. It is safe to cancel.
    pub(super) async fn fill(&mut self) -> Result<()> {
        let incoming = &mut self.frames.incoming;
        if incoming.capacity() - incoming.len() < READ_SIZE / 4 {
            incoming.reserve(READ_SIZE);
        }
        match self.socket.read_buf(incoming).await.map_err(lost)? {
            0 => Err(lost("the server closed the replication connection")),
            _ => Ok(()),
        }
    }

    /// The next message, if it has arrived.
    pub(super) fn buffered(&mut self) -> Result<Option<Frame>> {
        let frame = self.frames.pop();
        if let Some(Frame { tag: b'E', body, .. }) = &frame {
            let field = |code| body.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(&[code]));
            let [code, message] =
                [b'C', b'M'].map(|code| String::from_utf8_lossy(field(code).unwrap_or_default()));
            return Err(database_error(Postgres::classify(&code), message.into_owned()));
        }
        Ok(frame)
    }
}

async fn open(target: &Target) -> Result<Box<dyn Socket>> {
    #[cfg(unix)]
    if target.host.starts_with('/') {
        let path = format!("{}/.s.PGSQL.{}", target.host, target.port);
        return Ok(Box::new(tokio::net::UnixStream::connect(path).await.map_err(lost)?));
    }
    let mut socket = TcpStream::connect((&*target.host, target.port)).await.map_err(lost)?;
    socket.set_nodelay(true).map_err(lost)?;
    let Some(tls) = target.tls.clone() else { return Ok(Box::new(socket)) };
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await.map_err(lost)?;
    match socket.read_u8().await.map_err(lost)? {
        b'S' => {
            let name = target.host.clone().try_into().map_err(lost)?;
            Ok(Box::new(tokio_rustls::TlsConnector::from(tls).connect(name, socket).await.map_err(lost)?))
        }
        _ if target.tls_required => Err(database_error(ErrorKind::Config, "the server does not offer TLS")),
        _ => Ok(Box::new(socket)),
    }
}
