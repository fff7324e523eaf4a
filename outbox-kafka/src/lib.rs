#![doc = include_str!("../README.md")]

mod client;
mod config;
mod connection;
mod debezium;
mod durability;
mod group;
mod lookup;
#[cfg(feature = "msk-iam")]
mod msk;
mod oauth;
mod partition;
mod publisher;
mod reader;
mod source;
mod streams;
mod survey;
mod transactions;
mod watermarks;
mod wire;

pub use debezium::Converter;
#[cfg(feature = "msk-iam")]
pub use msk::msk_iam_tokens;
pub use oauth::Token;
pub use publisher::KafkaPublisher;
pub use rdkafka;
pub use source::KafkaSource;
pub use wire::event_from;
