//! Sending events to a broker.

mod contract;
mod error;
mod limits;
mod permits;

pub(crate) use self::contract::publish_the_ready;
pub use self::contract::{Durability, Outcomes, Publisher, Topics};
pub(crate) use self::error::FailureKind;
pub use self::error::{FailureClass, PublishError};
pub use self::limits::Limits;
pub(crate) use self::limits::SharedLimit;
pub use self::permits::{Permit, Permits};
