//! From a URL to an outbox on one of the three databases.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sqlx::{MySqlPool, SqlitePool};
use tokio::time::Instant;
use txoutbox::mysql::{MySqlOutbox, vitess_shards};
use txoutbox::postgres::PgOutbox;
use txoutbox::postgres::deadpool_postgres::Pool as PgPool;
use txoutbox::sqlite::SqliteOutbox;
use txoutbox::{Admin, ErrorKind};
use txoutbox_sql::Dialect;
use txoutbox_sql::{Fleet, Outbox, Pool};

use crate::config::Settings;
use crate::pools::{Pools, Purpose, Scope, shard_and_table};
use crate::usage;

/// An outbox, as its database's own type, and the pool that reaches it.
#[derive(Clone)]
pub(crate) enum Table {
    Postgres(PgOutbox, PgPool),
    MySql(MySqlOutbox, MySqlPool),
    Sqlite(SqliteOutbox, SqlitePool),
}

#[derive(Clone)]
pub(crate) struct Database {
    pub table: Table,
    pub pools: Arc<Pools>,
    purpose: Purpose,
    trusts_id_order: bool,
}

/// Evaluates `$body` for whichever database it is, with an outbox and a pool of its own.
macro_rules! on {
    ($database:expr, |$outbox:pat_param, $pool:pat_param| $body:expr) => {
        match $database.table.clone() {
            $crate::database::Table::Postgres($outbox, $pool) => $body,
            $crate::database::Table::MySql($outbox, $pool) => $body,
            $crate::database::Table::Sqlite($outbox, $pool) => $body,
        }
    };
}
pub(crate) use on;

impl Database {
    /// With `create`, a missing SQLite file is created, and the file is put in WAL mode. For a pattern it has
    /// the default table, and [`with_table`](Self::with_table) gives the others.
    pub(crate) async fn open(settings: &Settings, create: bool) -> Result<Self> {
        Self::new(Pools::shared(settings, create).await?, Purpose::General, settings)
    }

    pub(crate) async fn open_for(purpose: Purpose, settings: &Settings) -> Result<Self> {
        Self::new(Pools::shared(settings, false).await?, purpose, settings)
    }

    fn new(pools: Arc<Pools>, purpose: Purpose, settings: &Settings) -> Result<Self> {
        let name = settings.table.as_deref().unwrap_or("outbox").trim();
        let table = match &*pools {
            Pools::Postgres { pools, .. } => Table::Postgres(Outbox::default(), pools.of(purpose)),
            Pools::MySql(pools) => {
                ensure!(
                    pools.login.current().get_database().is_some() || name.contains('.'),
                    usage("the database URL names no database; end it with /NAME")
                );
                let is_sharded = shard_and_table(name).is_some();
                ensure!(
                    is_sharded || !name.contains([':', '/']),
                    usage("on Vitess, write the table as KEYSPACE:SHARD.TABLE or KEYSPACE:*.TABLE")
                );
                let scope = if is_sharded { Scope::FindingShards } else { Scope::TheUrls };
                Table::MySql(Outbox::default(), pools.of(purpose, scope))
            }
            Pools::Sqlite(pools) => Table::Sqlite(Outbox::default(), pools.of(purpose)),
        };
        let database = Self { table, pools, purpose, trusts_id_order: settings.trust_id_order == Some(true) };
        if settings.pattern().is_some() { Ok(database) } else { database.with_table(name) }
    }

    /// Another outbox, on the same pool unless it is in a shard of Vitess.
    pub(crate) fn with_table(&self, name: &str) -> Result<Self> {
        let table = match (&self.table, &*self.pools, shard_and_table(name)) {
            (_, Pools::MySql(pools), Some((shard, name))) => {
                Table::MySql(self.outbox(name)?, pools.of(self.purpose, Scope::Shard(shard.to_owned())))
            }
            (Table::Postgres(_, pool), ..) => Table::Postgres(self.outbox(name)?, pool.clone()),
            (Table::MySql(_, pool), ..) => Table::MySql(self.outbox(name)?, pool.clone()),
            (Table::Sqlite(_, pool), ..) => Table::Sqlite(self.outbox(name)?, pool.clone()),
        };
        Ok(Self { table, ..self.clone() })
    }

