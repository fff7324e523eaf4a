//! The pools of one MySQL login: that of the URL, and on Vitess one for each shard.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use sqlx::MySqlPool;
use sqlx::mysql::MySqlConnectOptions;
use txoutbox::Rotating;

use crate::database::{CONNECTIONS, pool_options};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Purpose {
    TheUrls,
    FindingShards,
    Shard(String),
}

pub(crate) struct MySqlPools {
    pub login: Rotating<MySqlConnectOptions>,
    connections: u32,
    pools: Mutex<HashMap<Purpose, MySqlPool>>,
}

/// `shop:-80.outbox` as the database that vtgate knows the shard by, and the table.
pub(crate) fn shard_and_table(name: &str) -> Option<(&str, &str)> {
    name.split_once('.').filter(|(shard, _)| shard.contains(':'))
}

impl MySqlPools {
    pub(crate) fn new(login: Rotating<MySqlConnectOptions>, connections: u32) -> Self {
        Self { login, connections, pools: Mutex::default() }
    }

    pub(crate) fn of(&self, purpose: Purpose) -> MySqlPool {
        let mut pools = self.pools.lock().unwrap_or_else(PoisonError::into_inner);
        pools.entry(purpose).or_insert_with_key(|purpose| self.open(purpose.clone())).clone()
    }

    /// sqlx has no hook before a login, so a task hands it each new one until the pool is closed.
    fn open(&self, purpose: Purpose) -> MySqlPool {
        let connections =
            if purpose == Purpose::TheUrls { self.connections } else { self.connections.min(CONNECTIONS) };
        let login = self.login.clone();
        let options = move |login: &Rotating<MySqlConnectOptions>| {
            let given = login.current();
            let options = (*given).clone();
            match &purpose {
                Purpose::TheUrls => options,
                Purpose::Shard(shard) => options.database(shard),
                // A session that names a shard cannot list them. vtgate would try each setting on the first, which may be down.
                Purpose::FindingShards => {
                    let keyspace = given.get_database().and_then(|name| name.split([':', '/']).next());
                    let options = keyspace.into_iter().fold(options, MySqlConnectOptions::database);
                    options.timezone(None).no_engine_substitution(false).set_names(false)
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
        let pools = std::mem::take(&mut *self.pools.lock().unwrap_or_else(PoisonError::into_inner));
        futures::future::join_all(pools.into_values().map(|pool| async move { pool.close().await }))
    }
}
