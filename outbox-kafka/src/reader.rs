//! Reads the partitions that a source is assigned.
//!
//! The client's errors do not say which partition they are about, and its positions outlast an assignment. So a
//! connection only ever gains partitions. Anything else ends it, and the consumer verifies and assigns each again.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Message, Offset};
use tokio::task::JoinHandle;
use txoutbox_core::Result;
use txoutbox_core::consumer::Batch;

use crate::connection::{Connection, Connector, is_about_the_connection, on_a_thread, stopped};
use crate::partition::{Partition, list};
use crate::{config, wire};

/// How long `receive` waits for a message, and how often it asks which transaction markers the client has passed.
const IDLE: Duration = Duration::from_millis(250);

/// How far a partition has been read.
pub(crate) struct Cursor {
    pub stream: String,
    pub next: i64,
}

#[derive(Default)]
pub(crate) struct Reader {
    /// The assigned partitions, and their streams' names.
    streams: BTreeMap<Partition, String>,
    /// The partitions that the connection does not have yet.
    added: BTreeMap<Partition, Cursor>,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Unconnected,
    Idle(Box<Session>),
    /// It polls the next batch while the last is stored.
    Polling(JoinHandle<Result<(Box<Session>, Polled)>>),
    /// The next batch interrupts every partition.
    Ended,
}

#[derive(Default)]
pub(crate) struct Polled {
    pub batch: Batch,
    /// Where the batch ends, in each partition that has moved.
    pub ends: Vec<(Partition, i64)>,
    /// The partitions of which one cannot be read, after an error.
    pub suspects: Vec<Partition>,
    is_last: bool,
    has_failed: bool,
}

impl Reader {
    pub(crate) fn has(&self, partition: &Partition) -> bool {
        self.streams.contains_key(partition)
    }

    pub(crate) fn assign(&mut self, partition: Partition, cursor: Cursor) {
        self.unassign(&partition);
        self.streams.insert(partition.clone(), cursor.stream.clone());
        self.added.insert(partition, cursor);
    }

    pub(crate) fn unassign(&mut self, partition: &Partition) {
        if self.streams.remove(partition).is_some() && self.added.remove(partition).is_none() {
            self.state = State::Ended;
        }
        if self.streams.is_empty() {
            self.state = State::Unconnected;
        }
    }

    /// Ends the connection. The future waits until what it has fetched is freed.
    pub(crate) fn disconnect(&mut self) -> impl Future<Output = ()> + use<> {
        let next = if matches!(self.state, State::Unconnected) { State::Unconnected } else { State::Ended };
        let state = std::mem::replace(&mut self.state, next);
        async {
            let session = match state {
                State::Idle(session) => session,
                State::Polling(polling) => match polling.await {
                    Ok(Ok((session, _))) => session,
                    _ => return,
                },
                State::Unconnected | State::Ended => return,
            };
            drop(on_a_thread(move || drop(session)).await);
        }
    }

    pub(crate) async fn receive(&mut self, connector: &Connector, room: usize) -> Result<Polled> {
        let mut polled = self.poll(connector, room).await?;
        if polled.is_last {
            for (partition, stream) in std::mem::take(self).streams {
                polled.batch.interrupt(&stream);
                polled.suspects.extend(polled.has_failed.then_some(partition));
            }
        } else if polled.batch.is_full() {
            self.start_polling(connector, room.saturating_sub(polled.batch.arrivals().len()));
        }
        Ok(polled)
    }

    async fn poll(&mut self, connector: &Connector, room: usize) -> Result<Polled> {
        self.start_polling(connector, room);
        let State::Polling(polling) = &mut self.state else {
            return Ok(Polled { is_last: true, ..Polled::default() });
        };
        let outcome = polling.await;
        self.state = State::Ended;
        let (session, polled) = outcome.map_err(stopped)??;
        self.state = State::Idle(session);
        Ok(polled)
    }

    fn start_polling(&mut self, connector: &Connector, room: usize) {
        let session = match std::mem::take(&mut self.state) {
            State::Unconnected => Err(connector.clone()),
            State::Idle(session) => Ok(session),
            other => return self.state = other,
        };
        let added = std::mem::take(&mut self.added);
        self.state = State::Polling(tokio::task::spawn_blocking(move || {
            let mut session = session.or_else(|connector| Session::open(&connector))?;
            session.add(added).map_err(stopped)?;
            let polled = session.poll(room);
            Ok((session, polled))
        }));
    }
}

