//! The engine reads rows from a [`Store`](crate::Store), hands them to a [`Sink`] in key order, and settles them.
//! A relay and a consumer are each an engine and a sink.
//!
//! `driver` does the I/O. `scheduler` and the modules under it decide, from events and the time alone.

mod agenda;
mod budget;
mod call_size;
mod driver;
mod gauges;
mod group;
mod handle;
mod hash_map;
mod hooks;
mod housekeeping;
mod load;
mod membership;
mod options;
mod parts;
mod policy;
mod refusals;
mod role;
mod scheduler;
mod sending;
mod settle_check;
mod share;
mod sink;
mod telemetry;
mod topics;
mod unwritten;
mod watched;
mod window;

pub(crate) use self::driver::{Until, drive};
pub(crate) use self::gauges::Sample;
pub(crate) use self::group::Group;
pub use self::handle::{ConsumerHandle, Health, RelayHandle};
pub(crate) use self::housekeeping::with_housekeeping;
pub use self::options::OnDead;
pub(crate) use self::options::{
    DEFAULT_RETENTION, DEFAULT_TIMEOUT, check_duration, check_timeout, option_setters,
};
pub(crate) use self::parts::{Engine, labels};
pub(crate) use self::refusals::Access;
pub(crate) use self::role::{Duty, Role};
pub(crate) use self::sink::{Delivery, Profile, Sink};
pub(crate) use self::telemetry::{Outage, Throttle};
