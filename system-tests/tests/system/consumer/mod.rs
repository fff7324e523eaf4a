//! From a source to an effect.

mod amending;
mod blame;
mod calls;
mod consume;
mod consumer_chaos;
mod handlers;
mod identity;
mod intake;
mod lineage;
mod positions;
mod renaming;
mod sources;
mod time;
mod unhandled;
mod webhooks;
