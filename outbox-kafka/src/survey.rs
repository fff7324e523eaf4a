//! Which partitions the topics have, and where each begins and ends.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures::{FutureExt, StreamExt, TryStreamExt};
use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use txoutbox_core::Result;

use crate::connection::{Connection, Connector, Task, on_a_thread};
use crate::partition::{Partition, list};

/// This includes connecting and logging in.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The other leaders' partitions wait this long for one that has stopped answering, once.
const LEADER_TIMEOUT: Duration = Duration::from_secs(3);
/// A client can forget every broker's address, so one that fails for this long is replaced.
const PATIENCE: Duration = Duration::from_secs(15);
const TOPICS_AT_ONCE: usize = 16;
const TIMED_OUT: KafkaError = KafkaError::MetadataFetch(Code::OperationTimedOut);

type Extents = Vec<(Partition, KafkaResult<Range<i64>>)>;

#[derive(Default)]
pub(crate) struct Survey {
    /// The topics whose partitions the broker does not tell.
    pub refused_topics: Vec<(String, Code)>,
    /// A partition ends before its first open transaction.
    pub extents: BTreeMap<Partition, KafkaResult<Range<i64>>>,
}

impl Survey {
    pub(crate) fn extent(&self, partition: &Partition) -> Option<&Range<i64>> {
        self.extents.get(partition)?.as_ref().ok()
    }
}

#[derive(Default)]
pub(crate) struct Surveyor {
    pub connection: Option<Arc<Connection>>,
    failing_since: Option<Instant>,
    /// The leaders that have not answered. They are asked on the side, and no survey waits for them until they have.
    silent: HashMap<i32, Task<Extents>>,
}

impl Surveyor {
    pub(crate) async fn connect(&mut self, connector: &Connector) -> Result<Arc<Connection>> {
        if let Some(connection) = &self.connection {
            connection.serve();
            return Ok(Arc::clone(connection));
        }
        let connector = connector.clone();
        let connection = on_a_thread(move || connector.open(|_| {})).await??;
        self.failing_since = Some(Instant::now());
        Ok(Arc::clone(self.connection.insert(Arc::new(connection))))
    }

    /// It takes one request for each topic, and two for each leader.
    pub(crate) async fn survey(&mut self, connector: &Connector, topics: &[String]) -> Result<Survey> {
        if self.failing_since.is_some_and(|since| since.elapsed() >= PATIENCE) {
            self.connection = None;
        }
        let connection = self.connect(connector).await?;
        let ask = |topic: String| {
            let connection = Arc::clone(&connection);
            on_a_thread(move || leaders(&connection, topic))
        };
        let answers = futures::stream::iter(topics.to_vec()).map(ask).buffered(TOPICS_AT_ONCE);
        let answers = answers.map(|answer| {
            answer?.map_err(|error| {
                connection.serve();
                connector.unavailable("Kafka does not answer", error)
            })
        });
        let answers = answers.try_collect::<Vec<_>>().await;
        // A client that has worked until now may be asking a frozen broker. A new one finds another.
        let answers =
            answers.inspect_err(|_| drop(self.connection.take_if(|_| self.failing_since.is_none())))?;
        connector.callbacks.clear();

        let mut survey = Survey::default();
        let mut led = BTreeMap::<_, Vec<_>>::new();
        for Leaders { topic, refusal, partitions } in answers {
            for (number, leader) in partitions {
                led.entry(leader).or_default().push(Partition::new(&topic, number));
            }
            survey.refused_topics.extend(refusal.map(|code| (topic, code)));
        }
        self.silent.retain(|leader, _| led.contains_key(leader));
        let mut asked = Vec::new();
        for (leader, partitions) in led {
            if leader < 0 {
                survey
                    .extents
                    .extend(failed(&partitions, KafkaError::MetadataFetch(Code::LeaderNotAvailable)));
            } else if self.is_silent(leader, &connection, &partitions) {
                survey.extents.extend(failed(&partitions, TIMED_OUT));
            } else {
                asked.push((leader, ask_leader(&connection, partitions)));
            }
        }
        let mut has_failed = false;
        for (leader, answer) in asked {
            let extents = answer.await?;
            has_failed |= extents.iter().any(|(_, extent)| extent.is_err());
            if has_timed_out(&extents) {
                let partitions = extents.iter().map(|(partition, _)| partition.clone()).collect();
                self.silent.insert(leader, ask_leader(&connection, partitions));
            }
            survey.extents.extend(extents);
        }
        let is_failing = has_failed || !self.silent.is_empty();
        self.failing_since = is_failing.then(|| self.failing_since.unwrap_or_else(Instant::now));
        Ok(survey)
    }

