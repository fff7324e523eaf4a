//! What each command does.

mod amend;
mod audit;
mod dispatch;
mod doctor;
mod fleet;
mod inspect;
mod loader;
mod positions;
mod reconcile;
mod repair;
mod setup;

pub(crate) use self::dispatch::run;
