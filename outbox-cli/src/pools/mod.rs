//! The connections to one database, which all of the process's entries on it share.

mod login;
mod mysql;
mod mysql_url;

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use sqlx::SqlitePool;
use sqlx::pool::PoolOptions;
use tokio::sync::Mutex;
use txoutbox::postgres::Target;
use txoutbox::postgres::deadpool_postgres::Pool as PgPool;
use txoutbox::{Reading, Rotating};

use self::login::Login;
pub(crate) use self::mysql::{MySqlPools, Scope, shard_and_table};
use crate::config::Settings;
use crate::usage;

const CONNECTION_WAIT: Duration = Duration::from_secs(3);
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// The entries keep their pools alive, so those that a reload leaves unused close by themselves.
static OPEN: Mutex<Vec<(Login, Weak<Pools>)>> = Mutex::const_new(Vec::new());

/// Each has a pool of its own. The consumers have their rows in one table, so a lock on that has all of them wait,
/// each on a connection. That must not stop the relays, and nor must slow pages.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Purpose {
    Relays,
    /// Consumers, what `inbox:` stores for them, and the operator's commands.
    General,
    Pages,
}

impl Purpose {
    /// The most. A pool opens a connection only when it has none free.
    fn connections(self) -> u32 {
        match self {
            Self::Relays | Self::General => 16,
            // A reading, two searches and an action.
            Self::Pages => 4,
        }
    }
}

pub(crate) struct ByPurpose<P>([P; 3]);

impl<P: Clone> ByPurpose<P> {
    fn new(open: impl Fn(u32) -> Result<P>) -> Result<Self> {
        let open = |purpose: Purpose| open(purpose.connections());
        Ok(Self([open(Purpose::Relays)?, open(Purpose::General)?, open(Purpose::Pages)?]))
    }

    pub(crate) fn of(&self, purpose: Purpose) -> P {
        self.0[purpose as usize].clone()
    }
}

/// They connect when they are first used.
pub(crate) enum Pools {
    Postgres { pools: ByPurpose<PgPool>, target: Target, url: Rotating<String> },
    MySql(MySqlPools),
    Sqlite(ByPurpose<SqlitePool>),
}

fn pool_options<DB: sqlx::Database>(connections: u32) -> PoolOptions<DB> {
    // A connection that turns out to be broken is closed, and the call is repeated.
    PoolOptions::new()
        .max_connections(connections)
        .acquire_timeout(CONNECTION_WAIT)
        .test_before_acquire(false)
}

impl Pools {
    /// Those that the process has for this URL and password, or else new ones.
    pub(crate) async fn shared(settings: &Settings, creates: bool) -> Result<Arc<Self>> {
        let unnamed = || usage("no database is named; give --database URL, or set DATABASE_URL");
        let secret = settings.database.clone().ok_or_else(unnamed)?;
        secret.read(Reading::Routine).await?;
        let (url, scheme) = secret.url()?;
        let login = Login { secret, url, password: settings.database_password.clone(), creates };

        let mut open = OPEN.lock().await;
        open.retain(|(_, pools)| pools.strong_count() > 0);
        if let Some(pools) =
            open.iter().filter(|(other, _)| *other == login).find_map(|(_, pools)| pools.upgrade())
        {
            return Ok(pools);
        }
        let pools = Arc::new(Self::new(&login, &scheme).await?);
        open.push((login, Arc::downgrade(&pools)));
        Ok(pools)
    }

    async fn new(login: &Login, scheme: &str) -> Result<Self> {
        match scheme {
            "postgres" | "postgresql" => {
                let url = login.postgres().await?;
                let target = Target::rotating(&url).map_err(usage)?;
                let pools = ByPurpose::new(|size| Ok(target.pool(size as usize, CONNECTION_WAIT)?))?;
                Ok(Self::Postgres { pools, target, url })
            }
            "mysql" | "mariadb" => Ok(Self::MySql(MySqlPools::new(login.mysql().await?))),
            "sqlite" => {
                let options = login.sqlite()?;
                Ok(Self::Sqlite(ByPurpose::new(|size| {
                    Ok(pool_options(size).connect_lazy_with(options.clone()))
                })?))
            }
            _ => Err(usage("the database URL must start with postgres://, mysql:// or sqlite://")),
        }
    }

    /// Has the URL and the password read again.
    pub(crate) fn refused(&self) {
        match self {
            Self::Postgres { url, .. } => url.refused(),
            Self::MySql(pools) => pools.login.refused(),
            Self::Sqlite(_) => {}
        }
    }

    /// For all who share them, so only when the command is done. It lets SQLite fold its log back into the file.
    pub(crate) async fn close(&self) {
        let closed = async {
            match self {
                Self::Postgres { pools, .. } => pools.0.iter().for_each(PgPool::close),
                Self::MySql(pools) => pools.close().await,
                Self::Sqlite(pools) => {
                    for pool in &pools.0 {
                        pool.close().await;
                    }
                }
            }
        };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, closed).await;
    }
}
