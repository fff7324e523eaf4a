//! From a URL to an outbox on one of the three databases.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sqlx::mysql::MySqlConnectOptions;
use sqlx::pool::PoolOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{ConnectOptions, MySqlPool, SqlitePool};
use tokio::time::Instant;
use txoutbox::mysql::{MySqlOutbox, vitess_shards};
use txoutbox::postgres::deadpool_postgres::Pool as PgPool;
use txoutbox::postgres::{PgOutbox, Target};
use txoutbox::sqlite::SqliteOutbox;
use txoutbox::{Admin, ErrorKind, Reading, Rotating};
use txoutbox_sql::backend::Backend;
use txoutbox_sql::{Fleet, Outbox, Pool};

use crate::config::Settings;
use crate::mysql_pools::{MySqlPools, Purpose, shard_and_table};
use crate::secrets::{Secret, Watched};
use crate::{mysql_url, usage};

pub(crate) const CONNECTIONS: u32 = 6;
/// For all the outboxes of a pattern.
const SHARED_CONNECTIONS: u32 = 16;
/// The connections that are open stay in use, so a pool would be split between two databases.
const LEADS_ELSEWHERE: &str = "the database URL now leads elsewhere, which takes a restart or a reload";
const CONNECTION_WAIT: Duration = Duration::from_secs(3);

/// An outbox and its pool, which connects when it is first used.
#[derive(Clone)]
pub(crate) enum Database {
    Postgres(PgOutbox, PgPool, Arc<Target>, Rotating<String>),
    MySql(MySqlOutbox, MySqlPool, Arc<MySqlPools>),
    Sqlite(SqliteOutbox, SqlitePool),
}

/// Evaluates `$body` for whichever database it is.
macro_rules! on {
    ($database:expr, |$outbox:pat_param, $pool:pat_param| $body:expr) => {
        match $database {
            $crate::database::Database::Postgres($outbox, $pool, _, _) => $body,
            $crate::database::Database::MySql($outbox, $pool, _) => $body,
            $crate::database::Database::Sqlite($outbox, $pool) => $body,
        }
    };
}
pub(crate) use on;

pub(crate) fn pool_options<DB: sqlx::Database>(connections: u32) -> PoolOptions<DB> {
    // A connection that turns out to be broken is closed, and the call is repeated.
    PoolOptions::new()
        .max_connections(connections)
        .acquire_timeout(CONNECTION_WAIT)
        .test_before_acquire(false)
}

/// A URL, and a password that takes the place of the one in it.
#[derive(Clone)]
struct Login(Secret, Option<Secret>);

impl Login {
    async fn follow<T: Send + Sync + 'static>(
        &self,
        paths: Vec<String>,
        build: impl Fn(&Self) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Rotating<T>> {
        let (watched, login) = (
            Watched { secrets: [self.0.clone()].into_iter().chain(self.1.clone()).collect(), paths },
            self.clone(),
        );
        watched.follow(move || std::future::ready(build(&login))).await
    }

    fn postgres(&self) -> Result<String> {
        let mut url = self.0.url()?.0;
        if let Some(password) = &self.1 {
            url += if url.contains('?') { "&password=" } else { "?password=" };
            url.extend(url::form_urlencoded::byte_serialize(password.reveal()?.as_bytes()));
        }
        Ok(url)
    }

    fn mysql(&self) -> Result<MySqlConnectOptions> {
        let options = mysql_url::parse(&self.0.url()?.0).map_err(usage)?.disable_statement_logging();
        // No statement of ours needs that mode, and Vitess refuses it.
        let options = options.pipes_as_concat(false);
        Ok(if let Some(password) = &self.1 { options.password(&password.reveal()?) } else { options })
    }
}

impl Database {
    /// With `create`, a missing SQLite file is created, and the file is put in WAL mode. For a pattern it has
    /// the default table, and [`with_table`](Self::with_table) gives the others.
    pub(crate) async fn open(settings: &Settings, create: bool) -> Result<Self> {
        Self::with_pool_of(
            if settings.pattern().is_some() { SHARED_CONNECTIONS } else { CONNECTIONS },
            settings,
            create,
        )
        .await
    }

