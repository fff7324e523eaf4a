//! What the store and the operator ask of a database. Each operation runs the statement of its name,
//! which every database's crate has in its `sql` folder.
//!
//! The private columns: `state` is 0 for a fresh or published row, 1 for a parked one and 2 for a dead
//! one. `held_key` is set exactly while the row holds its key. `due_at` says when a parked row is next
//! sent, and `due_topic` is its topic or, until that time, one of the `SHELVES`.

mod arrivals;
mod catalog;
mod id_set;
mod inspect;
mod look;
mod read;
mod reports;
mod rows;
mod spelling;
mod trail;
mod write;

use std::time::{Duration, SystemTime};

pub use self::arrivals::{new_stamp, rows_as_json, stored_headers};
pub use self::catalog::Column;
pub(crate) use self::id_set::IdSet;
pub(crate) use self::inspect::{Listed, Scan};
pub(crate) use self::read::SHELVES;
pub(crate) use self::rows::{Found, LARGEST_CONTENTS};
pub use self::rows::{References, UNREADABLE, id_and_stamp, parse_headers, reference};
pub use self::trail::Trail;
pub(crate) use self::write::Failure;

/// Rounded up, and within what every database can add to a time.
pub(crate) fn micros(duration: Duration) -> i64 {
    const LONGEST: Duration = Duration::from_secs(7000 * 365 * 86_400);
    duration.min(LONGEST).as_nanos().div_ceil(1000) as i64
}

/// A time as the statements take it.
pub fn epoch_micros(time: SystemTime) -> i64 {
    micros(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}
