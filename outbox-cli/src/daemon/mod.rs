//! The commands that run until a signal: `relay`, `consume`, `run` and `dashboard`.
//!
//! `process` reads the config and the signals, and gives entries to the `supervisor`, which alone starts, restarts and
//! stops them. An `entry` knows only how to run once.

mod dashboard;
mod drain;
mod entry;
mod listen;
mod pages;
mod pattern;
mod process;
mod search;
mod sends;
mod signals;
mod supervisor;

pub(crate) use self::dashboard::serve as serve_dashboard;
pub(crate) use self::process::run;