    pub(crate) async fn with_pool_of(connections: u32, settings: &Settings, create: bool) -> Result<Self> {
        let url = settings
            .database
            .clone()
            .ok_or_else(|| usage("no database is named; give --database URL, or set DATABASE_URL"))?;
        url.read(Reading::Routine).await?;
        let ((url, scheme), login) = (url.url()?, Login(url, settings.database_password.clone()));
        let table = settings.table.as_deref().unwrap_or("outbox").trim();
        let database = match scheme.as_str() {
            "postgres" | "postgresql" => {
                let places = |url: &str| Target::parse(url).map(|target| target.places()).map_err(usage);
                let first = places(&url)?;
                let same_place = move |login: &Login| {
                    let url = login.postgres()?;
                    ensure!(places(&url)? == first, LEADS_ELSEWHERE);
                    Ok(url)
                };
                let url = login.follow(Vec::new(), same_place).await?;
                let target = Target::rotating(&url).map_err(usage)?;
                Self::Postgres(
                    PgOutbox::default(),
                    target.pool(connections as usize, CONNECTION_WAIT)?,
                    target.into(),
                    url,
                )
            }
            "mysql" | "mariadb" => {
                let place = |at: &MySqlConnectOptions| {
                    (
                        at.get_host().to_owned(),
                        at.get_port(),
                        at.get_socket().cloned(),
                        at.get_database().map(str::to_owned),
                    )
                };
                let first = place(&mysql_url::parse(&url).map_err(usage)?);
                if first.3.is_none() && !table.contains('.') {
                    return Err(usage("the database URL names no database; end it with /NAME"));
                }
                let is_sharded = shard_and_table(table).is_some();
                ensure!(
                    is_sharded || !table.contains([':', '/']),
                    usage("on Vitess, write the table as KEYSPACE:SHARD.TABLE or KEYSPACE:*.TABLE")
                );
                let same_place = move |login: &Login| {
                    let options = login.mysql()?;
                    ensure!(place(&options) == first, LEADS_ELSEWHERE);
                    Ok(options)
                };
                let pools =
                    MySqlPools::new(login.follow(mysql_url::files(&url), same_place).await?, connections);
                Self::MySql(
                    MySqlOutbox::default(),
                    pools.of(if is_sharded { Purpose::FindingShards } else { Purpose::TheUrls }),
                    pools.into(),
                )
            }
            "sqlite" if login.1.is_some() => return Err(usage("SQLite takes no database_password")),
            "sqlite" => {
                let mut options: SqliteConnectOptions = url
                    .parse()
                    .map_err(|cause| usage(format!("the database URL cannot be used: {cause}")))?;
                if create {
                    options = options.create_if_missing(true).journal_mode(SqliteJournalMode::Wal);
                }
                let options = options
                    .busy_timeout(Duration::from_secs(30))
                    .row_buffer_size(1024)
                    .disable_statement_logging();
                Self::Sqlite(SqliteOutbox::default(), pool_options(connections).connect_lazy_with(options))
            }
            _ => return Err(usage("the database URL must start with postgres://, mysql:// or sqlite://")),
        };
        if settings.pattern().is_some() { Ok(database) } else { database.with_table(table) }
    }

    /// Another outbox, on the same pool unless it is in a shard of Vitess.
    pub(crate) fn with_table(&self, table: &str) -> Result<Self> {
        if let (Self::MySql(.., pools), Some((shard, table))) = (self, shard_and_table(table)) {
            return Ok(Self::MySql(
                Outbox::new(table)?,
                pools.of(Purpose::Shard(shard.to_owned())),
                Arc::clone(pools),
            ));
        }
        let mut other = self.clone();
        on!(&mut other, |outbox, _| *outbox = Outbox::new(table)?);
        Ok(other)
    }

    /// Has the URL and the password read again.
    pub(crate) fn refused(&self) {
        match self {
            Self::Postgres(.., url) => url.refused(),
            Self::MySql(.., pools) => pools.login.refused(),
            Self::Sqlite(..) => {}
        }
    }

    /// The outboxes that match, or with `to_migrate` those that should exist.
    pub(crate) async fn find(&self, pattern: &str, to_migrate: bool) -> txoutbox::Result<Vec<String>> {
        if let (Self::MySql(.., pools), Some((shards, table))) = (self, shard_and_table(pattern)) {
            let keyspace =
                shards.strip_suffix(":*").filter(|keyspace| !format!("{keyspace}{table}").contains('*'));
            let keyspace = keyspace.ok_or_else(|| {
                txoutbox::Error::new(ErrorKind::InvalidInput, "write a pattern of shards as KEYSPACE:*.TABLE")
            })?;
            MySqlOutbox::new(table)?;
            let shards = vitess_shards(&pools.of(Purpose::FindingShards), keyspace).await?;
            return Ok(shards.iter().map(|shard| format!("{shard}.{table}")).collect());
        }
        on!(self, |outbox, pool| {
            let fleet = fleet(outbox, pool.clone());
            if to_migrate { fleet.find_to_migrate(pattern).await } else { fleet.find(pattern).await }
        })
    }

    /// Where it is, without credentials.
    pub(crate) fn address(&self) -> String {
        match self {
            Self::Postgres(_, _, target, _) => target.address(),
            Self::MySql(_, pool, _) => {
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
            Self::Postgres(outbox, pool, ..) => Ok((outbox, pool)),
            _ => Err(usage(format!("{feature} needs PostgreSQL"))),
        }
    }

    /// Lets SQLite fold its log back into the file.
    pub(crate) async fn close(&self) {
        let closed = async {
            match self {
                Self::Postgres(_, pool, ..) => pool.close(),
                Self::MySql(.., pools) => drop(pools.close().await),
                Self::Sqlite(_, pool) => pool.close().await,
            }
        };
        let _ = tokio::time::timeout(Duration::from_millis(500), closed).await;
    }
}

pub(crate) fn fleet<D: Backend>(_: &Outbox<D>, pool: impl Pool<D>) -> Fleet<D> {
    Fleet::new(pool)
}

async fn ping<D>(_: &Outbox<D>, pool: &impl Pool<D>) -> txoutbox::Result<()> {
    pool.query_as_it_is("SELECT 1").await.map(drop)
}
