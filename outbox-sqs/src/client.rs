use std::time::Duration;

use aws_sdk_sqs::Client;
use aws_sdk_sqs::config::retry::RetryConfig;
use aws_sdk_sqs::config::timeout::TimeoutConfig;
use aws_sdk_sqs::config::{BehaviorVersion, SharedHttpClient};
use aws_smithy_http_client::Connector;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use txoutbox_core::{Error, ErrorKind, Result};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// An HTTPS client for the AWS SDK, which this crate builds without its default one. It heeds `HTTPS_PROXY`,
/// `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`.
pub fn http_client() -> SharedHttpClient {
    // The SDK's default client takes its proxy in the same way.
    aws_smithy_http_client::Builder::new().build_with_connector_fn(|settings, components| {
        let mut connector = Connector::builder().proxy_config(ProxyConfig::from_env());
        connector
            .set_connector_settings(settings.cloned())
            .set_sleep_impl(components.and_then(|all| all.sleep_impl()));
        connector.tls_provider(Provider::Rustls(CryptoMode::Ring)).build()
    })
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
