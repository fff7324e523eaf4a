#![doc = include_str!("../README.md")]

mod errors;
mod publisher;
mod wire;

pub use aws_sdk_sqs;
pub use publisher::{SqsPublisher, http_client};
pub use wire::event_from;
