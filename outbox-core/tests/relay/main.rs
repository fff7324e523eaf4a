//! The real relay on virtual time.

mod behaviour;
mod faults;
mod ledger;
mod seeds;
mod simulation;
mod slow_store;
