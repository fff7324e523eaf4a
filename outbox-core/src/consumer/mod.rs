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
mod check;
mod dispatch;
mod effect;
mod facts;
mod feed;
mod fingerprint;
mod first_positions;
mod forward;
mod handler;
mod handler_error;
mod headers;
mod identity;
mod input;
mod intake;
pub(crate) mod links;
mod offset;
pub(crate) mod position;
mod received;
mod receiver;
mod resume;
mod route;
mod run;
mod sink;
mod skips;
mod source;
mod store;
mod streams;
mod subscription;
mod suspects;
mod tracker;
mod transactor;
mod unhandled;
mod worker;

pub use self::arrival::Arrival;
pub use self::batch::Batch;
pub use self::builder::Consumer;
pub use self::facts::{Inheritance, Lookup, Stream};
pub use self::feed::Feed;
pub use self::fingerprint::Fingerprint;
pub use self::handler::{Call, Handler};
pub use self::handler_error::HandlerError;
pub use self::headers::text_headers;
pub use self::input::{Context, Input, State};
pub use self::intake::Intake;
pub use self::links::{EarlyEvent, EarlyEvents, OnGap, Presence, Sighting};
pub use self::offset::Offset;
pub use self::received::{History, Load, Received, SkippedLimits, TopicLoad};
pub use self::source::{Source, exact_topics};
pub use self::streams::Streams;
pub use self::subscription::Subscription;
