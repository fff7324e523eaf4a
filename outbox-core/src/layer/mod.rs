//! Changing, dropping or observing events on their way to a publisher or a handler.

mod cloudevents;
mod contract;
mod layered;

pub use self::cloudevents::CloudEvents;
pub(crate) use self::contract::Layers;
pub use self::contract::{Layer, time_header};
pub use self::layered::Layered;
