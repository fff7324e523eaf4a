#![doc = include_str!("../README.md")]

mod channels;
mod publisher;
mod wire;

pub use lapin;
pub use publisher::RabbitMqPublisher;
pub use wire::event_from;
