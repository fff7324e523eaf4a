#![doc = include_str!("../README.md")]

mod durability;
mod link;
mod log;
mod publisher;
mod reader;
mod source;
mod streams;
mod wire;
mod writer;

pub use publisher::RedisPublisher;
pub use redis;
pub use source::RedisSource;
pub use wire::event_from;
