#![doc = include_str!("../README.md")]

mod config;
mod consumer;
mod debezium;
mod publisher;

pub use consumer::event_from;
pub use debezium::Converter;
pub use publisher::KafkaPublisher;
pub use rdkafka;
