//! Each broker's publisher.

pub(crate) mod common;
mod http;
mod kafka;
mod kafka_logins;
mod links;
pub(crate) mod nats;
mod rabbitmq;
mod redis;
mod sns;
mod sqs;
