//! The real relay and consumer on virtual time.

mod behaviour;
mod consumer;
mod dead_letters;
mod deaths;
mod faults;
mod in_memory;
mod layers;
mod ledger;
mod links;
mod own_store;
mod reconcile;
mod seeds;
mod services;
mod set;
mod simulation;
mod slow_store;
