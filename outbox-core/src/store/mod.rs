//! Where the relay finds rows, and records what became of them.
//!
//! A row starts *fresh*. It ends *published*, perhaps by way of *parked* or *dead*, and never
//! becomes fresh again. **A key is held exactly while it has a parked row, or a dead row that
//! holds**; those are its *held rows*. A keyless or delayed row has no key, and waits for nothing
//! but its own due time.
//!
//! # Write a store
//!
//! You need your own [`Store`] only for a database that has no adapter. This walk-through writes one in five steps, over a
//! map in memory, so that the rules stand out from any driver. Its files are compiled and run as a test. They name the crate
//! `txoutbox_core`, which is all that an adapter depends on; `txoutbox` has the same items.
//!
//! ## 1. The rows
//!
//! A row needs an id in enqueue order, its event, and the little state that the relay keeps in it. Enqueue is not part of
//! the trait, because it belongs to your database's own transaction type. Begin it with
//! [`Message::into_row`](crate::Message::into_row), which checks the limits and gives the event its id.
//!
//! Most later steps ask one question, so it has a method: which row is the first held row of each key?
//!
#![cfg_attr(not(doctest), doc = concat!("```\n", include_str!("../../tests/relay/own_store/table.rs"), "```"))]
//!
//! ## 2. The reads
//!
//! `fresh` is the fast path. It returns the rows that nothing has touched, *including* those that cannot go yet, each with
//! its [`Readiness`]. The relay parks such rows, so they are read only once, however long they wait. It always starts from
//! the first fresh row: a cursor would pass over a transaction that got its id early and committed late.
//!
//! `due` is the slow path, for rows that have failed or waited. It may return several rows of a key, but the first alone is
//! enough.
//!
#![cfg_attr(not(doctest), doc = concat!("```\n", include_str!("../../tests/relay/own_store/reads.rs"), "```"))]
//!
//! ## 3. The writes
//!
//! The relay decides what becomes of a row, and the store only records it. A change names the version that was read, and
//! does nothing to any other. That makes it safe to repeat after a lost reply, and harmless when it comes from a relay that
//! froze while an operator repaired the row.
//!
//! When a key's first row has gone, the relay calls `unblock` to make the next one due. Unblocking more keys than it asked
//! for does no harm, so this store ignores the [`Scope`].
//!
#![cfg_attr(not(doctest), doc = concat!("```\n", include_str!("../../tests/relay/own_store/writes.rs"), "```"))]
//!
//! ## 4. The trait
//!
//! What remains is the lease, by which relays share the keys. Write the claim first and read afterwards, so that of two
//! relays which start at once, at least one sees the other. With one shard, one relay works while the others stand by. To
//! let several work, hash each key to one of up to 64.
//!
#![cfg_attr(not(doctest), doc = concat!("```\n", include_str!("../../tests/relay/own_store/adapter.rs"), "```"))]
//!
//! ## 5. The conformance suite
//!
//! Add `txoutbox-testkit` as a dev-dependency. Its `check_store` tries each rule above, ends with a real relay, and panics
//! with the rule that is broken. If your database has concurrent transactions, run `check_late_commit` too.
//!
#![cfg_attr(not(doctest), doc = concat!("```\n", include_str!("../../tests/relay/own_store/conformance.rs"), "```"))]
//!
//! This store reads every row for every call. One for production needs three indexes: fresh rows by id, held rows by key and
//! id, and parked rows by due time. Implement [`Admin`](crate::Admin) as well, for cleanup, metrics and the dashboard,
//! and [`Tails`] for order across topics.

mod contract;
mod lease;
mod lookout;
mod rehearsal;
mod row;
mod tails;

pub use self::contract::{Read, Scope, Store};
pub use self::lease::{Lease, Leases, Shards};
pub use self::lookout::{Lookout, Prospect};
pub use self::rehearsal::Rehearsal;
pub use self::row::{Change, Delivery, NewRow, Readiness, Row, RowId, RowRef};
pub use self::tails::{Tail, Tails};
pub use crate::key::Key;
