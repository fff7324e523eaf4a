//! The real relay and consumer on virtual time.

mod behaviour;
mod consumer;
mod faults;
mod ledger;
mod seeds;
mod set;
mod simulation;
mod slow_store;
