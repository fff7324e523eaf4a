//! The pools of one MySQL login: those of the URL, and on Vitess those of each shard.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use sqlx::MySqlPool;
use sqlx::mysql::MySqlConnectOptions;
use tokio::task::AbortHandle;
use txoutbox::mysql::{MySql, MySqlOutbox, vitess_shards};
use txoutbox::{Error, ErrorKind, Rotating, async_trait};

use super::login::Login;
use super::server::{Access, DEFAULT_TABLE, Purpose, Server, pool_options};
use super::table::{SqlTable, Table};
use crate::error::usage;

/// A shard has one outbox.
const CONNECTIONS_TO_A_SHARD: u32 = 6;

/// What a pool's sessions are connected to.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Scope {
    UrlDatabase,
    /// The whole keyspace, whose shards it can list.
    Keyspace,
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

pub(super) struct MySqlServer {
    login: Rotating<MySqlConnectOptions>,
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
            Self::UrlDatabase => options,
            Self::Shard(shard) => options.database(shard),
            // A session that names a shard cannot list them. vtgate would try each setting on the first, which may be down.
            Self::Keyspace => {
                if let Some(keyspace) = given.get_database().and_then(|name| name.split([':', '/']).next()) {
                    options = options.database(keyspace);
                }
                options.timezone(None).no_engine_substitution(false).set_names(false)
            }
        }
    }
}

impl MySqlServer {
    pub(super) async fn new(login: &Login) -> Result<Self> {
        Ok(Self { login: login.mysql().await?, pools: Mutex::default() })
    }

    fn table_in(&self, scope: Scope, name: &str, access: Access) -> Result<Arc<dyn Table>> {
        let pool = self.pool(access.purpose, scope);
        Ok(Arc::new(SqlTable::<MySql, _>::new(name, pool, access.trusts_id_order)?))
    }

    fn pool(&self, purpose: Purpose, scope: Scope) -> MySqlPool {
        let mut pools = self.pools.lock();
        pools.entry((purpose, scope.clone())).or_insert_with(|| self.open(purpose, scope)).pool.clone()
    }

    fn open(&self, purpose: Purpose, scope: Scope) -> FollowingPool {
        let connections = match scope {
            Scope::UrlDatabase => purpose.max_connections(),
            _ => purpose.max_connections().min(CONNECTIONS_TO_A_SHARD),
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
}

#[async_trait]
impl Server for MySqlServer {
    fn address(&self) -> String {
        let login = self.login.current();
        format!("{}:{}", login.get_host(), login.get_port())
    }

    fn check_name(&self, name: &str) -> Result<()> {
        ensure!(
            self.login.current().get_database().is_some() || name.contains('.'),
            usage("the database URL names no database; end it with /NAME")
        );
        ensure!(
            shard_and_table(name).is_some() || !name.contains([':', '/']),
            usage("on Vitess, write the table as KEYSPACE:SHARD.TABLE or KEYSPACE:*.TABLE")
        );
        Ok(())
    }

    fn table(&self, name: &str, access: Access) -> Result<Arc<dyn Table>> {
        match shard_and_table(name) {
            Some((shard, table)) => self.table_in(Scope::Shard(shard.to_owned()), table, access),
            None => self.table_in(Scope::UrlDatabase, name, access),
        }
    }

    fn table_for_pattern(&self, pattern: &str, access: Access) -> Result<Arc<dyn Table>> {
        let scope = if shard_and_table(pattern).is_some() { Scope::Keyspace } else { Scope::UrlDatabase };
        self.table_in(scope, DEFAULT_TABLE, access)
    }

    async fn find_shards(&self, pattern: &str, access: Access) -> txoutbox::Result<Option<Vec<String>>> {
        let Some((shards, table)) = shard_and_table(pattern) else { return Ok(None) };
        let keyspace = match shards.strip_suffix(":*") {
            Some(keyspace) if !keyspace.contains('*') && !table.contains('*') => keyspace,
            _ => {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    "write a pattern of shards as KEYSPACE:*.TABLE",
                ));
            }
        };
        MySqlOutbox::new(table)?;
        let shards = vitess_shards(&self.pool(access.purpose, Scope::Keyspace), keyspace).await?;
        Ok(Some(shards.iter().map(|shard| format!("{shard}.{table}")).collect()))
    }

    fn refused(&self) {
        self.login.refused();
    }

    async fn close(&self) {
        let pools = std::mem::take(&mut *self.pools.lock());
        futures::future::join_all(pools.values().map(|following| following.pool.close())).await;
    }
}
