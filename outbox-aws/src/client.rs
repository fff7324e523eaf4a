use std::time::Duration;

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_smithy_http_client::Connector;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use aws_smithy_runtime_api::client::http::SharedHttpClient;
use aws_smithy_types::timeout::TimeoutConfig;
use txoutbox_core::{Error, ErrorKind, Result};

use crate::session;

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

/// Gives up on a request after 10 s.
pub fn timeouts() -> TimeoutConfig {
    TimeoutConfig::builder().operation_timeout(REQUEST_TIMEOUT).build()
}

/// Reads the usual `AWS_*` variables, profiles and roles. The result has a region, which is `region` if that is given.
pub async fn config_from_env(region: Option<&str>) -> Result<SdkConfig> {
    let files = session::profile_files().await;
    let loader = || {
        let loader = aws_config::defaults(BehaviorVersion::latest())
            .http_client(http_client())
            .profile_files(files.clone());
        match region {
            Some(region) => loader.region(Region::new(region.to_owned())),
            None => loader,
        }
    };
    let config = loader().load().await;
    if config.region().is_none() {
        return Err(Error::new(ErrorKind::Config, "no AWS region is set; set AWS_REGION"));
    }
    Ok(match session::web_identity(&config, files.clone()) {
        Some(credentials) => loader().credentials_provider(credentials).load().await,
        None => config,
    })
}