    fn is_silent(&mut self, leader: i32, connection: &Arc<Connection>, partitions: &[Partition]) -> bool {
        let Some(asking) = self.silent.get_mut(&leader) else { return false };
        match asking.now_or_never() {
            None => {}
            Some(Ok(extents)) if !has_timed_out(&extents) => drop(self.silent.remove(&leader)),
            Some(_) => *asking = ask_leader(connection, partitions.to_vec()),
        }
        self.silent.contains_key(&leader)
    }

    /// The offset of the first message of this time or later, if there is one.
    pub(crate) async fn offset_at(
        &mut self,
        connector: &Connector,
        partition: Partition,
        time: SystemTime,
    ) -> Result<Option<i64>> {
        let connection = self.connect(connector).await?;
        let millis = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
        let time = Offset::Offset(millis.try_into().unwrap_or(i64::MAX));
        let what = format!("cannot find a time in the Kafka partition {partition}");
        let found =
            on_a_thread(move || offsets(&connection, &[partition], time, Instant::now() + REQUEST_TIMEOUT));
        let found = found.await?.map_err(|error| connector.unavailable(&what, error))?;
        Ok(found.into_iter().next().flatten())
    }
}

struct Leaders {
    topic: String,
    refusal: Option<Code>,
    /// Each partition's number and leader, which is -1 for none.
    partitions: Vec<(i32, i32)>,
}

fn leaders(connection: &Connection, topic: String) -> KafkaResult<Leaders> {
    let metadata = connection.fetch_metadata(Some(&topic), REQUEST_TIMEOUT)?;
    let partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
    let partitions = Vec::from_iter(partitions.map(|partition| (partition.id(), partition.leader())));
    let refusal = metadata.topics().iter().find_map(|topic| topic.error()).map(Code::from);
    let refusal = partitions.is_empty().then(|| refusal.unwrap_or(Code::LeaderNotAvailable));
    Ok(Leaders { topic, refusal, partitions })
}

fn ask_leader(connection: &Arc<Connection>, partitions: Vec<Partition>) -> Task<Extents> {
    let connection = Arc::clone(connection);
    on_a_thread(move || extents(&connection, &partitions, Instant::now() + LEADER_TIMEOUT))
}

/// The client fails a whole request for one partition's error, so a request that fails is halved.
fn extents(connection: &Connection, partitions: &[Partition], deadline: Instant) -> Extents {
    let ask = |which| offsets(connection, partitions, which, deadline);
    // The start is asked for first, so that it cannot be past the end.
    match ask(Offset::Beginning).and_then(|starts| Ok(starts.into_iter().zip(ask(Offset::End)?))) {
        Ok(bounds) => {
            let extent = |(start, end): (Option<i64>, Option<i64>)| {
                let extent = start.zip(end).map(|(start, end)| start..end);
                extent.ok_or(KafkaError::MetadataFetch(Code::OffsetNotAvailable))
            };
            partitions.iter().cloned().zip(bounds.map(extent)).collect()
        }
        Err(_) if Instant::now() >= deadline => failed(partitions, TIMED_OUT),
        Err(error) if partitions.len() == 1 => failed(partitions, error),
        Err(_) => {
            let halves = partitions.chunks(partitions.len().div_ceil(2));
            halves.flat_map(|half| extents(connection, half, deadline)).collect()
        }
    }
}

/// Each partition's offset at a time, or at its beginning or end.
fn offsets(
    connection: &Connection,
    partitions: &[Partition],
    at: Offset,
    deadline: Instant,
) -> KafkaResult<Vec<Option<i64>>> {
    // The client rounds a timeout down, and its failure must come after the deadline.
    let timeout =
        deadline.checked_duration_since(Instant::now()).ok_or(TIMED_OUT)? + Duration::from_millis(2);
    let found =
        connection.offsets_for_times(list(partitions.iter().map(|partition| (partition, at)))?, timeout)?;
    let offset = |one: &rdkafka::topic_partition_list::TopicPartitionListElem<'_>| {
        one.error().map(|()| one.offset().to_raw().filter(|&offset| offset >= 0))
    };
    found.elements().iter().map(offset).collect()
}

fn failed(partitions: &[Partition], error: KafkaError) -> Extents {
    partitions.iter().map(|partition| (partition.clone(), Err(error.clone()))).collect()
}

fn has_timed_out(extents: &Extents) -> bool {
    extents.iter().all(|(_, extent)| *extent == Err(TIMED_OUT))
}
