//! Finds the primary, and keeps an eye on it.
//!
//! A primary that is frozen or cut off closes no connection, so only asking the other servers shows that
//! it has been replaced. One that still answers is never left: that there is only one is for the cluster's
//! manager to see to.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use txoutbox_core::futures::FutureExt;
use txoutbox_core::futures::stream::{FuturesUnordered, StreamExt};
use txoutbox_core::{Error, ErrorKind, Result};

use super::connection::{Connection, Mode};
use super::route::Route;
use super::server::Server;
use super::servers::Servers;
use super::socket::lost;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// After this long without an answer, the other servers are asked too.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq)]
pub(super) struct Primary {
    pub place: usize,
    /// Tells it from another server that answers at the same address.
    started: String,
}

#[derive(Clone, Default)]
pub(super) struct PrimaryStatus {
    /// The last one that was found.
    pub primary: Option<Primary>,
    /// Why there is none now.
    pub failure: Option<(ErrorKind, String)>,
}

/// Starts a task, which ends with the last receiver.
pub(super) fn follow(servers: Arc<Servers>) -> watch::Receiver<PrimaryStatus> {
    let (sender, statuses) = watch::channel(PrimaryStatus::default());
    tokio::spawn(async move {
        let following = async {
            loop {
                let (primary, mut connection) = search(&servers, &sender).await;
                let former =
                    sender.send_replace(PrimaryStatus { primary: Some(primary.clone()), failure: None });
                if former.primary.is_some_and(|former| former != primary) {
                    tracing::info!(
                        address = servers.current()[primary.place].name(),
                        "the database has a new primary"
                    );
                }
                loop {
                    sleep(LOOK_INTERVAL).await;
                    let answer = timeout(PATIENCE, connection.primary_since()).await;
                    if !matches!(answer, Ok(Ok(started)) if started == primary.started) {
                        break;
                    }
                }
            }
        };
        tokio::select! { () = sender.closed() => {}, () = following => {} }
    });
    statuses
}

/// Asks each server at its own pace, so that a silent one delays no other.
async fn search(servers: &Servers, sender: &watch::Sender<PrimaryStatus>) -> (Primary, Connection) {
    let ask = |place: usize, wait| {
        let patience = servers.current()[place].timeout;
        let asking = async move {
            let route = Route::from(&servers.current()[place]);
            let mut connection =
                Connection::open(route, Mode::Queries).await.inspect_err(|error| servers.failed(error))?;
            Ok((Primary { place, started: connection.primary_since().await? }, connection))
        };
        let answer = sleep(wait).then(move |()| timeout(patience, asking));
        answer.map(move |answer| (place, answer.unwrap_or_else(|_| Err(lost("it does not answer")))))
    };
    let mut answers: FuturesUnordered<_> =
        (0..servers.current().len()).map(|place| ask(place, Duration::ZERO)).collect();
    let mut failures: Vec<Option<Error>> = servers.current().iter().map(|_| None).collect();
    loop {
        let (place, answer): (_, Result<_>) = answers.select_next_some().await;
        match answer {
            Ok(found) => return found,
            Err(error) => failures[place] = Some(error),
        }
        answers.push(ask(place, LOOK_INTERVAL / 2));
        if let Some(failures) = failures.iter().map(Option::as_ref).collect::<Option<Vec<_>>>() {
            sender.send_modify(|status| status.failure = Some(summary(&servers.current(), &failures)));
        }
    }
}

/// Waiting will not mend a refused login.
fn summary(servers: &[Arc<Server>], failures: &[&Error]) -> (ErrorKind, String) {
    let is_refused = failures.iter().any(|error| error.kind() == ErrorKind::Config);
    let causes = servers.iter().zip(failures).map(|(server, &error)| {
        format!("{}: {}", server.name(), std::error::Error::source(error).unwrap_or(error))
    });
    let (kind, what) = if is_refused {
        (ErrorKind::Config, "a server of the database's URL refuses the login")
    } else {
        (ErrorKind::Unavailable, "no server of the database's URL takes writes")
    };
    (kind, format!("{what} ({})", causes.collect::<Vec<_>>().join("; ")))
}
