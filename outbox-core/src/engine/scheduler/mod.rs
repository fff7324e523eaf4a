//! Decides what to read, send and write. It does no I/O: it is told what happened, and the time.

mod calls;
mod sends;
mod state;

pub(super) use self::calls::{Call, Reply};
pub(super) use self::state::Scheduler;
