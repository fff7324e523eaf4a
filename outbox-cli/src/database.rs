//! From a URL to an outbox on one of the three databases.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use sqlx::pool::PoolOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{ConnectOptions, MySqlPool, SqlitePool};
use tokio::time::Instant;
use txoutbox::mysql::MySqlOutbox;
use txoutbox::postgres::deadpool_postgres::Pool as PgPool;
use txoutbox::postgres::{PgOutbox, Target};
use txoutbox::sqlite::SqliteOutbox;
use txoutbox::{Admin, ErrorKind};
use txoutbox_sql::Pool;

use crate::config::Settings;
use crate::{mysql_url, usage};

const CONNECTIONS: u32 = 6;
const CONNECTION_WAIT: Duration = Duration::from_secs(3);

/// An outbox and its pool, which connects when it is first used.
#[derive(Clone)]
pub(crate) enum Database {
    Postgres(PgOutbox, PgPool, Arc<Target>),
    MySql(MySqlOutbox, MySqlPool),
    Sqlite(SqliteOutbox, SqlitePool),
}

/// Evaluates `$body` for whichever database it is.
macro_rules! on {
    ($database:expr, |$outbox:pat_param, $pool:pat_param| $body:expr) => {
        match $database {
            $crate::database::Database::Postgres($outbox, $pool, _) => $body,
            $crate::database::Database::MySql($outbox, $pool) => $body,
            $crate::database::Database::Sqlite($outbox, $pool) => $body,
        }
    };
}
pub(crate) use on;

fn pool<DB: sqlx::Database>(
    options: <DB::Connection as sqlx::Connection>::Options,
    connections: u32,
) -> sqlx::Pool<DB> {
    let pool = PoolOptions::new().max_connections(connections).acquire_timeout(CONNECTION_WAIT);
    // A connection that turns out to be broken is closed, and the call is repeated.
    pool.test_before_acquire(false).connect_lazy_with(options.disable_statement_logging())
}

impl Database {
    /// With `create`, a missing SQLite file is created, and the file is put in WAL mode.
    pub(crate) fn open(settings: &Settings, create: bool) -> Result<Self> {
        Self::with_pool_of(CONNECTIONS, settings, create)
    }

    pub(crate) fn with_pool_of(connections: u32, settings: &Settings, create: bool) -> Result<Self> {
        let url = settings
            .database
            .as_ref()
            .ok_or_else(|| usage("no database is named; give --database URL, or set DATABASE_URL"))?;
        let (url, scheme) = url.url()?;
        let table = settings.table.as_deref().unwrap_or("outbox").trim();
        Ok(match scheme.as_str() {
            "postgres" | "postgresql" => {
                let target = Target::parse(&url).map_err(usage)?;
                Self::Postgres(
                    PgOutbox::new(table)?,
                    target.pool(connections as usize, CONNECTION_WAIT)?,
                    target.into(),
                )
            }
            "mysql" | "mariadb" => {
                let options = mysql_url::parse(&url).map_err(usage)?;
                if options.get_database().is_none() && !table.contains('.') {
                    return Err(usage("the database URL names no database; end it with /NAME"));
                }
                Self::MySql(MySqlOutbox::new(table)?, pool(options, connections))
            }
            "sqlite" => {
                let mut options: SqliteConnectOptions = url
                    .parse()
                    .map_err(|cause| usage(format!("the database URL cannot be used: {cause}")))?;
                if create {
                    options = options.create_if_missing(true).journal_mode(SqliteJournalMode::Wal);
                }
                Self::Sqlite(
                    SqliteOutbox::new(table)?,
                    pool(options.busy_timeout(Duration::from_secs(30)).row_buffer_size(1024), connections),
                )
            }
            _ => return Err(usage("the database URL must start with postgres://, mysql:// or sqlite://")),
        })
    }

    /// Where it is, without credentials.
    pub(crate) fn address(&self) -> String {
        match self {
            Self::Postgres(.., target) => target.address(),
            Self::MySql(_, pool) => {
                format!("{}:{}", pool.connect_options().get_host(), pool.connect_options().get_port())
            }
            Self::Sqlite(_, pool) => pool.connect_options().get_filename().display().to_string(),
        }
    }

    pub(crate) fn check_file_exists(&self) -> Result<()> {
        if let Self::Sqlite(_, pool) = self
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
            let ping = async { on!(self, |outbox, pool| ping(outbox, pool).await) };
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
        on!(self, |outbox, pool| Arc::new(outbox.store(pool.clone())))
    }

    /// The operator's queries on a consumer's events, or else on the outbox.
    pub(crate) fn admin_of(&self, consumer: Option<&str>) -> Arc<dyn Admin> {
        match consumer {
            Some(name) => on!(self, |outbox, pool| Arc::new(outbox.received(pool.clone(), name).admin())),
            None => self.admin(),
        }
    }

    pub(crate) async fn consumers(&self) -> txoutbox::Result<Vec<String>> {
        on!(self, |outbox, pool| outbox.consumers(pool).await)
    }

    pub(crate) fn postgres(&self, feature: &str) -> Result<(&PgOutbox, &PgPool)> {
        match self {
            Self::Postgres(outbox, pool, _) => Ok((outbox, pool)),
            _ => Err(usage(format!("{feature} needs PostgreSQL"))),
        }
    }

    /// Lets SQLite fold its log back into the file.
    pub(crate) async fn close(&self) {
        let closed = async {
            match self {
                Self::Postgres(_, pool, _) => pool.close(),
                Self::MySql(_, pool) => pool.close().await,
                Self::Sqlite(_, pool) => pool.close().await,
            }
        };
        let _ = tokio::time::timeout(Duration::from_millis(500), closed).await;
    }
}

async fn ping<D>(_: &txoutbox_sql::Outbox<D>, pool: &impl Pool<D>) -> txoutbox::Result<()> {
    pool.query("SELECT 1").await.map(drop)
}
