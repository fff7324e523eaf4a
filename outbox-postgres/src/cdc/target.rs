//! Where the replication connection goes, and its TLS, from a URL as libpq reads one.

use std::collections::HashMap;
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use txoutbox_core::BoxError;

pub(super) struct Target {
    /// A name, an address, or the folder of a Unix socket.
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
    pub database: String,
    pub tls: Option<Arc<ClientConfig>>,
    pub tls_required: bool,
}

impl Target {
    pub(super) fn parse(url: &str) -> Result<Self, BoxError> {
        let url = url::Url::parse(url)?;
        // sqlx also takes these spellings, and both connections must be as strict.
        let query = url.query_pairs().map(|(name, value)| match &*name {
            "ssl-ca" => ("sslrootcert".to_owned(), value),
            "hostaddr" => ("host".to_owned(), value),
            name => (name.replace('-', ""), value),
        });
        let query: HashMap<_, _> = query.collect();
        let setting = |name: &str, part: &str, variable: &str| {
            let part = Some(percent_decode_str(part).decode_utf8_lossy()).filter(|part| !part.is_empty());
            query.get(name).cloned().or(part).map(Into::into).or_else(|| std::env::var(variable).ok())
        };
        let port = url.port().map(|port| port.to_string()).unwrap_or_default();
        let user = setting("user", url.username(), "PGUSER").ok_or("the URL names no user")?;
        let mode = setting("sslmode", "", "PGSSLMODE").unwrap_or("prefer".into()).to_lowercase();
        let files = [("sslrootcert", "PGSSLROOTCERT"), ("sslcert", "PGSSLCERT"), ("sslkey", "PGSSLKEY")];
        Ok(Self {
            host: setting("host", url.host_str().unwrap_or_default().trim_matches(['[', ']']), "PGHOST")
                .unwrap_or("localhost".into()),
            port: setting("port", &port, "PGPORT").map_or(Ok(5432), |port| port.parse())?,
            password: setting("password", url.password().unwrap_or_default(), "PGPASSWORD")
                .unwrap_or_default(),
            database: setting("dbname", url.path().trim_start_matches('/'), "PGDATABASE")
                .unwrap_or(user.clone()),
            user,
            tls: match mode.as_str() {
                "disable" => None,
                "allow" | "prefer" | "require" | "verify-ca" | "verify-full" => {
                    Some(Arc::new(tls(&mode, files.map(|(name, variable)| setting(name, "", variable)))?))
                }
                _ => return Err(format!("{mode:?} is not an sslmode").into()),
            },
            tls_required: !matches!(mode.as_str(), "disable" | "allow" | "prefer"),
        })
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the other clients already build it")]
fn tls(mode: &str, [authority, certificate, key]: [Option<String>; 3]) -> Result<ClientConfig, BoxError> {
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let certificates = |file: &str| CertificateDer::pem_file_iter(file)?.collect::<Result<Vec<_>, _>>();
    let mut chain = None;
    if mode.starts_with("verify") {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match authority.filter(|file| file != "system") {
            Some(file) => certificates(&file)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        chain =
            Some(WebPkiServerVerifier::builder_with_provider(roots.into(), Arc::clone(&provider)).build()?);
    }
    let verifier = Verifier { chain, check_name: mode == "verify-full", provider: Arc::clone(&provider) };
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    Ok(match certificate.zip(key) {
        Some((certificate, key)) => {
            builder.with_client_auth_cert(certificates(&certificate)?, PrivateKeyDer::from_pem_file(key)?)?
        }
        None => builder.with_no_client_auth(),
    })
}

/// Checks as much as the `sslmode` asks for.
#[derive(Debug)]
struct Verifier {
    chain: Option<Arc<WebPkiServerVerifier>>,
    check_name: bool,
    provider: Arc<CryptoProvider>,
}

type Verified<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Verified<ServerCertVerified> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        match self.chain.as_ref().map(|chain| chain.verify_server_cert(own, intermediates, name, ocsp, now)) {
            Some(Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })))
                if !self.check_name =>
            {
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict.unwrap_or(Ok(ServerCertVerified::assertion())),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        verify_tls12_signature(message, own, signed, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        verify_tls13_signature(message, own, signed, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_spelling_asks_for_verification() {
        for query in [
            "sslmode=verify-full&sslrootcert",
            "ssl-mode=verify-full&ssl-root-cert",
            "ssl-mode=verify-ca&ssl-ca",
        ] {
            assert!(Target::parse(&format!("postgres://u@h/d?{query}=missing.pem")).is_err(), "{query}");
        }
        assert!(Target::parse("postgres://u@h/d?ssl-mode=require").unwrap().tls_required);
    }
}
