//! Where a URL leads: to its one server, or to whichever of its servers is the primary.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use txoutbox_core::futures::FutureExt;
use txoutbox_core::{BoxError, Error, ErrorKind, Result, Rotating};

use super::connection::{Connection, Mode};
use super::primary::{self, PrimaryStatus};
use super::route::Route;
use super::servers::{Servers, places};
use super::settings;
use super::socket::lost;

/// A PostgreSQL server or cluster, and how to log in to it.
#[derive(Clone)]
#[expect(missing_debug_implementations, reason = "it holds a password")]
pub struct Target {
    pub(super) servers: Arc<Servers>,
    /// If it follows the primary: what the task that does so has seen, once that runs.
    statuses: Option<Arc<Mutex<Option<watch::Receiver<PrimaryStatus>>>>>,
}

impl Target {
    /// It refuses an option that it would not heed.
    pub fn parse(url: &str) -> Result<Self> {
        Self::new(url, None).map_err(unusable)
    }

    /// Each new connection logs in as the latest URL says.
    pub fn rotating(url: &Rotating<String>) -> Result<Self> {
        Self::new(&url.current(), Some(url.clone())).map_err(unusable)
    }

    fn new(url: &str, rotating: Option<Rotating<String>>) -> Result<Self, BoxError> {
        let settings = settings::read(url)?;
        let servers = Servers::new(url, rotating)?;
        let follows = match settings.get("targetsessionattrs").map(|kind| kind.to_lowercase()).as_deref() {
            None | Some("any") => servers.current().len() > 1,
            Some("read-write" | "primary") => true,
            Some(_) => return Err("an outbox needs the primary; use target_session_attrs=read-write".into()),
        };
        Ok(Self { servers: servers.into(), statuses: follows.then(Arc::default) })
    }

    /// Where it is, without credentials.
    pub fn address(&self) -> String {
        self.servers.current().iter().map(|server| server.name()).collect::<Vec<_>>().join(",")
    }

    /// What a new URL must keep.
    pub fn places(&self) -> Vec<(String, String)> {
        places(&self.servers.current())
    }

    /// Opens a connection that needs no driver.
    pub async fn open(&self, mode: Mode) -> Result<Connection> {
        Connection::open(self.route().await?, mode).await.inspect_err(|error| self.servers.failed(error))
    }

    pub(super) async fn route(&self) -> Result<Route> {
        let Some(shared) = &self.statuses else { return Ok((&self.servers.current()[0]).into()) };
        let mut statuses = {
            let mut shared = shared.lock();
            // The task ends with its runtime, which a pool can outlive.
            shared.take_if(|statuses| statuses.has_changed().is_err());
            shared.get_or_insert_with(|| primary::follow(Arc::clone(&self.servers))).clone()
        };
        let status = statuses.wait_for(|seen| seen.primary.is_some() || seen.failure.is_some());
        let PrimaryStatus { primary, failure } = status.await.map_err(lost)?.clone();
        if let Some((kind, message)) = failure {
            return Err(Error::new(kind, message));
        }
        let server = Arc::clone(&self.servers.current()[primary.as_ref().map_or(0, |primary| primary.place)]);
        let replaced = async move { drop(statuses.wait_for(|seen| seen.primary != primary).await) };
        Ok(Route { server, replaced: replaced.boxed() })
    }
}

fn unusable(cause: BoxError) -> Error {
    Error::new(ErrorKind::Config, "the database URL cannot be used").with_source(cause)
}
