#![doc = include_str!("../README.md")]

mod client;
mod config;
mod debezium;
mod durability;
mod member;
mod polled;
mod publisher;
mod source;
mod transactions;
mod wire;

pub use debezium::Converter;
pub use publisher::KafkaPublisher;
pub use rdkafka;
pub use source::KafkaSource;
pub use wire::event_from;
