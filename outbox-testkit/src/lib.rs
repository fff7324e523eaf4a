#![doc = include_str!("../README.md")]

mod admin;
mod arrivals;
mod helpers;
mod hostile;
mod inbox;
mod links;
mod proxy;
mod publisher;
mod received;
mod runs;
mod skipped;
mod source;
mod store;
mod world;

pub use admin::check_admin;
pub use helpers::{assert_enqueued, consume, drain, enqueued, eventually};
pub use hostile::{Case, HostileBroker, RawMessage, check_hostile_source};
pub use inbox::check_inbox;
pub use proxy::Proxy;
pub use publisher::{check_publisher, check_publisher_failures};
pub use received::check_received;
pub use runs::check_publisher_runs;
pub use source::check_source;
pub use store::{check_late_commit, check_store};
pub use world::World;
