#![doc = include_str!("../README.md")]

mod client;
mod config;
mod debezium;
mod durability;
mod member;
#[cfg(feature = "msk-iam")]
mod msk;
mod oauth;
mod polled;
mod publisher;
mod source;
mod transactions;
mod wire;

pub use debezium::Converter;
#[cfg(feature = "msk-iam")]
pub use msk::msk_iam_tokens;
pub use oauth::Token;
pub use publisher::KafkaPublisher;
pub use rdkafka;
pub use source::KafkaSource;
pub use wire::event_from;
