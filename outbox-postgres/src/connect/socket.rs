use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use ring::digest::{self, SHA256, SHA384, SHA512};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use txoutbox_core::futures::FutureExt;
use txoutbox_core::futures::future::{BoxFuture, Fuse, FusedFuture};
use txoutbox_core::{BoxError, Error, ErrorKind, Result};
use txoutbox_sql::diagnosis::{Cause, Diagnosis};
use x509_cert::der::Decode;

use super::route::Route;
use super::server::{Binding, Server};

const REPLACED: &str = "another server has become the primary";

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// A connection that is ready for the start-up message. It fails once its server has been replaced.
pub(crate) struct Socket {
    stream: Box<dyn Stream>,
    replaced: Fuse<BoxFuture<'static, ()>>,
    /// The hash of the server's certificate, if SCRAM may be bound to it.
    pub binding: Option<Vec<u8>>,
}

type Opened = (Box<dyn Stream>, Option<Vec<u8>>);

/// The error for a connection that has failed.
pub fn lost(cause: impl Into<BoxError>) -> Error {
    Diagnosis::from(ErrorKind::Unavailable).error(cause)
}

fn no_tls(cause: impl Into<BoxError>) -> Error {
    Diagnosis::new(ErrorKind::Config, Cause::Tls).error(cause)
}

impl Socket {
    pub(crate) async fn open(Route { server, mut replaced }: Route) -> Result<Self> {
        let (stream, binding) = tokio::select! {
            () = &mut replaced => return Err(lost(REPLACED)),
            opened = tokio::time::timeout(server.timeout, Self::connect(&server)) => {
                opened.map_err(|_| lost("connecting timed out"))??
            }
        };
        Ok(Self { stream, replaced: replaced.fuse(), binding })
    }

    fn stream(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut dyn Stream>> {
        if self.replaced.is_terminated() || self.replaced.poll_unpin(context).is_ready() {
            return Err(io::Error::new(io::ErrorKind::ConnectionAborted, REPLACED));
        }
        Ok(Pin::new(&mut *self.stream))
    }

    async fn connect(server: &Server) -> Result<Opened> {
        #[cfg(unix)]
        if server.address.starts_with('/') {
            let path = format!("{}/.s.PGSQL.{}", server.address, server.port);
            return Ok((Box::new(tokio::net::UnixStream::connect(path).await.map_err(lost)?), None));
        }
        let mut stream = TcpStream::connect((&*server.address, server.port)).await.map_err(lost)?;
        stream.set_nodelay(true).map_err(lost)?;
        if let Some(tls) = server.tls.clone() {
            let mut request = BytesMut::new();
            frontend::ssl_request(&mut request);
            stream.write_all(&request).await.map_err(lost)?;
            match stream.read_u8().await.map_err(lost)? {
                b'S' => return Self::secure(stream, tls.into(), server).await,
                b'N' if server.tls_required => {
                    return Err(no_tls("the server does not offer TLS"));
                }
                b'N' => {}
                _ => return Err(lost("the server cannot take a connection")),
            }
        }
        Ok((Box::new(stream), None))
    }

    async fn secure(stream: TcpStream, tls: tokio_rustls::TlsConnector, server: &Server) -> Result<Opened> {
        let name = server.host.clone().try_into().map_err(no_tls)?;
        let stream = tls.connect(name, stream).await.map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidData => no_tls(cause),
            _ => lost(cause),
        })?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let binding =
            certificate.filter(|_| server.binding != Binding::Disable).and_then(|der| end_point(der));
        Ok((Box::new(stream), binding))
    }
}

/// RFC 5929's `tls-server-end-point`: the hash of the certificate's own signature, and at least SHA-256.
fn end_point(der: &[u8]) -> Option<Vec<u8>> {
    let algorithm = match &*x509_cert::Certificate::from_der(der).ok()?.signature_algorithm().oid.to_string()
    {
        // RSA with MD5, SHA-1 or SHA-256, and ECDSA with the last two
        "1.2.840.113549.1.1.4"
        | "1.2.840.113549.1.1.5"
        | "1.2.840.113549.1.1.11"
        | "1.2.840.10045.4.1"
        | "1.2.840.10045.4.3.2" => &SHA256,
        "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" => &SHA384,
        "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" => &SHA512,
        _ => return None,
    };
    Some(digest::digest(algorithm, der).as_ref().to_vec())
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_shutdown(context)
    }
}
