#![doc = include_str!("../README.md")]

mod durability;
mod link;
mod publisher;
mod source;
mod wire;
mod writer;

pub use publisher::RedisPublisher;
pub use redis;
pub use source::RedisSource;
pub use wire::event_from;
