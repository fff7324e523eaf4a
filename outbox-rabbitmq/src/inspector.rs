//! Finds out what one queue is and holds, on a connection apart from its reader's, which messages can block.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use lapin::Connection;
use lapin::types::ShortString;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};
use txoutbox_core::BoxError;
use txoutbox_core::consumer::Offset;

use crate::connect::{Connector, OPEN_TIMEOUT};
use crate::probe::{Measurement, Probe};
use crate::queue::{self, Kind};
use crate::transport::FlowControl;

/// Retention can move the start of a stream to which nothing is written.
const MEASUREMENT_LIFETIME: Duration = Duration::from_secs(30);
/// A node that is cut off from its cluster sees nothing written either.
const MEASUREMENT_LIFETIME_IN_A_CLUSTER: Duration = Duration::from_secs(5);
const HEARTBEAT_SECONDS: u16 = 60;

pub(crate) struct Inspector {
    queue: ShortString,
    stream: String,
    connector: Connector,
    link: Option<Link>,
    /// It is asked again only after an error, since asking leaves lines in the broker's log.
    kind: Option<Kind>,
    known: Option<Known>,
    /// Whether the queue has left a request unanswered since its last answer.
    is_silent: bool,
    rehearsal: Option<JoinHandle<bool>>,
}

/// Dropping it ends the connection, also one that is silent.
struct Link {
    connection: Arc<Connection>,
    flow: FlowControl,
}

impl Drop for Link {
    fn drop(&mut self) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return self.flow.abort() };
        let connection = Arc::clone(&self.connection);
        let flow = self.flow.clone();
        runtime.spawn(async move {
            let _ = timeout(queue::CLOSE_TIMEOUT, connection.close(200, "".into())).await;
            flow.abort();
        });
    }
}

struct Known {
    measurement: Measurement,
    at: Instant,
    /// What was stored before the measurement. While that stands, no process has read past the measured end.
    stored: Option<Offset>,
}

impl Inspector {
    pub(crate) fn new(queue: ShortString, stream: String, connector: Connector) -> Self {
        Self {
            queue,
            stream,
            connector,
            link: None,
            kind: None,
            known: None,
            is_silent: false,
            rehearsal: None,
        }
    }

    pub(crate) fn known_kind(&self) -> Option<Kind> {
        self.kind
    }

    pub(crate) fn has_found_no_message(&self) -> bool {
        self.known.as_ref().is_some_and(|known| known.measurement.extent.is_none())
    }

    pub(crate) fn forget_kind(&mut self) {
        self.kind = None;
        self.known = None;
    }

    pub(crate) fn forget_extent(&mut self) {
        self.known = None;
    }

    pub(crate) fn disconnect(&mut self) {
        self.known = None;
        self.link = None;
    }

    pub(crate) fn note_a_silence(&mut self) {
        self.is_silent = true;
    }

    /// Whether a request would probably go unanswered. That is tried in the background, so that nothing waits for it.
    pub(crate) async fn is_still_silent(&mut self) -> bool {
        if let Some(finished) = self.rehearsal.take_if(|rehearsal| rehearsal.is_finished()) {
            self.is_silent &= finished.await.unwrap_or(true);
        }
        if self.is_silent && self.rehearsal.is_none() {
            let mut twin = Self::new(self.queue.clone(), self.stream.clone(), self.connector.fork());
            self.rehearsal = Some(tokio::spawn(async move {
                let count =
                    |probe: Probe| async move { Ok(queue::length(&probe.connection, &probe.queue).await?) };
                match twin.kind().await {
                    Ok(Kind::Stream) => drop(twin.extent(None).await),
                    Ok(_) => drop(twin.ask(count).await),
                    Err(_) => {}
                }
                twin.is_silent
            }));
        }
        self.is_silent
    }

    pub(crate) async fn kind(&mut self) -> Result<Kind, BoxError> {
        if let Some(kind) = self.kind {
            return Ok(kind);
        }
        let kind =
            self.ask(|probe| async move { queue::kind(&probe.connection, &probe.queue).await }).await?;
        if kind != Kind::Stream {
            self.disconnect();
        }
        Ok(*self.kind.insert(kind))
    }

    /// The offsets of a stream that has messages. `stored` is the consumer's position, read before this call.
    pub(crate) async fn extent(&mut self, stored: Option<Offset>) -> Result<Option<Range<u64>>, BoxError> {
        let lifetime = match self.connector.has_several_nodes() {
            true => MEASUREMENT_LIFETIME_IN_A_CLUSTER,
            false => MEASUREMENT_LIFETIME,
        };
        let known = self.known.take().filter(|known| known.stored == stored && known.at.elapsed() < lifetime);
        let refresh = |probe: Probe| async move {
            if let Some(mut known) = known
                && known.measurement.still_holds().await
            {
                return Ok(known);
            }
            Ok(Known { measurement: probe.measure().await?, at: Instant::now(), stored })
        };
        let known = self.ask(refresh).await?;
        Ok(self.known.insert(known).measurement.extent.clone())
    }

    pub(crate) async fn ask<T, F>(&mut self, question: impl FnOnce(Probe) -> F) -> Result<T, BoxError>
    where
        F: Future<Output = Result<T, BoxError>>,
    {
        self.ask_within(self.connector.patience().unwrap_or(OPEN_TIMEOUT), question).await
    }

    pub(crate) async fn ask_within<T, F>(
        &mut self,
        patience: Duration,
        question: impl FnOnce(Probe) -> F,
    ) -> Result<T, BoxError>
    where
        F: Future<Output = Result<T, BoxError>>,
    {
        let connection = self.connection().await?;
        let asking = question(Probe { connection, queue: self.queue.clone(), stream: self.stream.clone() });
        let answer = timeout(patience, asking).await;
        self.is_silent = answer.is_err();
        match &answer {
            Ok(_) => self.connector.note_an_answer(),
            Err(_) => self.connector.note_a_silence(),
        }
        let answer =
            answer.unwrap_or_else(|_| Err(format!("the node did not answer within {patience:?}").into()));
        if let Err(cause) = &answer {
            if queue::has_changed(cause) {
                self.kind = None;
            }
            self.disconnect();
        }
        answer
    }

    async fn connection(&mut self) -> Result<Arc<Connection>, BoxError> {
        if let Some(link) = self.link.as_ref().filter(|link| link.connection.status().connected()) {
            return Ok(Arc::clone(&link.connection));
        }
        self.disconnect();
        let flow = FlowControl::unlimited();
        let connected = timeout(OPEN_TIMEOUT, self.connector.connect(HEARTBEAT_SECONDS, Some(&flow))).await;
        self.is_silent = connected.is_err();
        let connection = Arc::new(connected??);
        self.link = Some(Link { connection: Arc::clone(&connection), flow });
        Ok(connection)
    }
}
