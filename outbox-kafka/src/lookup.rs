//! Fetches single messages, apart from the reading.

use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, Message, Offset};
use txoutbox_core::consumer::Arrival;
use txoutbox_core::{Error, ErrorKind, Result};

use crate::connection::{Connection, Connector, is_about_the_connection, on_a_thread};
use crate::partition::{Partition, list};
use crate::reader::Reader;
use crate::{config, wire};

/// This includes connecting, and fetching a batch over a slow link.
const TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// The reader may hold the same batch, so a larger one is not unpacked beside it.
const LARGEST_BESIDE_THE_READER: u64 = 12 << 20;

/// What a partition has at an offset.
pub(crate) enum Record {
    /// It may be one of an aborted transaction, which tells one log from another just as well.
    Message(Box<Arrival>),
    /// The end of a transaction.
    Marker,
    Nothing,
    /// A batch that is too large to look into while the partition is being read.
    Unopened,
}

#[derive(Default)]
pub(crate) struct Lookups {
    pub connection: Option<Connection>,
}

impl Lookups {
    /// Runs the client's callbacks. It must be done every few seconds.
    pub(crate) fn serve(&mut self) {
        self.connection.take_if(|connection| {
            connection.serve();
            connection.is_disturbed()
        });
    }

    /// A batch that cannot be unpacked is an error of kind `InvalidInput`.
    pub(crate) async fn record_at(
        &mut self,
        connector: &Connector,
        reader: &mut Reader,
        partition: &Partition,
        offset: i64,
    ) -> Result<Record> {
        self.serve();
        let was_connected = self.connection.is_some();
        let mut outcome = self.fetch(connector, partition, offset, LARGEST_BESIDE_THE_READER).await?;
        if was_connected && outcome.as_ref().is_err_and(|error| *error == KafkaError::Canceled) {
            outcome = self.fetch(connector, partition, offset, LARGEST_BESIDE_THE_READER).await?;
        }
        if outcome.as_ref().is_err_and(is_about_the_batch) {
            if reader.has(partition) {
                return Ok(Record::Unopened);
            }
            reader.disconnect().await;
            outcome = self.fetch(connector, partition, offset, u64::MAX).await?;
        }
        outcome.map_err(|error| {
            let what = format!("cannot read the Kafka partition {partition} at offset {offset}");
            if !is_about_the_batch(&error) {
                return connector.unavailable(&what, error);
            }
            let limit = config::largest_batch(&connector.config);
            Error::new(ErrorKind::InvalidInput, format!(
                "{what}: the batch there is damaged, or too large to unpack within receive.message.max.bytes={limit}; \
                 set that to three times what the batch holds, or delete the partition's records up to the batch's end"
            ))
            .with_source(error)
        })
    }

    /// The connection is kept only if it has the usual limit, and no error of this lookup can reach the next.
    async fn fetch(
        &mut self,
        connector: &Connector,
        partition: &Partition,
        offset: i64,
        largest_batch: u64,
    ) -> Result<KafkaResult<Record>> {
        let has_the_usual_limit = largest_batch == LARGEST_BESIDE_THE_READER;
        let connection = self.connection.take().filter(|_| has_the_usual_limit);
        let connector = connector.clone();
        let partition = partition.clone();
        let fetching = on_a_thread(move || {
            let connection = match connection {
                Some(connection) => connection,
                None => connector.open(|config| adapt(config, largest_batch))?,
            };
            let outcome = fetch(&connection, &partition, offset);
            let is_kept = connection.unassign().is_ok()
                && outcome.as_ref().err().is_none_or(is_about_the_batch)
                && has_the_usual_limit;
            // This frees the rest of the batch.
            connection.serve();
            Ok::<_, Error>((is_kept.then_some(connection), outcome))
        });
        let (connection, outcome) = fetching.await??;
        self.connection = connection;
        Ok(outcome)
    }
}

/// Makes the client fetch one batch at a time, and at once.
fn adapt(config: &mut ClientConfig, largest_batch: u64) {
    config::watch_for_changes(config);
    let largest_batch = config::largest_batch(config).min(largest_batch);
    config
        .remove("fetch.message.max.bytes")
        .set("max.partition.fetch.bytes", "1")
        .set("fetch.max.bytes", config::SMALLEST_FETCH)
        .set("receive.message.max.bytes", largest_batch.to_string())
        .set("queued.min.messages", "1")
        .set("fetch.wait.max.ms", "0")
        .set("fetch.queue.backoff.ms", "5")
        .set("fetch.error.backoff.ms", "50")
        .set("enable.partition.eof", "true")
        .set("isolation.level", "read_uncommitted");
}

fn is_about_the_batch(error: &KafkaError) -> bool {
    matches!(error.rdkafka_error_code(), Some(Code::BadCompression | Code::BadMessage | Code::NotImplemented))
}

/// It fails with `Canceled` if the connection was disturbed.
fn fetch(connection: &Connection, partition: &Partition, offset: i64) -> KafkaResult<Record> {
    let deadline = Instant::now() + TIMEOUT;
    connection.assign(&list([(partition, Offset::Offset(offset))])?)?;
    // The client yields no marker, but its position passes one. At first that position may be the last lookup's.
    let mut was_elsewhere = false;
    let mut is_a_marker = false;
    while Instant::now() < deadline {
        let position = connection.position()?.elements().first().map(|one| one.offset());
        let is_just_past = position == Some(Offset::Offset(offset + 1));
        is_a_marker |= was_elsewhere && is_just_past;
        was_elsewhere |= !is_just_past;
        let polled = connection.poll_now();
        if connection.is_disturbed() && !matches!(&polled, Some(Err(error)) if is_about_the_batch(error)) {
            return Err(KafkaError::Canceled);
        }
        match polled {
            Some(Ok(message)) if message.offset() == offset => {
                return Ok(Record::Message(wire::arrival(&message).into()));
            }
            Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) if is_a_marker => return Ok(Record::Marker),
            Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) => return Ok(Record::Nothing),
            Some(Err(KafkaError::MessageConsumption(Code::AutoOffsetReset))) => {
                return Ok(Record::Nothing);
            }
            Some(Err(error)) if !is_about_the_connection(&error) => return Err(error),
            _ => std::thread::sleep(POLL_INTERVAL),
        }
    }
    Err(KafkaError::MessageConsumption(Code::OperationTimedOut))
}
