//! The consumer group. No process joins it, but its offsets are committed for the tools that show lag.
//!
//! Each commit's metadata is a *mark*: `txoutbox`, the identity of the consumer's database, and while the process reads,
//! a part that is new each time. So another database can see whether this one is live, with no clock in common.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};
use tokio::time::{Instant, sleep};
use txoutbox_core::consumer::{Inheritance, Subscription};
use txoutbox_core::{Error, ErrorKind, Result, Uuid};

use crate::connection::{Connection, Connector, Task, on_a_thread, take_if_done};
use crate::partition::{Partition, list};
use crate::survey::REQUEST_TIMEOUT;

const MARK: &str = "txoutbox ";
const COMMIT_INTERVAL: Duration = Duration::from_millis(500);
/// A process commits this often even if it has read nothing.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// A database whose marks stay the same for this long is not live.
const SILENCE: Duration = Duration::from_secs(7);
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

type Offsets = BTreeMap<Partition, i64>;

/// The group's offset and metadata, for each partition that has any.
pub(crate) struct Commits(BTreeMap<Partition, (i64, String)>);

impl Commits {
    pub(crate) fn fetch(connection: Arc<Connection>, partitions: Vec<Partition>) -> Task<KafkaResult<Self>> {
        on_a_thread(move || Self::fetch_now(&connection, &partitions))
    }

    fn fetch_now(connection: &Connection, partitions: &[Partition]) -> KafkaResult<Self> {
        let asked = list(partitions.iter().map(|partition| (partition, Offset::Invalid)))?;
        let mut commits = BTreeMap::new();
        for one in connection.committed_offsets(asked, REQUEST_TIMEOUT)?.elements() {
            one.error()?;
            if let Offset::Offset(offset) = one.offset() {
                commits.insert(
                    Partition::new(one.topic(), one.partition()),
                    (offset, one.metadata().to_owned()),
                );
            }
        }
        Ok(Self(commits))
    }

    pub(crate) fn inheritance(&self, partition: &Partition) -> Inheritance {
        match self.0.get(partition) {
            None => Inheritance::None,
            Some((_, metadata)) if metadata.starts_with(MARK) => Inheritance::StoredElsewhere,
            Some((offset, _)) => Inheritance::Committed(offset.unsigned_abs().into()),
        }
    }

