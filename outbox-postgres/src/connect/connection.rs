//! A connection of our own, for replication and for finding the primary.
//! `postgres-protocol` does the authentication and the encoding.
//!
//! The ready-made client, `pgwire-replication`, installs a process-wide TLS provider and bounds its
//! buffer by count alone. This library may do neither.

use bytes::{Buf, BytesMut};
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use txoutbox_core::{BoxError, Error, ErrorKind, Result, limits};
use txoutbox_sql::diagnosis::{Cause, Diagnosis};
use txoutbox_sql::dialect::Dialect;

use super::frames::{Frame, Frames};
use super::route::Route;
use super::server::{Binding, Server};
use super::socket::{Socket, lost};
use crate::postgres::Postgres;

/// Room for the largest payload as hex.
const MAX_VALUE: usize = 2 * limits::PAYLOAD_BYTES + 1024;
const READ_SIZE: usize = 256 << 10;

/// A connection that speaks the protocol itself, as replication needs.
#[expect(missing_debug_implementations, reason = "it holds payloads")]
pub struct Connection {
    socket: Socket,
    frames: Frames<MAX_VALUE>,
}

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Ordinary statements.
    Queries,
    /// Streaming a slot.
    Replication {
        /// Whether text comes as it is stored, which need not be UTF-8.
        raw_text: bool,
    },
}

impl Connection {
    pub(crate) async fn open(route: Route, mode: Mode) -> Result<Self> {
        let server = &*std::sync::Arc::clone(&route.server);
        let mut connection = Self { socket: Socket::open(route).await?, frames: Frames::default() };
        let parameters = [
            ("user", &*server.user),
            ("database", &server.database),
            ("application_name", &server.application),
            (
                "client_encoding",
                if mode == (Mode::Replication { raw_text: true }) { "SQL_ASCII" } else { "UTF8" },
            ),
        ];
        let parameters = (parameters.into_iter())
            .chain((mode != Mode::Queries).then_some(("replication", "database")))
            .chain(server.options.as_deref().map(|options| ("options", options)));
        connection.send(|out| frontend::startup_message(parameters, out)).await?;
        connection.authenticate(server).await?;
        while connection.next().await?.tag != b'Z' {}
        Ok(connection)
    }

    /// When the server started. It fails unless that takes writes.
    pub async fn primary_since(&mut self) -> Result<String> {
        let query = Postgres::statements().fill("primary_since", &txoutbox_sql::Table::default(), &[])?;
        self.run(&query).await?.pop().ok_or_else(|| lost("the server is a standby, or read-only"))
    }

    /// Starts to stream from where the slot was last confirmed.
    pub async fn stream(&mut self, slot: &str, binary: bool) -> Result<()> {
        self.run("SET bytea_output = hex; SET DateStyle = ISO; SET TimeZone = UTC").await?;
        let options =
            format!("proto_version '1', publication_names '\"{slot}\"', binary '{binary}', messages 'true'");
        self.run(&format!("START_REPLICATION SLOT \"{slot}\" LOGICAL 0/0 ({options})")).await.map(drop)
    }

    /// Returns the values of the result, without its NULLs, once that ends or a stream begins.
    pub async fn run(&mut self, command: &str) -> Result<Vec<String>> {
        self.send(|out| frontend::query(command, out)).await?;
        let mut values = Vec::new();
        loop {
            match self.next().await? {
                Frame { tag: b'Z' | b'W', .. } => return Ok(values),
                Frame { tag: b'D', mut body } => {
                    for _ in 0..body.try_get_u16().map_err(lost)? {
                        if let Ok(length) = usize::try_from(body.try_get_i32().map_err(lost)?) {
                            values.push(
                                String::from_utf8_lossy(&body.split_to(length.min(body.len()))).into_owned(),
                            );
                        }
                    }
                }
                _ => {}
            }
        }
    }

