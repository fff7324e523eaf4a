#![doc = include_str!("../README.md")]

mod publisher;
mod subscribers;
mod topics;

pub use aws_sdk_sns;
pub use publisher::SnsPublisher;

/// An HTTPS client for the AWS SDK, which this crate builds without its default one. It heeds the proxy variables.
pub fn http_client() -> aws_sdk_sns::config::SharedHttpClient {
    txoutbox_aws::http_client()
}
