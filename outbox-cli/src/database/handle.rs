//! Opens the database that settings name.

use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};
use txoutbox::postgres::AfterPublish;
use txoutbox::{ErrorKind, Reading};

use super::login::Login;
use super::mysql::MySqlServer;
use super::postgres::{PostgresServer, PostgresTable};
use super::server::{Access, DEFAULT_TABLE, Purpose, Server};
use super::sqlite::SqliteFile;
use super::table::{Matching, Table};
use crate::config::Settings;
use crate::error::usage;
use crate::secrets::Url;
use crate::values;

const SHORTEST_PING_TIMEOUT: Duration = Duration::from_secs(5);
const PING_INTERVAL: Duration = Duration::from_millis(100);
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// The entries keep their servers alive, so the pools that a reload leaves unused close by themselves.
static OPEN: Mutex<Vec<(Login, Weak<dyn Server>)>> = Mutex::const_new(Vec::new());

/// An outbox, and the server that it is on.
#[derive(Clone)]
pub(crate) struct Database {
    pub server: Arc<dyn Server>,
    pub table: Arc<dyn Table>,
    access: Access,
}

impl Database {
    /// With `create`, a missing SQLite file is created, and the file is put in WAL mode. For a pattern it has
    /// the default table, and [`with_table`](Self::with_table) gives the others.
    pub(crate) async fn open(settings: &Settings, create: bool) -> Result<Self> {
        Self::new(shared_server(settings, create).await?, Purpose::General, settings)
    }

    /// Opens a database that must be there already, and waits up to `patience` for it.
    pub(crate) async fn reach(settings: &Settings, patience: Duration) -> Result<Self> {
        let database = Self::open(settings, false).await?;
        database.server.check_exists()?;
        database.ready(patience).await?;
        Ok(database)
    }

    /// Fails for a misspelt name, whose consumer would seem to have nothing. One that uses only an inbox is not listed.
    pub(crate) async fn check_has_inbox(&self, consumer: &str) -> Result<()> {
        let known = self.table.consumers().await?;
        ensure!(
            known.iter().any(|known| known == consumer)
                || self.table.received(consumer).history().await?.has_had_events,
            "no consumer named {consumer:?} has run at {}; the consumers are {known:?}",
            self.server.address()
        );
        Ok(())
    }

    pub(crate) async fn open_for(purpose: Purpose, settings: &Settings) -> Result<Self> {
        Self::new(shared_server(settings, false).await?, purpose, settings)
    }

    fn new(server: Arc<dyn Server>, purpose: Purpose, settings: &Settings) -> Result<Self> {
        let name = settings.target.table.as_deref().unwrap_or(DEFAULT_TABLE).trim();
        server.check_name(name)?;
        let access = Access { purpose, trusts_id_order: settings.delivery.trust_id_order == Some(true) };
        let table = match settings.pattern() {
            Some(pattern) => server.table_for_pattern(pattern, access)?,
            None => server.table(name, access)?,
        };
        Ok(Self { server, table, access })
    }

    /// Another outbox, on the same pool unless it is in a shard of Vitess.
    pub(crate) fn with_table(&self, name: &str) -> Result<Self> {
        Ok(Self { table: self.server.table(name, self.access)?, ..self.clone() })
    }

    pub(crate) async fn find(&self, pattern: &str, matching: Matching) -> txoutbox::Result<Vec<String>> {
        match self.server.find_shards(pattern, self.access).await? {
            Some(shards) => Ok(shards),
            None => self.table.find(pattern, matching).await,
        }
    }

    /// Waits up to `patience` for the database to answer.
    pub(crate) async fn ready(&self, patience: Duration) -> Result<()> {
        let address = self.server.address();
        let began = Instant::now();
        let mut has_logged = false;
        loop {
            let answer = timeout(patience.max(SHORTEST_PING_TIMEOUT), self.table.ping()).await;
            match answer.with_context(|| format!("the database at {address} does not answer"))? {
                Err(error) if error.kind() == ErrorKind::Unavailable && began.elapsed() < patience => {}
                result => return result.with_context(|| format!("cannot use the database at {address}")),
            }
            if !has_logged {
                tracing::warn!(address, "the database is unavailable; waiting for it");
                has_logged = true;
            }
            sleep(PING_INTERVAL).await;
        }
    }

    /// `feature` is what needs PostgreSQL, for the error on another database.
    pub(crate) fn postgres(&self, feature: &str) -> Result<PostgresTable<'_>> {
        let server: &dyn Any = &*self.server;
        match server.downcast_ref::<PostgresServer>() {
            Some(server) => server.postgres_table(&self.table.name(), self.access),
            None => Err(usage(format!("{feature} needs PostgreSQL"))),
        }
    }

    /// What the settings ask for, if this database can do it.
    pub(crate) fn after_publish(&self, settings: &Settings) -> Result<AfterPublish> {
        Ok(match settings.capture.after_publish {
            Some(values::AfterPublish::Archive) => {
                self.postgres("--after-publish archive")?;
                AfterPublish::Archive
            }
            Some(values::AfterPublish::Delete) => AfterPublish::Delete,
            Some(values::AfterPublish::Mark) | None => AfterPublish::Mark,
        })
    }

    /// Closes the pools for all who share them, so it is for the end of the command.
    pub(crate) async fn close(&self) {
        let _ = timeout(CLOSE_TIMEOUT, self.server.close()).await;
    }
}

/// The server that the process has for this URL and password, or else a new one.
async fn shared_server(settings: &Settings, creates: bool) -> Result<Arc<dyn Server>> {
    let Some(secret) = settings.target.database.clone() else {
        return Err(usage("no database is named; give --database URL, or set DATABASE_URL"));
    };
    secret.read(Reading::Routine).await?;
    let Url { text: url, scheme } = secret.url()?;
    let login = Login { secret, url, password: settings.target.database_password.clone(), creates };

    let mut open = OPEN.lock().await;
    open.retain(|(_, server)| server.strong_count() > 0);
    if let Some(server) =
        open.iter().filter(|(other, _)| *other == login).find_map(|(_, server)| server.upgrade())
    {
        return Ok(server);
    }
    let server: Arc<dyn Server> = match scheme.as_str() {
        "postgres" | "postgresql" => Arc::new(PostgresServer::new(&login).await?),
        "mysql" | "mariadb" => Arc::new(MySqlServer::new(&login).await?),
        "sqlite" => Arc::new(SqliteFile::new(&login)?),
        _ => return Err(usage("the database URL must start with postgres://, mysql:// or sqlite://")),
    };
    open.push((login, Arc::downgrade(&server)));
    Ok(server)
}
