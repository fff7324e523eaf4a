#![doc = include_str!("../README.md")]

mod helpers;
mod inbox;
mod proxy;
mod publisher;
mod store;

pub use helpers::{assert_enqueued, drain, enqueued, eventually};
pub use inbox::check_inbox;
pub use proxy::Proxy;
pub use publisher::{check_publisher, check_publisher_failures};
pub use store::check_store;
