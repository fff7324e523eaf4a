#![doc = include_str!("../README.md")]

mod client;
mod config;
mod consumer;
mod debezium;
mod publisher;
mod transactions;

pub use consumer::event_from;
pub use debezium::Converter;
pub use publisher::KafkaPublisher;
pub use rdkafka;
