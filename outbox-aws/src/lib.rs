#![doc = include_str!("../README.md")]

mod batches;
mod client;
mod entry;
mod errors;
mod session;

#[doc(hidden)]
pub use self::{
    batches::{Batches, Reply, Service},
    client::{config_from_env, http_client, timeouts},
    entry::{BASE64, EMPTY, Entry, MAX_BYTES},
    errors::{refusal, request_error},
};
