//! What each command does.

mod audit;
mod dispatch;
mod doctor;
mod fleet;
mod inspect;
mod loader;
mod repair;
mod setup;

pub(crate) use self::dispatch::run;
