use std::time::Duration;

use aws_sdk_sqs::Client;
use aws_sdk_sqs::config::retry::RetryConfig;
use aws_sdk_sqs::config::timeout::TimeoutConfig;
use aws_sdk_sqs::config::{BehaviorVersion, SharedHttpClient};
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use txoutbox_core::{Error, ErrorKind, Result};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// An HTTPS client for the AWS SDK, which this crate builds without its default one.
pub fn http_client() -> SharedHttpClient {
    aws_smithy_http_client::Builder::new().tls_provider(Provider::Rustls(CryptoMode::Ring)).build_https()
}

/// A copy that leaves retries to its caller, and gives up on a request after 10 s.
pub(crate) fn impatient(client: &Client) -> Client {
    let config = (client.config().to_builder())
        .retry_config(RetryConfig::disabled())
        .timeout_config(TimeoutConfig::builder().operation_timeout(REQUEST_TIMEOUT).build());
    Client::from_conf(config.build())
}

pub(crate) async fn from_env() -> Result<Client> {
    let config = aws_config::defaults(BehaviorVersion::latest()).http_client(http_client()).load().await;
    if config.region().is_none() {
        return Err(Error::new(ErrorKind::Config, "no AWS region is set; set AWS_REGION"));
    }
    Ok(Client::new(&config))
}
