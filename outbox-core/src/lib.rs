#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod admin;
mod attempt;
mod backoff;
mod cause;
mod chain;
pub mod consumer;
mod dead_letters;
mod death;
mod decode;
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
mod rate_limit;
pub mod reconcile;
mod relay;
mod rotating;
mod router;
mod service;
pub mod store;
#[doc(hidden)]
pub mod testing;
mod time;
mod timeout;
mod trace;
#[doc(hidden)]
pub mod url_options;

pub use admin::Admin;
pub use consumer::{Consumer, HandlerError, Intake, OnGap, Source, State};
pub use dead_letters::DeadLetters;
pub use death::DeathHook;
pub use engine::{ConsumerHandle, Health, OnDead, RelayHandle};
pub use enqueue::Enqueue;
pub use error::{BoxError, Error, ErrorKind, Result, is_unprintable, printable};
pub use event::Event;
pub use inbox::Inbox;
pub use kind::Kind;
pub use layer::{Layer, Layered};
pub use message::Message;
pub use publisher::{PublishError, Publisher};
pub use rate_limit::RateLimit;
pub use relay::{Relay, RelaySet};
pub use rotating::{Reading, Rotating};
pub use router::Router;
pub use service::{Service, shutdown_signal};
pub use store::Store;
pub use time::now;
pub use timeout::within;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use txoutbox_derive::Kind;
pub use uuid::Uuid;
pub use {futures, metrics, tracing};
#[cfg(feature = "opentelemetry")]
pub use {opentelemetry, tracing_opentelemetry};
