use aws_sdk_sqs::Client;
use aws_sdk_sqs::config::SharedHttpClient;
use aws_sdk_sqs::config::http::HttpResponse;
use aws_sdk_sqs::config::retry::RetryConfig;
use aws_sdk_sqs::error::{ProvideErrorMetadata, SdkError};
use txoutbox_core::{PublishError, Result};

/// An HTTPS client for the AWS SDK, which this crate builds without its default one. It heeds the proxy variables.
pub fn http_client() -> SharedHttpClient {
    txoutbox_aws::http_client()
}

/// A copy that leaves retries to its caller, and gives up on a request after 10 s.
pub(crate) fn impatient(client: &Client) -> Client {
    let config = client
        .config()
        .to_builder()
        .retry_config(RetryConfig::disabled())
        .timeout_config(txoutbox_aws::timeouts());
    Client::from_conf(config.build())
}

pub(crate) async fn from_env(region: Option<&str>) -> Result<Client> {
    Ok(Client::new(&txoutbox_aws::config_from_env(region).await?))
}

pub(crate) fn request_error<E>(error: SdkError<E, HttpResponse>) -> PublishError
where
    E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
{
    txoutbox_aws::request_error("SQS", error)
}
