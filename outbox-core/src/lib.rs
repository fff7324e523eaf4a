#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod admin;
mod attempt;
mod backoff;
mod chain;
pub mod consumer;
mod dead_letters;
mod death;
mod engine;
mod enqueue;
pub mod envelope;
mod error;
mod event;
pub mod inbox;
mod key;
mod kind;
pub mod layer;
pub mod limits;
mod link;
pub mod memory;
mod message;
pub mod publisher;
pub mod reconcile;
mod relay;
mod rotating;
mod router;
pub mod store;
mod time;
mod timeout;
mod trace;
#[doc(hidden)]
pub mod url_options;

pub use admin::Admin;
pub use consumer::{Consumer, HandlerError, Intake, OnGap, Source};
pub use dead_letters::DeadLetters;
pub use death::DeathHook;
pub use engine::{Health, OnDead, RelayHandle};
pub use enqueue::Enqueue;
pub use error::{BoxError, Error, ErrorKind, Result, is_unprintable, printable};
pub use event::Event;
pub use inbox::Inbox;
pub use kind::Kind;
pub use layer::{Layer, Layered};
pub use message::Message;
pub use publisher::{PublishError, Publisher};
pub use relay::{Relay, RelaySet};
pub use rotating::{Reading, Rotating};
pub use router::Router;
pub use store::Store;
pub use timeout::within;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use uuid::Uuid;
pub use {futures, metrics, tracing};
#[cfg(feature = "opentelemetry")]
pub use {opentelemetry, tracing_opentelemetry};
