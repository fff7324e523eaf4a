//! Tokens for OAUTHBEARER that do not come from librdkafka's own OIDC client.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use rdkafka::client::OAuthToken;

/// A token for `sasl.mechanism=OAUTHBEARER`. Keep one [`Rotating`](txoutbox_core::Rotating) well ahead of its expiry.
#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    value: String,
    expires_at: SystemTime,
}

impl Token {
    /// The client asks for the next one when four fifths of the time until `expires_at` have passed.
    pub fn new(value: impl Into<String>, expires_at: SystemTime) -> Self {
        Self { value: value.into(), expires_at }
    }

    pub(crate) fn for_the_client(&self) -> OAuthToken {
        let millis = self.expires_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        OAuthToken {
            token: self.value.clone(),
            principal_name: "txoutbox".to_owned(),
            lifetime_ms: millis.try_into().unwrap_or(0),
        }
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("expires_at", &self.expires_at).finish_non_exhaustive()
    }
}
