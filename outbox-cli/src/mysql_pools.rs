//! The pools of one MySQL login: that of the URL, and on Vitess one for each shard.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use sqlx::MySqlPool;
use sqlx::mysql::MySqlConnectOptions;
use txoutbox::Rotating;

use crate::database::{CONNECTIONS, pool_options};

pub(crate) struct MySqlPools {
    pub login: Rotating<MySqlConnectOptions>,
    connections: u32,
    by_shard: Mutex<HashMap<Option<String>, MySqlPool>>,
}

/// `shop:-80.outbox` as the database that vtgate knows the shard by, and the table.
pub(crate) fn shard_and_table(name: &str) -> Option<(&str, &str)> {
    name.split_once('.').filter(|(shard, _)| shard.contains(':'))
}

impl MySqlPools {
    pub(crate) fn new(login: Rotating<MySqlConnectOptions>, connections: u32) -> Self {
        Self { login, connections, by_shard: Mutex::default() }
    }

    /// A keyspace in place of a shard gives a pool that is only for finding its shards.
    pub(crate) fn of(&self, shard: Option<&str>) -> MySqlPool {
        let mut pools = self.by_shard.lock().unwrap_or_else(PoisonError::into_inner);
        pools.entry(shard.map(str::to_owned)).or_insert_with_key(|shard| self.open(shard.clone())).clone()
    }

    /// sqlx has no hook before a login, so a task hands it each new one until the pool is closed.
    fn open(&self, shard: Option<String>) -> MySqlPool {
        let connections = if shard.is_some() { self.connections.min(CONNECTIONS) } else { self.connections };
        let login = self.login.clone();
        let options = move |login: &Rotating<MySqlConnectOptions>| {
            let options = (*login.current()).clone();
            match &shard {
                None => options,
                Some(shard) if shard.contains(':') => options.database(shard),
                // vtgate would try each setting on the first shard, which may be down.
                Some(keyspace) => {
                    options.database(keyspace).timezone(None).no_engine_substitution(false).set_names(false)
                }
            }
        };
        let pool = pool_options(connections).connect_lazy_with(options(&login));
        let following = pool.clone();
        tokio::spawn(async move {
            loop {
                let changed = login.changed();
                following.set_connect_options(options(&login));
                if following.close_event().do_until(changed).await.is_err() {
                    return;
                }
            }
        });
        pool
    }

    pub(crate) fn close(&self) -> impl Future<Output = Vec<()>> + use<> {
        let pools = std::mem::take(&mut *self.by_shard.lock().unwrap_or_else(PoisonError::into_inner));
        futures::future::join_all(pools.into_values().map(async |pool| pool.close().await))
    }
}
