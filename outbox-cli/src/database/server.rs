//! The connections to one database, which all of the process's entries on it share.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sqlx::pool::PoolOptions;
use txoutbox::async_trait;

use super::table::Table;

pub(super) const DEFAULT_TABLE: &str = "outbox";
pub(super) const CONNECTION_WAIT: Duration = Duration::from_secs(3);

/// What differs between the databases. A server's pools connect when they are first used.
#[async_trait]
pub(crate) trait Server: Any + Send + Sync {
    /// Where it is, without credentials.
    fn address(&self) -> String;

    /// Checks a table or a pattern as the user wrote it.
    fn check_name(&self, _name: &str) -> Result<()> {
        Ok(())
    }

    fn table(&self, name: &str, access: Access) -> Result<Arc<dyn Table>>;

    /// The table that stands for a pattern, until its matches are known.
    fn table_for_pattern(&self, _pattern: &str, access: Access) -> Result<Arc<dyn Table>> {
        self.table(DEFAULT_TABLE, access)
    }

    /// The outbox of each shard, if this is a pattern of shards.
    async fn find_shards(&self, _pattern: &str, _access: Access) -> txoutbox::Result<Option<Vec<String>>> {
        Ok(None)
    }

    /// Fails where connecting would not tell a wrong path from an outage.
    fn check_exists(&self) -> Result<()> {
        Ok(())
    }

    /// Has the URL and the password read again, because a login was refused.
    fn refused(&self);

    async fn close(&self);
}

/// How an entry uses a server.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub purpose: Purpose,
    pub trusts_id_order: bool,
}

/// Each purpose has a pool of its own. The consumers have their rows in one table, so a lock on that has all of them
/// wait, each on a connection. That must not stop the relays, and nor must slow pages.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Purpose {
    Relays,
    /// Consumers, what `inbox:` stores for them, and the operator's commands.
    General,
    Pages,
}

impl Purpose {
    /// A pool opens a connection only when it has none free.
    pub(super) fn max_connections(self) -> u32 {
        match self {
            Self::Relays | Self::General => 16,
            // These are for a reading, two searches and an action.
            Self::Pages => 4,
        }
    }
}

/// A pool for each [`Purpose`].
pub(super) struct Pools<P>([P; 3]);

impl<P: Clone> Pools<P> {
    pub(super) fn new(open: impl Fn(u32) -> Result<P>) -> Result<Self> {
        let open = |purpose: Purpose| open(purpose.max_connections());
        Ok(Self([open(Purpose::Relays)?, open(Purpose::General)?, open(Purpose::Pages)?]))
    }

    pub(super) fn of(&self, purpose: Purpose) -> P {
        self.0[purpose as usize].clone()
    }

    pub(super) fn all(&self) -> &[P] {
        &self.0
    }
}

pub(super) fn pool_options<DB: sqlx::Database>(connections: u32) -> PoolOptions<DB> {
    // A connection that turns out to be broken is closed, and the call is repeated.
    PoolOptions::new()
        .max_connections(connections)
        .acquire_timeout(CONNECTION_WAIT)
        .test_before_acquire(false)
}
