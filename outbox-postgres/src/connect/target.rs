//! Where a URL leads: to its one server, or to whichever of its servers is the primary.

use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::watch;
use txoutbox_core::futures::FutureExt;
use txoutbox_core::futures::future::BoxFuture;
use txoutbox_core::{BoxError, Error, ErrorKind, Result};

use super::primary::{self, Sighting};
use super::server::Server;
use super::settings;
use super::socket::lost;

/// A PostgreSQL server or cluster, and how to log in to it.
#[derive(Clone)]
#[expect(missing_debug_implementations, reason = "it holds a password")]
pub struct Target {
    pub(super) servers: Arc<[Server]>,
    /// If it follows the primary: what the task that does so has seen, once that runs.
    sightings: Option<Arc<Mutex<Option<watch::Receiver<Sighting>>>>>,
}

/// Where to connect now.
pub(crate) struct Route<'a> {
    pub server: &'a Server,
    /// Resolves when another server has taken its place.
    pub replaced: BoxFuture<'static, ()>,
}

impl<'a> From<&'a Server> for Route<'a> {
    fn from(server: &'a Server) -> Self {
        Self { server, replaced: std::future::pending().boxed() }
    }
}

impl Target {
    /// It refuses an option that it would not heed.
    pub fn parse(url: &str) -> Result<Self> {
        Self::new(url).map_err(|cause| {
            Error::new(ErrorKind::Config, "the database URL cannot be used").with_source(cause)
        })
    }

    fn new(url: &str) -> Result<Self, BoxError> {
        let settings = settings::read(url)?;
        let servers = Server::all(&settings)?;
        let follows = match settings.get("targetsessionattrs").map(|kind| kind.to_lowercase()).as_deref() {
            None | Some("any") => servers.len() > 1,
            Some("read-write" | "primary") => true,
            Some(_) => return Err("an outbox needs the primary; use target_session_attrs=read-write".into()),
        };
        Ok(Self { servers: servers.into(), sightings: follows.then(Arc::default) })
    }

    /// Where it is, without credentials.
    pub fn address(&self) -> String {
        self.servers.iter().map(Server::name).collect::<Vec<_>>().join(",")
    }

    pub(crate) async fn route(&self) -> Result<Route<'_>> {
        let Some(shared) = &self.sightings else { return Ok((&self.servers[0]).into()) };
        let mut sightings = {
            let mut shared = shared.lock().unwrap_or_else(PoisonError::into_inner);
            // The task ends with its runtime, which a pool can outlive.
            shared.take_if(|sightings| sightings.has_changed().is_err());
            shared.get_or_insert_with(|| primary::follow(Arc::clone(&self.servers))).clone()
        };
        let sighting = sightings.wait_for(|seen| seen.primary.is_some() || seen.failure.is_some());
        let Sighting { primary, failure } = sighting.await.map_err(lost)?.clone();
        if let Some((kind, message)) = failure {
            return Err(Error::new(kind, message));
        }
        let server = &self.servers[primary.as_ref().map_or(0, |primary| primary.place)];
        let replaced = async move { drop(sightings.wait_for(|seen| seen.primary != primary).await) };
        Ok(Route { server, replaced: replaced.boxed() })
    }
}