    /// The marks of processes that were reading when they made them.
    fn heartbeats(&self) -> BTreeSet<Heartbeat> {
        let heartbeat = |(_, metadata): &(i64, String)| {
            let (identity, beat) = metadata.strip_prefix(MARK)?.split_once(' ')?;
            Some(Heartbeat { identity: identity.to_owned(), beat: beat.to_owned() })
        };
        self.0.values().filter_map(heartbeat).collect()
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Heartbeat {
    identity: String,
    beat: String,
}

#[derive(Default)]
pub(crate) struct Group {
    /// Whether other databases may use it too.
    pub is_shared: bool,
    identity: Option<String>,
    /// Other databases' last heartbeats, once it is known that none of them is live. Until then nothing is committed.
    stale: Option<BTreeSet<Heartbeat>>,
    /// How far each assigned partition is stored.
    stored: Offsets,
    committed: Offsets,
    round: Option<Task<Round>>,
    last_round: Option<Instant>,
    is_refused: bool,
}

/// One look at the group, and the commit after it.
struct Round {
    heartbeats: BTreeSet<Heartbeat>,
    committed: KafkaResult<Offsets>,
}

impl Group {
    pub(crate) async fn identify(&mut self, subscription: &Subscription) -> Result<&str> {
        match &mut self.identity {
            Some(identity) => Ok(identity),
            unknown => Ok(unknown.insert(subscription.identity().await?)),
        }
    }

    /// Fails if another database is live in the group.
    pub(crate) async fn enter(
        &mut self,
        connector: &Connector,
        connection: &Arc<Connection>,
        partitions: Vec<Partition>,
        subscription: &Subscription,
    ) -> Result<()> {
        let deadline = Instant::now() + SILENCE;
        let mut first = None;
        while self.stale.is_none() {
            let mut heartbeats = BTreeSet::new();
            // The partitions can be read while the coordinator is away. A later round then finds any other database.
            if !self.is_shared
                && !partitions.is_empty()
                && let Ok(commits) = Commits::fetch(Arc::clone(connection), partitions.clone()).await?
            {
                heartbeats = commits.heartbeats();
            }
            if !heartbeats.is_empty() {
                let ours = self.identify(subscription).await?;
                heartbeats.retain(|heartbeat| heartbeat.identity != ours);
            }
            if first.as_ref().is_some_and(|first| !heartbeats.is_subset(first)) {
                return Err(in_use(connector));
            } else if heartbeats.is_empty() || Instant::now() >= deadline {
                self.stale = Some(heartbeats);
            } else {
                first.get_or_insert(heartbeats);
                sleep(WATCH_INTERVAL).await;
            }
        }
        Ok(())
    }

    pub(crate) fn note_stored(&mut self, offsets: impl IntoIterator<Item = (Partition, i64)>) {
        self.stored.extend(offsets);
    }

    pub(crate) fn forget(&mut self, partition: &Partition) {
        self.stored.remove(partition);
        self.committed.remove(partition);
    }

    /// Starts a commit if one is due. It waits for nothing.
    pub(crate) fn commit(&mut self, connector: &Connector, connection: &Arc<Connection>) {
        if let Some(Ok(round)) = take_if_done(&mut self.round) {
            self.note_round(connector, round);
        }
        let has_news = !self.is_refused && self.stored != self.committed;
        let interval = if has_news { COMMIT_INTERVAL } else { HEARTBEAT_INTERVAL };
        let is_due = self.last_round.is_none_or(|last| last.elapsed() >= interval);
        if !is_due || self.round.is_some() || self.stored.is_empty() {
            return;
        }
        let Some(mut mark) = self.mark() else { return };
        if !self.is_shared {
            mark = format!("{mark} {}", Uuid::now_v7().simple());
        }
        // One partition of each topic carries the heartbeat.
        let mut topics = BTreeSet::new();
        let mut offsets = Offsets::new();
        for (partition, offset) in &self.stored {
            if topics.insert(&partition.topic) || self.committed.get(partition) != Some(offset) {
                offsets.insert(partition.clone(), *offset);
            }
        }
        let connection = Arc::clone(connection);
        self.last_round = Some(Instant::now());
        self.round = Some(on_a_thread(move || {
            let commits = Commits::fetch_now(&connection, &Vec::from_iter(offsets.keys().cloned()));
            let committed = commit(&connection, &offsets, &mark).map(|()| offsets);
            connection.serve();
            Round { heartbeats: commits.map(|commits| commits.heartbeats()).unwrap_or_default(), committed }
        }));
    }

    fn note_round(&mut self, connector: &Connector, round: Round) {
        // Of two databases that began at the same moment, the one with the later identity must enter again.
        if let (false, Some(stale), Some(ours)) = (self.is_shared, &self.stale, &self.identity)
            && round.heartbeats.difference(stale).any(|heartbeat| heartbeat.identity < *ours)
        {
            self.stale = None;
        }
        self.is_refused = round.committed.is_err();
        match round.committed {
            Ok(offsets) => {
                self.committed.extend(offsets);
                self.committed.retain(|partition, _| self.stored.contains_key(partition));
            }
            // Kafka takes no outsider's commit while the group has members, as it does during an upgrade.
            Err(error) if error.rdkafka_error_code() == Some(Code::UnknownMemberId) => {}
            Err(error) => {
                connector.callbacks.warn("commit", &format!("the group's lag is out of date: {error}"))
            }
        }
    }

    fn mark(&self) -> Option<String> {
        self.identity.as_ref().filter(|_| self.stale.is_some()).map(|identity| format!("{MARK}{identity}"))
    }

    /// Forgets everything. The future commits with no heartbeat, so that another database need not wait.
    pub(crate) fn leave(&mut self, connection: Option<Arc<Connection>>) -> impl Future<Output = ()> + use<> {
        let mark = self.mark();
        let left = std::mem::replace(self, Self { is_shared: self.is_shared, ..Self::default() });
        async move {
            if let Some(round) = left.round {
                drop(round.await);
            }
            let leaving = on_a_thread(move || {
                if let Some((connection, mark)) = connection.zip(mark).filter(|_| !left.stored.is_empty()) {
                    drop(commit(&connection, &left.stored, &mark));
                }
            });
            drop(leaving.await);
        }
    }
}

fn commit(connection: &Connection, offsets: &Offsets, mark: &str) -> KafkaResult<()> {
    let mut list = TopicPartitionList::new();
    for (partition, &offset) in offsets {
        let mut one = list.add_partition(&partition.topic, partition.number);
        one.set_offset(Offset::Offset(offset))?;
        one.set_metadata(mark);
    }
    connection.commit(&list, CommitMode::Sync)
}

fn in_use(connector: &Connector) -> Error {
    let group = connector.config.get("group.id").unwrap_or_default();
    let message = format!(
        "a consumer in another database is using the Kafka group {group:?}; give this one another name or `group.id`, \
         or if both are meant to get every message under one group, give `--share-group` or `share_group()`"
    );
    Error::new(ErrorKind::Config, message)
}
