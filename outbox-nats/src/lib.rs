#![doc = include_str!("../README.md")]

mod connect;
mod delivery;
mod discovery;
mod durability;
mod durable;
mod known_streams;
mod logs;
mod names;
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
