//! What the store and the operator ask of a database. Each operation runs the statement of its name,
//! which every database's crate has in its `sql` folder.
//!
//! The private columns: `state` is 0 for a fresh or published row, 1 for a parked one, 2 for a dead one and 3 for a
//! consumer's early one, which alone has an `early_key`. `held_key` is set exactly while the row holds its key. `due_at` says when a parked row is next
//! sent, and `due_topic` is its topic or, until that time, one of the `SHELVES`.

mod arrivals;
mod catalog;
mod id_set;
mod inspect;
mod look;
mod positions;
mod read;
mod reports;
mod rows;
mod spelling;
mod time;
mod trail;
mod write;

pub use self::arrivals::{new_stamp, rows_as_json, stored_headers, stored_link};
pub use self::catalog::Column;
pub(crate) use self::id_set::IdSet;
pub(crate) use self::inspect::{Listed, Scan};
pub(crate) use self::read::SHELVES;
pub(crate) use self::rows::{Found, LARGEST_CONTENTS};
pub use self::rows::{References, UNREADABLE, id_and_stamp, parse_headers, reference};
pub(crate) use self::time::{epoch_micros, micros, period_of};
pub use self::trail::Trail;
pub(crate) use self::write::Failure;
