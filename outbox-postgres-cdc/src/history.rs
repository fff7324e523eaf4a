//! Which log a position belongs to.
//!
//! A standby that is promoted while it is behind writes other transactions at positions that the old
//! primary had used. So does a server that is restored from a copy of its disk, whose timeline stays the same.

use txoutbox_core::Result;
use txoutbox_postgres::internal::{Connection, lost};

/// One run of one server. What was read in another says nothing about this one's log.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct History {
    system_and_timeline: Vec<String>,
    started: String,
}

impl History {
    /// It fails unless the connection is to a primary.
    pub(crate) async fn of(connection: &mut Connection) -> Result<Self> {
        let mut system_and_timeline = connection.run("IDENTIFY_SYSTEM").await?;
        system_and_timeline.truncate(2);
        Ok(Self { system_and_timeline, started: connection.primary_since().await? })
    }

    /// Fails unless the pool's answer to `primary_since` is from the same run.
    pub(crate) fn check(&self, started: Option<String>) -> Result<()> {
        if started.as_ref() == Some(&self.started) {
            return Ok(());
        }
        Err(lost("the pool and the replication connection do not reach the same primary"))
    }
}
