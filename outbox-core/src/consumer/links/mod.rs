//! The consumer's end of links: an event joins its key's lane only after its predecessors.
//!
//! Until then it is *early*: stored and acknowledged, and in no lane. `admission` sorts each batch as it is stored, by the
//! rules in `order`. `sweep` visits the early events that remain, and `judge` says when to stop waiting for a
//! predecessor, from how far each source has got (`progress`) and which topics the consumer reads (`topics`).

mod admission;
mod contract;
mod judge;
mod order;
mod progress;
mod sweep;
pub(crate) mod topics;

pub(super) use self::admission::Admission;
pub use self::contract::{EarlyEvent, EarlyEvents, Presence, Sighting};
pub use self::judge::OnGap;
pub(super) use self::progress::{Goal, Grace, Progress};
pub(super) use self::sweep::Sweep;
