#![doc = include_str!("../README.md")]

mod channels;
mod connect;
mod frames;
mod headers;
mod inspector;
mod probe;
mod publisher;
mod queue;
mod reader;
mod source;
mod streams;
mod transport;
mod wire;
mod witness;

pub use lapin;
pub use publisher::RabbitMqPublisher;
pub use source::RabbitMqSource;
pub use wire::event_from;
