#![doc = include_str!("../README.md")]

mod connect;
mod durability;
mod durable;
mod nodes;
mod publisher;
mod reader;
mod server_errors;
mod source;
mod stored;
mod streams;
mod wire;

pub use async_nats;
pub use publisher::NatsPublisher;
pub use source::NatsSource;
pub use wire::event_from;
