//! The pools of one MySQL login: those of the URL, and on Vitess those of each shard.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use sqlx::MySqlPool;
use sqlx::mysql::MySqlConnectOptions;
use tokio::task::AbortHandle;
use txoutbox::Rotating;

use super::{Purpose, pool_options};

/// A shard has one outbox.
const CONNECTIONS_TO_A_SHARD: u32 = 6;

/// What a pool's sessions are connected to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Scope {
    TheUrls,
    FindingShards,
    Shard(String),
}

/// sqlx has no hook before a login, so a task hands the pool each new one.
struct FollowingPool {
    pool: MySqlPool,
    task: AbortHandle,
}

impl Drop for FollowingPool {
    /// The task has a clone of the pool, which would keep its connections open.
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub(crate) struct MySqlPools {
    pub login: Rotating<MySqlConnectOptions>,
    pools: Mutex<HashMap<(Purpose, Scope), FollowingPool>>,
}

/// `shop:-80.outbox` as the database that vtgate knows the shard by, and the table.
pub(crate) fn shard_and_table(name: &str) -> Option<(&str, &str)> {
    name.split_once('.').filter(|(shard, _)| shard.contains(':'))
}

impl Scope {
    fn options(&self, login: &Rotating<MySqlConnectOptions>) -> MySqlConnectOptions {
        let given = login.current();
        let mut options = (*given).clone();
        match self {
            Self::TheUrls => options,
            Self::Shard(shard) => options.database(shard),
            // A session that names a shard cannot list them. vtgate would try each setting on the first, which may be down.
            Self::FindingShards => {
                if let Some(keyspace) = given.get_database().and_then(|name| name.split([':', '/']).next()) {
                    options = options.database(keyspace);
                }
                options.timezone(None).no_engine_substitution(false).set_names(false)
            }
        }
    }
}

impl MySqlPools {
    pub(super) fn new(login: Rotating<MySqlConnectOptions>) -> Self {
        Self { login, pools: Mutex::default() }
    }

    pub(crate) fn of(&self, purpose: Purpose, scope: Scope) -> MySqlPool {
        let mut pools = self.pools.lock().unwrap_or_else(PoisonError::into_inner);
        pools.entry((purpose, scope.clone())).or_insert_with(|| self.open(purpose, scope)).pool.clone()
    }

    fn open(&self, purpose: Purpose, scope: Scope) -> FollowingPool {
        let connections = match scope {
            Scope::TheUrls => purpose.connections(),
            _ => purpose.connections().min(CONNECTIONS_TO_A_SHARD),
        };
        let login = self.login.clone();
        let pool = pool_options(connections).connect_lazy_with(scope.options(&login));
        let following = pool.clone();
        let task = tokio::spawn(async move {
            loop {
                let changed = login.changed();
                following.set_connect_options(scope.options(&login));
                changed.await;
            }
        });
        FollowingPool { pool, task: task.abort_handle() }
    }

    pub(super) async fn close(&self) {
        let pools = std::mem::take(&mut *self.pools.lock().unwrap_or_else(PoisonError::into_inner));
        futures::future::join_all(pools.values().map(|following| following.pool.close())).await;
    }
}
