//! The pools of one SQLite file.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use sqlx::SqlitePool;
use txoutbox::async_trait;
use txoutbox::sqlite::Sqlite;

use super::login::Login;
use super::server::{Access, Pools, Server, pool_options};
use super::table::{SqlTable, Table};

pub(super) struct SqliteFile {
    pools: Pools<SqlitePool>,
    path: PathBuf,
}

impl SqliteFile {
    pub(super) fn new(login: &Login) -> Result<Self> {
        let options = login.sqlite()?;
        let pools = Pools::new(|size| Ok(pool_options(size).connect_lazy_with(options.clone())))?;
        Ok(Self { pools, path: options.get_filename().to_owned() })
    }
}

#[async_trait]
impl Server for SqliteFile {
    fn address(&self) -> String {
        self.path.display().to_string()
    }

    fn table(&self, name: &str, access: Access) -> Result<Arc<dyn Table>> {
        let pool = self.pools.of(access.purpose);
        Ok(Arc::new(SqlTable::<Sqlite, _>::new(name, pool, access.trusts_id_order)?))
    }

    fn check_exists(&self) -> Result<()> {
        ensure!(
            self.path.exists(),
            "there is no file {}; check the path, or create it with `outbox migrate`",
            self.address()
        );
        Ok(())
    }

    /// SQLite has no login.
    fn refused(&self) {}

    /// This lets SQLite fold its log back into the file.
    async fn close(&self) {
        for pool in self.pools.all() {
            pool.close().await;
        }
    }
}
