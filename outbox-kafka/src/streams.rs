//! What a source tells the consumer of its partitions.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures::future::join;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use tokio::time::Instant;
use txoutbox_core::consumer::{Inheritance, Lookup, Offset, Stream, Streams, Subscription};
use txoutbox_core::{Error, ErrorKind, Result};

use crate::group::Commits;
use crate::lookup::Record;
use crate::partition::Partition;
use crate::reader::Cursor;
use crate::source::Obstacle;
use crate::{KafkaSource, wire};

/// A batch that cannot be unpacked is tried again after this long. Each try interrupts the other partitions.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

#[async_trait]
impl Streams for KafkaSource {
    async fn survey(&mut self, subscription: &Subscription) -> Result<Vec<Stream>> {
        if self.topics.is_empty() || !self.topics.iter().all(|topic| wire::is_topic(topic)) {
            let message = "name a Kafka topic, of 1 to 249 letters, digits, '.', '_' and '-'";
            return Err(Error::new(ErrorKind::Config, message));
        }
        if self.connector.config.get("group.id").is_none() {
            self.connector.config.set("group.id", subscription.consumer());
        }
        self.lookups.serve();
        self.commits = None;
        let (survey, watermarks) = join(
            self.surveyor.survey(&self.connector, &self.topics),
            self.watermarks.survey(&self.connector, &self.topics, subscription),
        )
        .await;
        self.survey = survey?;
        let connection = self.surveyor.connect(&self.connector).await?;
        self.group.enter(&self.connector, &connection, self.partitions(), subscription).await?;

        let topics =
            self.survey.refused_topics.iter().map(|(topic, code)| (topic, self.topic_stream(topic, *code)));
        let partitions = self.survey.extents.iter().map(|(partition, extent)| {
            let watermark = watermarks.extent(partition).map(|extent| extent.end.unsigned_abs());
            (&partition.topic, self.stream(partition, extent).written_up_to(watermark))
        });
        let start = |(topic, stream): (_, Stream)| match self.from_latest {
            true => stream.start_at_latest(self.name(topic)),
            false => stream,
        };
        Ok(topics.chain(partitions).map(start).collect())
    }

    async fn assign(&mut self, stream: &str, from: Option<&Offset>) -> Result<()> {
        let partition = partition(stream)?;
        self.reader.unassign(&partition);
        self.group.forget(&partition);
        let Some(next) = from.map(number) else { return Ok(()) };
        if self.suspects.contains(&partition) {
            self.try_reading(&partition, next).await?;
        }
        self.group.note_stored([(partition.clone(), next)]);
        self.reader.assign(partition, Cursor { stream: stream.to_owned(), next });
        Ok(())
    }

    async fn message_before(&mut self, stream: &str, offset: &Offset) -> Result<Lookup> {
        let partition = partition(stream)?;
        let offset = number(offset) - 1;
        if offset < self.survey.extent(&partition).map_or(0, |extent| extent.start) {
            return Ok(Lookup::Removed);
        }
        Ok(match self.record_at(&partition, offset).await? {
            Record::Message(arrival) => Lookup::Found(arrival),
            Record::Marker => Lookup::NeverThere,
            Record::Nothing => Lookup::Removed,
            // This refutes nothing. The reader watches for a change of log, and the next assignment does look.
            Record::Unopened => Lookup::Removed,
        })
    }

    async fn offset_at(&mut self, stream: &str, time: SystemTime) -> Result<Offset> {
        let partition = partition(stream)?;
        let end = self.survey.extent(&partition).map(|extent| extent.end);
        let offset = self.surveyor.offset_at(&self.connector, partition, time).await?.or(end);
        let unknown = || Error::new(ErrorKind::Unavailable, format!("cannot tell where {stream:?} ends"));
        Ok(offset.ok_or_else(unknown)?.unsigned_abs().into())
    }

    async fn inheritance(&mut self, stream: &str, _: &Subscription) -> Result<Inheritance> {
        let commits = match self.commits.take() {
            Some(commits) => commits,
            None => {
                let connection = self.surveyor.connect(&self.connector).await?;
                let commits = Commits::fetch(connection, self.partitions()).await?;
                commits.map_err(|error| {
                    self.connector.unavailable("cannot read the Kafka group's offsets", error)
                })?
            }
        };
        Ok(self.commits.insert(commits).inheritance(&partition(stream)?))
    }
}

impl KafkaSource {
    fn name(&self, rest: impl std::fmt::Display) -> String {
        match &self.server {
            Some(server) => format!("kafka@{server}/{rest}"),
            None => format!("kafka/{rest}"),
        }
    }

    fn partitions(&self) -> Vec<Partition> {
        self.survey.extents.keys().cloned().collect()
    }

    fn topic_stream(&self, topic: &str, refusal: Code) -> Stream {
        let message = format!("cannot read the Kafka topic {topic:?}; create it, or check the rights");
        let error =
            Error::new(ErrorKind::Unavailable, message).with_source(KafkaError::MetadataFetch(refusal));
        match refusal {
            Code::UnknownTopicOrPartition => Stream::missing(self.name(topic), error),
            _ => Stream::unreadable(self.name(topic), error),
        }
    }

    fn stream(&self, partition: &Partition, extent: &KafkaResult<Range<i64>>) -> Stream {
        let name = self.name(partition);
        match (extent, self.obstacles.get(partition)) {
            (Err(error), _) => {
                let message = format!("the Kafka partition {partition} is unavailable");
                Stream::unreadable(
                    name,
                    Error::new(ErrorKind::Unavailable, message).with_source(error.clone()),
                )
            }
            (Ok(extent), Some(obstacle))
                if extent.contains(&obstacle.offset) && obstacle.found_at.elapsed() < RETRY_INTERVAL =>
            {
                Stream::unreadable(name, Error::new(ErrorKind::InvalidInput, obstacle.cause.clone()))
            }
            (Ok(extent), _) => {
                Stream::log(name, extent.start.unsigned_abs().into()..extent.end.unsigned_abs().into())
            }
        }
    }

    async fn record_at(&mut self, partition: &Partition, offset: i64) -> Result<Record> {
        let record = self.lookups.record_at(&self.connector, &mut self.reader, partition, offset).await;
        if let Some(error) = record.as_ref().err().filter(|error| error.kind() == ErrorKind::InvalidInput) {
            let obstacle = Obstacle { offset, cause: format!("{error:#}"), found_at: Instant::now() };
            self.obstacles.insert(partition.clone(), obstacle);
        }
        record
    }

    /// Finds out whether the reader's last error was this partition's.
    async fn try_reading(&mut self, partition: &Partition, offset: i64) -> Result<()> {
        self.record_at(partition, offset).await?;
        self.suspects.remove(partition);
        self.obstacles.remove(partition);
        Ok(())
    }
}

fn partition(stream: &str) -> Result<Partition> {
    Partition::of_stream(stream)
        .ok_or_else(|| Error::new(ErrorKind::InvalidInput, format!("{stream:?} is no Kafka partition")))
}

fn number(offset: &Offset) -> i64 {
    offset.number.try_into().unwrap_or(i64::MAX)
}
