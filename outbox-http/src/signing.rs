//! The Standard Webhooks scheme, with a symmetric key.

use std::time::UNIX_EPOCH;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::hmac;
use txoutbox_core::{Error, ErrorKind, Result};

#[derive(Clone)]
pub(crate) struct Signer(hmac::Key);

impl Signer {
    pub(crate) fn new(secret: &str) -> Result<Self> {
        match BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap_or(secret)) {
            Ok(key) if !key.is_empty() => Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, &key))),
            _ => Err(Error::new(
                ErrorKind::Config,
                "a signing secret is base64, with or without `whsec_` before it",
            )),
        }
    }

    /// Whether one of the signatures, which have spaces between them, is right.
    pub(crate) fn verifies(&self, id: &str, timestamp: &str, body: &[u8], signatures: &str) -> bool {
        let signed = [id.as_bytes(), timestamp.as_bytes(), body].join(&b'.');
        let given =
            signatures.split(' ').filter_map(|one| BASE64_STANDARD.decode(one.strip_prefix("v1,")?).ok());
        // Each costs a pass over the body.
        given.take(8).any(|signature| hmac::verify(&self.0, &signed, &signature).is_ok())
    }

    pub(crate) fn headers(&self, id: &str, body: &[u8]) -> [(&'static str, String); 3] {
        let timestamp = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let mut signature = hmac::Context::with_key(&self.0);
        signature.update(format!("{id}.{timestamp}.").as_bytes());
        signature.update(body);
        [
            ("webhook-id", id.to_owned()),
            ("webhook-timestamp", timestamp.to_string()),
            ("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature.sign()))),
        ]
    }
}
