//! What an operator can ask of an outbox, and do to it.

mod audit;
mod contract;
mod entry;
mod filter;
mod gap;
mod positions;
mod reports;
mod rewind;
mod status;

pub use self::audit::{Action, Actor, AuditRecord};
pub use self::contract::{Admin, NO_PROGRESS, Positions, Progress};
pub use self::entry::{Entry, Failure, Outcome, Receipt};
pub use self::filter::{Filter, Repair, State};
pub use self::gap::{Gap, shell_word};
pub use self::positions::StreamStatus;
pub use self::reports::{Report, Reports, Stall};
pub use self::rewind::Rewind;
pub use self::status::{Backlog, RelayStatus, SlotStatus, Status, TopicStatus};
