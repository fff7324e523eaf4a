#![doc = include_str!("../README.md")]

mod channels;
mod connect;
mod publisher;
mod queue;
mod source;
mod wire;
mod witness;

pub use lapin;
pub use publisher::RabbitMqPublisher;
pub use source::RabbitMqSource;
pub use wire::event_from;
