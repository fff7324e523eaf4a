#![doc = include_str!("../README.md")]

mod verifier;

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use txoutbox_core::{BoxError, Error, ErrorKind, Result};

use crate::verifier::Verifier;

/// How much of a server's certificate is checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Verify {
    /// Any certificate will do.
    Nothing,
    /// A trusted authority must have signed it.
    Authority,
    /// The certificate must also be for the host that was asked for.
    #[default]
    AuthorityAndName,
}

/// A client's TLS, in PEM. The default trusts the system's authorities.
#[derive(Default)]
#[expect(missing_debug_implementations, reason = "it holds a key")]
pub struct Tls {
    /// What is checked.
    pub verify: Verify,
    /// These replace the system's.
    pub authorities: Option<String>,
    /// A certificate chain and its key.
    pub identity: Option<(String, String)>,
}

impl Tls {
    /// The configuration has its own provider, so that the process needs no default one.
    pub fn config(&self) -> Result<ClientConfig> {
        self.build().map_err(|cause| Error::new(ErrorKind::Config, "cannot set up TLS").with_source(cause))
    }

    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but the other clients already build it"
    )]
    fn build(&self) -> Result<ClientConfig, BoxError> {
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ClientConfig::builder_with_provider(Arc::clone(&provider))
            .with_safe_default_protocol_versions()?;
        let custom = |chain| Arc::new(Verifier { chain, provider: Arc::clone(&provider) });
        let builder = match self.verify {
            Verify::Nothing => builder.dangerous().with_custom_certificate_verifier(custom(None)),
            Verify::Authority => {
                let chain =
                    WebPkiServerVerifier::builder_with_provider(self.roots()?.into(), provider.clone());
                builder.dangerous().with_custom_certificate_verifier(custom(Some(chain.build()?)))
            }
            Verify::AuthorityAndName => builder.with_root_certificates(self.roots()?),
        };
        Ok(match &self.identity {
            Some((chain, key)) => builder.with_client_auth_cert(
                certificates(chain)?,
                PrivateKeyDer::from_pem_slice(key.as_bytes())?,
            )?,
            None => builder.with_no_client_auth(),
        })
    }

    fn roots(&self) -> Result<RootCertStore, BoxError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.authorities {
            Some(pem) => certificates(pem)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        Ok(roots)
    }
}

/// For a client that takes no settings of ours, just before it connects.
///
/// Such a client makes rustls install the only provider that is linked, and panic if there are two. This installs ring
/// in either case, unless the service has chosen.
#[allow(deprecated, reason = "as for our own settings")]
pub fn ensure_a_default_provider() {
    if rustls::crypto::CryptoProvider::get_default().is_none() {
        let _ = rustls::crypto::ring::default_provider().install_default();
    }
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, BoxError> {
    let found = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>()?;
    if found.is_empty() {
        Err("what was given as a certificate holds no PEM certificate".into())
    } else {
        Ok(found)
    }
}
