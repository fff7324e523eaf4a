#![doc = include_str!("../README.md")]

mod client;
mod errors;
mod publisher;
mod source;
mod wire;

pub use aws_sdk_sqs;
pub use client::http_client;
pub use publisher::SqsPublisher;
pub use source::SqsSource;
pub use wire::event_from;
