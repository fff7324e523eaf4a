#![doc = include_str!("../README.md")]

mod intake;
mod publisher;
mod signing;
#[cfg(feature = "axum")]
mod turns;
mod wire;

#[cfg(feature = "axum")]
pub use axum;
pub use intake::HttpIntake;
pub use publisher::HttpPublisher;
pub use wire::event_from;
pub use {http, rustls};
