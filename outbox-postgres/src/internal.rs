//! What `txoutbox-postgres-cdc` builds on. The two crates are released together.

use std::sync::atomic::Ordering;

use txoutbox_sql::Pool;

pub use crate::binary::{cell, oid};
#[cfg(feature = "connect")]
pub use crate::connect::{Connection, Mode, frames, lost};
pub use crate::isolation::bounded_settings;
use crate::postgres::{PgOutbox, PgStore, Postgres};
pub use crate::slot_status::{find as find_slot, is_published, waiting_for};

/// The table's store for a relay that reads the log too, and so may run though the outbox has a slot.
pub fn store_beside_the_log(outbox: &PgOutbox, pool: impl Pool<Postgres>) -> PgStore {
    let store = outbox.store(pool);
    store.dialect_memory().reads_the_log.store(true, Ordering::Relaxed);
    store
}
