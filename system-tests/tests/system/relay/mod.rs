//! The relay, from a store to a publisher, through crashes and failovers.

mod chaos;
mod clock;
mod cloudevents;
mod delivery;
pub(crate) mod failover;
mod fleet;
mod isolation;
mod kit;
mod simulation;
mod traces;
