//! From a source to an effect.

mod blame;
mod consume;
mod consumer_chaos;
mod handlers;
mod sources;
mod webhooks;
