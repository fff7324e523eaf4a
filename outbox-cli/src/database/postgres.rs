//! PostgreSQL's pools, and what CDC and notifications connect with.

use std::sync::Arc;

use anyhow::Result;
use txoutbox::postgres::deadpool_postgres::Pool;
use txoutbox::postgres::{PgOutbox, Postgres, Target};
use txoutbox::{Rotating, async_trait};

use super::login::Login;
use super::server::{Access, CONNECTION_WAIT, Pools, Server};
use super::table::{SqlTable, Table};
use crate::error::usage;

pub(super) struct PostgresServer {
    pools: Pools<Pool>,
    target: Target,
    url: Rotating<String>,
}

/// An outbox in its own types, for what only PostgreSQL can do.
pub(crate) struct PostgresTable<'a> {
    pub outbox: PgOutbox,
    pub pool: Pool,
    pub target: &'a Target,
    pub url: &'a Rotating<String>,
}

impl PostgresServer {
    pub(super) async fn new(login: &Login) -> Result<Self> {
        let url = login.postgres().await?;
        let target = Target::rotating(&url).map_err(usage)?;
        let pools = Pools::new(|size| Ok(target.pool(size as usize, CONNECTION_WAIT)?))?;
        Ok(Self { pools, target, url })
    }

    pub(super) fn postgres_table(&self, name: &str, access: Access) -> Result<PostgresTable<'_>> {
        let SqlTable { outbox, pool, .. } = self.sql_table(name, access)?;
        Ok(PostgresTable { outbox, pool, target: &self.target, url: &self.url })
    }

    fn sql_table(&self, name: &str, access: Access) -> Result<SqlTable<Postgres, Pool>> {
        Ok(SqlTable::new(name, self.pools.of(access.purpose), access.trusts_id_order)?)
    }
}

#[async_trait]
impl Server for PostgresServer {
    fn address(&self) -> String {
        self.target.address()
    }

    fn table(&self, name: &str, access: Access) -> Result<Arc<dyn Table>> {
        Ok(Arc::new(self.sql_table(name, access)?))
    }

    fn refused(&self) {
        self.url.refused();
    }

    async fn close(&self) {
        self.pools.all().iter().for_each(Pool::close);
    }
}