    pub(crate) fn outbox<D: Dialect>(&self, name: &str) -> Result<Outbox<D>> {
        let outbox = Outbox::new(name)?;
        Ok(if self.trusts_id_order { outbox.trust_id_order() } else { outbox })
    }

    /// The outboxes that match, or with `to_migrate` those that should exist.
    pub(crate) async fn find(&self, pattern: &str, to_migrate: bool) -> txoutbox::Result<Vec<String>> {
        if let (Pools::MySql(pools), Some((shards, table))) = (&*self.pools, shard_and_table(pattern)) {
            let keyspace =
                shards.strip_suffix(":*").filter(|keyspace| !format!("{keyspace}{table}").contains('*'));
            let keyspace = keyspace.ok_or_else(|| {
                txoutbox::Error::new(ErrorKind::InvalidInput, "write a pattern of shards as KEYSPACE:*.TABLE")
            })?;
            MySqlOutbox::new(table)?;
            let shards = vitess_shards(&pools.of(self.purpose, Scope::FindingShards), keyspace).await?;
            return Ok(shards.iter().map(|shard| format!("{shard}.{table}")).collect());
        }
        on!(self, |outbox, pool| {
            let fleet = fleet(&outbox, pool);
            if to_migrate { fleet.find_to_migrate(pattern).await } else { fleet.find(pattern).await }
        })
    }

    /// Where it is, without credentials.
    pub(crate) fn address(&self) -> String {
        match &*self.pools {
            Pools::Postgres { target, .. } => target.address(),
            Pools::MySql(pools) => {
                let login = pools.login.current();
                format!("{}:{}", login.get_host(), login.get_port())
            }
            Pools::Sqlite(pools) => {
                pools.of(self.purpose).connect_options().get_filename().display().to_string()
            }
        }
    }

    pub(crate) fn check_file_exists(&self) -> Result<()> {
        if let Table::Sqlite(_, pool) = &self.table
            && !pool.connect_options().get_filename().exists()
        {
            anyhow::bail!(
                "there is no file {}; check the path, or create it with `outbox migrate`",
                self.address()
            );
        }
        Ok(())
    }

    /// Waits up to `patience` for the database to answer.
    pub(crate) async fn ready(&self, patience: Duration) -> Result<()> {
        let (began, mut logged) = (Instant::now(), false);
        loop {
            let ping = async { on!(self, |outbox, pool| ping(&outbox, &pool).await) };
            let answer = tokio::time::timeout(patience.max(Duration::from_secs(5)), ping).await;
            match answer.with_context(|| format!("the database at {} does not answer", self.address()))? {
                Err(error) if error.kind() == ErrorKind::Unavailable && began.elapsed() < patience => {
                    if !std::mem::replace(&mut logged, true) {
                        tracing::warn!(
                            address = self.address(),
                            "the database is unavailable; waiting for it"
                        );
                    }
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                result => {
                    return result.with_context(|| format!("cannot use the database at {}", self.address()));
                }
            }
        }
    }

    pub(crate) fn admin(&self) -> Arc<dyn Admin> {
        on!(self, |outbox, pool| Arc::new(outbox.store(pool)))
    }

    /// The operator's queries on a consumer's events, or else on the outbox.
    pub(crate) fn admin_of(&self, consumer: Option<&str>) -> Arc<dyn Admin> {
        match consumer {
            Some(name) => on!(self, |outbox, pool| Arc::new(outbox.received(pool, name).admin())),
            None => self.admin(),
        }
    }

    pub(crate) async fn consumers(&self) -> txoutbox::Result<Vec<String>> {
        on!(self, |outbox, pool| outbox.consumers(&pool).await)
    }

    pub(crate) fn postgres(&self, feature: &str) -> Result<(&PgOutbox, &PgPool)> {
        match &self.table {
            Table::Postgres(outbox, pool) => Ok((outbox, pool)),
            _ => Err(usage(format!("{feature} needs PostgreSQL"))),
        }
    }
}

pub(crate) fn fleet<D: Dialect>(_: &Outbox<D>, pool: impl Pool<D>) -> Fleet<D> {
    Fleet::new(pool)
}

async fn ping<D>(_: &Outbox<D>, pool: &impl Pool<D>) -> txoutbox::Result<()> {
    pool.query_as_it_is("SELECT 1").await.map(drop)
}
