use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::arrival::storable;
use super::calls::call;
use super::facts::Kind;
use super::identity::Identify;
use super::links::Grace;
use super::position::Position;
use super::store::insert;
use super::{Arrival, Batch, Offset, Received, Stream};
use crate::{Error, ErrorKind, Result, Uuid};

/// The position under this name is the consumer's identity.
const IDENTITY: &str = "identity";

/// Whom a [`Source`](super::Source) receives for.
#[derive(Clone)]
pub struct Subscription {
    pub(super) received: Arc<dyn Received>,
    lease: Duration,
    pub(super) grace: Grace,
    pub(super) room: usize,
    pub(super) has_early_events: bool,
    /// The name of this process's lease.
    pub(super) process: String,
    /// The source's place among the consumer's.
    pub(super) source: usize,
    pub(super) identify: Option<Identify>,
    /// Which source each log belongs to.
    logs: Arc<Mutex<HashMap<String, usize>>>,
    identity: Arc<OnceCell<Arc<str>>>,
}

impl Subscription {
    /// A consumer makes this, and so does a source's test.
    pub fn new(received: Arc<dyn Received>, lease: Duration) -> Self {
        Self {
            received,
            lease,
            grace: Grace::new(None, lease),
            room: 0,
            has_early_events: false,
            process: Uuid::now_v7().to_string(),
            source: 0,
            identify: None,
            logs: Arc::default(),
            identity: Arc::default(),
        }
    }

    /// The consumer's name. Every name gets every message, and its processes share them.
    pub fn consumer(&self) -> &str {
        self.received.consumer()
    }

    /// About how soon the broker should give up on a receiver that has died.
    pub fn lease(&self) -> Duration {
        self.lease
    }

    /// How many more messages the backlog is known to have room for. One batch may be received even if that is none.
    pub fn room(&self) -> usize {
        self.room
    }

    /// Whether an event waits for its predecessor. Only then is it worth a request to find out where a
    /// [queue](Batch::reach_the_end) or a [log](Stream::written_up_to) ends.
    pub fn has_early_events(&self) -> bool {
        self.has_early_events
    }

    /// What [`Batch::set_position`] last stored for `stream`.
    pub async fn position(&self, stream: &str) -> Result<Option<String>> {
        Ok(call(self.received.positions()).await?.remove(&storable(stream.as_bytes())))
    }

    /// How far the consumer has stored a [log](Stream::log). It is `None` while that is stopped or being rewound.
    pub async fn offset(&self, stream: &str) -> Result<Option<Offset>> {
        Ok(self.offsets().await?.remove(&storable(stream.as_bytes())))
    }

    /// The same for every log that it has read, also those that no source names any more.
    pub async fn offsets(&self) -> Result<BTreeMap<String, Offset>> {
        let offset = |(stream, stored): (String, String)| {
            let position = Position::decode(&stored).filter(|it| !it.is_stopped && it.rewind.is_none());
            Some((stream, position?.next?))
        };
        Ok(call(self.received.positions()).await?.into_iter().filter_map(offset).collect())
    }

    /// Whether messages of `stream` have been stored with no position. Only their [markers](Self::markers) then show how
    /// far it was read.
    pub async fn was_read_without_position(&self, stream: &str) -> Result<bool> {
        call(self.received.was_read_without_position(&storable(stream.as_bytes()))).await
    }

    /// For each message, the id under which it has a marker, if it has one.
    pub async fn markers(&self, arrivals: &[Arrival]) -> Result<Vec<Option<String>>> {
        // A release that did not recognise a CloudEvent has marked it under the source's id.
        let ids_of = |arrival: &Arrival| {
            let mut read = arrival.clone();
            read.read_as_cloud_event();
            let given = self.identify.as_ref().and_then(|identify| identify(read.event()));
            let id = given.filter(|id| !id.is_empty()).map(|id| storable(id.as_bytes()));
            [id.unwrap_or_else(|| read.event().id().to_owned()), arrival.event().id().to_owned()]
        };
        let ids = Vec::from_iter(arrivals.iter().map(ids_of));
        let mut asked = Vec::from_iter(ids.iter().flatten().map(String::as_str));
        asked.dedup();
        let mut marked = HashSet::new();
        for part in asked.chunks(Batch::ROWS) {
            marked.extend(call(self.received.applied(part)).await?);
        }
        Ok(ids.into_iter().map(|ids| ids.into_iter().find(|id| marked.contains(id))).collect())
    }

    /// Random text that tells this consumer from one of the same name in another database. A restored copy has the same.
    pub async fn identity(&self) -> Result<String> {
        loop {
            if let Some(identity) = self.position(IDENTITY).await? {
                return Ok(identity);
            }
            let mut batch = Batch::new();
            batch.replace_position(IDENTITY, "", Uuid::now_v7().to_string());
            insert(&*self.received, &batch).await?;
        }
    }

    /// The [identity](Self::identity) as this process first read it.
    pub(super) async fn known_identity(&self) -> Result<&Arc<str>> {
        self.identity.get_or_try_init(async || self.identity().await.map(Arc::from)).await
    }

    /// Fails if another of the consumer's sources has a log of the same name, since they would share its position.
    pub(super) fn note_own(&self, survey: &[Stream]) -> Result<()> {
        let mut logs = self.logs.lock();
        for Stream { name, .. } in survey.iter().filter(|stream| matches!(stream.kind, Kind::Log(_))) {
            if *logs.entry(name.clone()).or_insert(self.source) != self.source {
                let message = format!(
                    "two sources read {name:?}; remove one, or if they are on different servers, give one a `server_label`"
                );
                return Err(Error::new(ErrorKind::Config, message));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").field("consumer", &self.consumer()).finish_non_exhaustive()
    }
}
