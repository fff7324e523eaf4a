//! Each broker's publisher.

pub(crate) mod common;
mod http;
mod kafka;
mod kafka_logins;
pub(crate) mod links;
mod nats;
mod rabbitmq;
mod redis;
mod sns;
mod sqs;
