//! The receiving side: effect once, in key order.
//!
//! ```text
//! broker ──Source──► receiver ──► received table ──engine──► handler + marker, in one transaction
//!    ▲                  │
//!    └── acknowledge ◄──┘ after the commit
//! ```
//!
//! The received table is a [`Store`](crate::Store), and the engine that reads it is the relay's. So order, retries,
//! leases and the operator's tools are the same at both ends.

mod arrival;
mod backpressure;
mod batch;
mod batcher;
mod builder;
mod calls;
mod dispatch;
mod effect;
mod forward;
mod handler;
mod intake;
mod received;
mod receiver;
mod run;
mod sink;
mod source;
mod store;
mod suspects;
mod worker;

pub use self::arrival::Arrival;
pub use self::batch::Batch;
pub use self::builder::Consumer;
pub use self::handler::{Handler, HandlerError, Input};
pub use self::intake::Intake;
pub use self::received::{Load, Received, TopicLoad};
pub use self::source::{Source, Subscription};
