#![doc = include_str!("../README.md")]

mod publisher;
mod signing;
mod wire;

pub use publisher::HttpPublisher;
pub use wire::event_from;
pub use {http, rustls};
