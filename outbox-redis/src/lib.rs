#![doc = include_str!("../README.md")]

mod link;
mod publisher;
mod source;
mod wire;

pub use publisher::RedisPublisher;
pub use redis;
pub use source::RedisSource;
pub use wire::event_from;
