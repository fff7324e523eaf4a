use bytes::BytesMut;
use postgres_protocol::message::frontend;
use ring::digest::{self, SHA256, SHA384, SHA512};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use txoutbox_core::{BoxError, Error, ErrorKind, Result};
use txoutbox_sql::drivers::database_error;
use x509_cert::der::Decode;

use super::target::{Binding, Target};

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// A connection that is ready for the start-up message.
pub(crate) struct Socket {
    pub stream: Box<dyn Stream>,
    /// The hash of the server's certificate, if SCRAM may be bound to it.
    pub binding: Option<Vec<u8>>,
}

pub(crate) fn lost(cause: impl Into<BoxError>) -> Error {
    database_error(ErrorKind::Unavailable, cause)
}

impl Socket {
    pub(crate) async fn open(target: &Target) -> Result<Self> {
        tokio::time::timeout(target.timeout, Self::connect(target))
            .await
            .map_err(|_| lost("connecting timed out"))?
    }

    async fn connect(target: &Target) -> Result<Self> {
        #[cfg(unix)]
        if target.address.starts_with('/') {
            let path = format!("{}/.s.PGSQL.{}", target.address, target.port);
            return Ok(Self {
                stream: Box::new(tokio::net::UnixStream::connect(path).await.map_err(lost)?),
                binding: None,
            });
        }
        let mut stream = TcpStream::connect((&*target.address, target.port)).await.map_err(lost)?;
        stream.set_nodelay(true).map_err(lost)?;
        if let Some(tls) = target.tls.clone() {
            let mut request = BytesMut::new();
            frontend::ssl_request(&mut request);
            stream.write_all(&request).await.map_err(lost)?;
            match stream.read_u8().await.map_err(lost)? {
                b'S' => return Self::secure(stream, tls.into(), target).await,
                b'N' if target.tls_required => {
                    return Err(database_error(ErrorKind::Config, "the server does not offer TLS"));
                }
                b'N' => {}
                _ => return Err(lost("the server cannot take a connection")),
            }
        }
        Ok(Self { stream: Box::new(stream), binding: None })
    }

    async fn secure(stream: TcpStream, tls: tokio_rustls::TlsConnector, target: &Target) -> Result<Self> {
        let name =
            target.host.clone().try_into().map_err(|cause| database_error(ErrorKind::Config, cause))?;
        let stream = tls.connect(name, stream).await.map_err(|cause| match cause.kind() {
            std::io::ErrorKind::InvalidData => database_error(ErrorKind::Config, cause),
            _ => lost(cause),
        })?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let binding =
            certificate.filter(|_| target.binding != Binding::Disable).and_then(|der| end_point(der));
        Ok(Self { stream: Box::new(stream), binding })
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
