//! From a source to an effect.

mod blame;
mod consume;
mod consumer_chaos;
mod handlers;
mod identity;
mod intake;
mod positions;
mod sources;
mod webhooks;
