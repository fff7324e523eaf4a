//! Amazon MSK's token is a presigned URL. AWS's crate for this would bring a second provider for rustls.

use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use txoutbox_core::{BoxError, Error, ErrorKind, Result, Rotating};

use crate::Token;

const LIFETIME: Duration = Duration::from_secs(900);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(60);

/// Tokens for Amazon MSK's IAM access control, from the usual `AWS_*` variables, profiles and roles.
pub async fn msk_iam_tokens() -> Result<Rotating<Token>> {
    let config = txoutbox_aws::config_from_env(None).await?;
    let provide = move |_| {
        let region = config.region().map(ToString::to_string);
        let provider = config.credentials_provider();
        async move {
            let credentials = provider.ok_or("no AWS credentials are set")?.provide_credentials().await?;
            token(&region.unwrap_or_default(), credentials, SystemTime::now())
        }
    };
    let tokens = Rotating::new(RENEWAL_INTERVAL, provide, async |token| Ok(token)).await;
    tokens.map_err(|cause| Error::new(ErrorKind::Config, "cannot make a token for MSK").with_source(cause))
}

fn token(region: &str, credentials: Credentials, now: SystemTime) -> Result<Token, BoxError> {
    let mut url =
        url::Url::parse(&format!("https://kafka.{region}.amazonaws.com/?Action=kafka-cluster%3AConnect"))?;
    let mut settings = SigningSettings::default();
    settings.signature_location = SignatureLocation::QueryParams;
    settings.expires_in = Some(LIFETIME);
    let expires_at = credentials.expiry().unwrap_or(now + LIFETIME).min(now + LIFETIME);
    let identity = credentials.into();
    let params = SigningParams::builder()
        .identity(&identity)
        .region(region)
        .name("kafka-cluster")
        .time(now)
        .settings(settings);
    let request = SignableRequest::new("GET", url.as_str(), std::iter::empty(), SignableBody::Bytes(&[]))?;
    let (signed, _) = sign(request, &params.build()?.into())?.into_parts();
    (url.query_pairs_mut().extend_pairs(signed.params().iter().map(|(name, value)| (name, value))))
        .append_pair("User-Agent", concat!("txoutbox/", env!("CARGO_PKG_VERSION")));
    Ok(Token::new(BASE64_URL_SAFE_NO_PAD.encode(url.as_str()), expires_at))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The signature is what AWS's signer for Python, version 1.0.2, gave for these inputs.
    #[test]
    fn the_token_is_signed_as_aws_signs_it() {
        let credentials = Credentials::new("AKIDEXAMPLE", "secret", Some("a/b+c=".into()), None, "test");
        let token =
            token("eu-west-1", credentials, SystemTime::UNIX_EPOCH + Duration::from_secs(1_798_698_790));
        let token = token.unwrap().for_the_client();
        let url = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token.token).unwrap()).unwrap();
        assert!(
            url.contains(
                "&X-Amz-Signature=0a897c2e9eea3518466ec60a7df75dc5c162f5a59f7c10770d8352e8da7f445f&"
            ),
            "{url}"
        );
        assert!(url.contains("&X-Amz-Security-Token=a%2Fb%2Bc%3D"), "{url}");
        assert_eq!(token.lifetime_ms, 1_798_699_690_000);
    }
}