    async fn authenticate(&mut self, server: &Server) -> Result<()> {
        let refused = |cause: BoxError| Diagnosis::new(ErrorKind::Config, Cause::Login).error(cause);
        let password = server.password.as_deref().unwrap_or_default().as_bytes();
        let mut scram = None;
        let mut is_bound = false;
        loop {
            let Frame { tag: b'R', mut body } = self.next().await? else { continue };
            let step = body.try_get_u32().map_err(lost)?;
            let offers_binding = step == 10
                && body.split(|&byte| byte == 0).any(|name| name == sasl::SCRAM_SHA_256_PLUS.as_bytes());
            is_bound |= offers_binding && self.socket.binding.is_some();
            if server.binding == Binding::Require && !is_bound {
                return Err(refused("channel binding is required, and the server does not offer it".into()));
            }
            match (step, &mut scram) {
                (0, None) => return Ok(()),
                (3, None) => self.send(|out| frontend::password_message(password, out)).await?,
                (5, None) => {
                    let hash = md5_hash(
                        server.user.as_bytes(),
                        password,
                        body.try_get_u32().map_err(lost)?.to_be_bytes(),
                    );
                    self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
                }
                (10, None) => {
                    let (mechanism, binding) = match self.socket.binding.clone() {
                        Some(hash) if is_bound => {
                            (sasl::SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash))
                        }
                        Some(_) => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
                        None => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
                    };
                    let first = scram.insert(sasl::ScramSha256::new(password, binding)).message();
                    self.send(|out| frontend::sasl_initial_response(mechanism, first, out)).await?;
                }
                (11, Some(exchange)) => {
                    exchange.update(&body).map_err(|cause| refused(cause.into()))?;
                    self.send(|out| frontend::sasl_response(exchange.message(), out)).await?;
                }
                (12, Some(exchange)) => {
                    exchange.finish(&body).map_err(|cause| refused(cause.into()))?;
                    scram = None;
                }
                _ => return Err(refused(format!("authentication step {step} is not supported").into())),
            }
        }
    }

    /// Lets the server discard the log up to `position`, and asks it to show that it is there.
    pub async fn confirm(&mut self, position: u64, ask: bool) -> Result<()> {
        let position = position.to_be_bytes();
        let status = [&b"r"[..], &position, &position, &position, &[0; 8], &[ask.into()]].concat();
        self.send(|out| frontend::CopyData::new(&status[..]).map(|data| data.write(out))).await
    }

    /// Returns once the server has hung up, and so has read everything that we sent.
    pub async fn close(mut self) -> Result<()> {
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
    pub async fn fill(&mut self) -> Result<()> {
        let incoming = &mut self.frames.incoming;
        if incoming.capacity() - incoming.len() < READ_SIZE / 4 {
            incoming.reserve(READ_SIZE);
        }
        match self.socket.read_buf(incoming).await.map_err(lost)? {
            0 => Err(lost("the server closed the connection")),
            _ => Ok(()),
        }
    }

    /// The next message, if it has arrived.
    pub fn buffered(&mut self) -> Result<Option<Frame>> {
        let frame = self.frames.pop();
        if let Some(Frame { tag: b'E', body, .. }) = &frame {
            let field = |code| body.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(&[code]));
            let [code, message] =
                [b'C', b'M'].map(|code| String::from_utf8_lossy(field(code).unwrap_or_default()));
            return Err(failure(&code, message.into_owned()));
        }
        Ok(frame)
    }
}

fn failure(code: &str, message: String) -> Error {
    let cause = match code {
        // A pooler refuses `replication`, or drops it and so opens a session that has no such commands.
        _ if code == "42601" || message.contains("startup parameter") => {
            "change data capture cannot pass through a pooler such as PgBouncer; give the address of PostgreSQL itself"
        }
        _ if code == "54000" || message.starts_with("invalid memory alloc request size") => {
            "the next row in the log takes over 1 GB as text, so PostgreSQL cannot send it; run `outbox remove-slot \
             --force`, and the relay will start again from the rows in the table"
        }
        _ => return Postgres::ERRORS.diagnose(&[code], &message).error(message),
    };
    Error::new(ErrorKind::Schema, cause).with_source(message)
}