/// One connection, and how far it has read. Its methods block.
struct Session {
    connection: Connection,
    cursors: Cursors,
    asked_for_positions: Instant,
}

/// By topic and partition, so that finding a message's allocates nothing.
#[derive(Default)]
struct Cursors(HashMap<String, HashMap<i32, Moving>>);

struct Moving {
    cursor: Cursor,
    has_moved: bool,
}

impl Session {
    fn open(connector: &Connector) -> Result<Box<Self>> {
        let connection = connector.open(config::watch_for_changes)?;
        Ok(Box::new(Self { connection, cursors: Cursors::default(), asked_for_positions: Instant::now() }))
    }

    fn add(&mut self, added: BTreeMap<Partition, Cursor>) -> KafkaResult<()> {
        if !added.is_empty() {
            let offsets = added.iter().map(|(partition, cursor)| (partition, Offset::Offset(cursor.next)));
            self.connection.incremental_assign(&list(offsets)?)?;
        }
        for (Partition { topic, number }, cursor) in added {
            self.cursors.0.entry(topic).or_default().insert(number, Moving { cursor, has_moved: false });
        }
        Ok(())
    }

    /// Waits a little for a message, and then takes what the client has.
    fn poll(&mut self, room: usize) -> Polled {
        let mut polled = Polled { batch: Batch::with_room(room), ..Polled::default() };
        let mut next = self.connection.poll(IDLE);
        loop {
            polled.is_last = self.connection.is_disturbed();
            match next {
                _ if polled.is_last => break,
                None => break,
                Some(Ok(message)) => self.cursors.push(&message, &mut polled.batch),
                Some(Err(KafkaError::PartitionEOF(_))) => {}
                Some(Err(error)) if is_about_the_connection(&error) => {}
                Some(Err(error)) => {
                    polled.is_last = true;
                    // The consumer's next survey explains an offset that is out of range.
                    polled.has_failed = error.rdkafka_error_code() != Some(Code::AutoOffsetReset);
                    break;
                }
            }
            if polled.batch.is_full() {
                break;
            }
            next = self.connection.poll_now();
        }
        if !polled.is_last && self.asked_for_positions.elapsed() >= IDLE {
            self.asked_for_positions = Instant::now();
            for position in self.connection.position().iter().flat_map(|positions| positions.elements()) {
                if let Offset::Offset(offset) = position.offset() {
                    self.cursors.pass(position.topic(), position.partition(), offset, &mut polled.batch);
                }
            }
        }
        polled.ends = self.cursors.take_ends();
        polled
    }
}

impl Cursors {
    /// The broker refuses a fetch of what retention has dropped. So whatever the client passes over is a transaction's
    /// marker, was aborted, or was compacted.
    fn pass(&mut self, topic: &str, partition: i32, offset: i64, batch: &mut Batch) -> Option<&mut Moving> {
        let moving = self.0.get_mut(topic)?.get_mut(&partition)?;
        if moving.cursor.next < offset {
            batch.pass(&moving.cursor.stream, offset.unsigned_abs());
            moving.cursor.next = offset;
            moving.has_moved = true;
        }
        Some(moving)
    }

    fn push(&mut self, message: &impl Message, batch: &mut Batch) {
        let Some(moving) = self.pass(message.topic(), message.partition(), message.offset(), batch) else {
            return;
        };
        moving.cursor.next = message.offset() + 1;
        moving.has_moved = true;
        batch.push_at(&moving.cursor.stream, moving.cursor.next.unsigned_abs(), wire::arrival(message));
    }

    fn take_ends(&mut self) -> Vec<(Partition, i64)> {
        let mut ends = Vec::new();
        for (topic, partitions) in &mut self.0 {
            for (&number, moving) in partitions {
                if std::mem::take(&mut moving.has_moved) {
                    ends.push((Partition::new(topic, number), moving.cursor.next));
                }
            }
        }
        ends
    }
}
