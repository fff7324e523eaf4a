#![doc = include_str!("../README.md")]

mod address;
mod client;
mod notification;
mod publisher;
mod queues;
mod source;
mod wire;

pub use aws_sdk_sqs;
pub use client::http_client;
pub use publisher::SqsPublisher;
pub use source::SqsSource;
pub use wire::event_from;
