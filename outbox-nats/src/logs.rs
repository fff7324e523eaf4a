//! The subjects of a limits stream, each of which is a log.
//!
//! JetStream hands later messages to the next pull while earlier ones await redelivery. So nothing is acknowledged: the
//! positions are stored with the rows, and one throwaway consumer reads all the subjects from there, in the stream's order.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use async_nats::jetstream::Context;
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, PullConsumer, pull};
use async_nats::jetstream::stream::Stream;
use tokio::time::Instant;
use txoutbox_core::BoxError;
use txoutbox_core::consumer::{Arrival, Batch, Subscription};

use crate::discovery::{origin, stream_with_majority};
use crate::names::{Names, OldPosition};
use crate::stored;
use crate::wire::{self, StoredMessage};

/// How much of one stream is fetched singly at a time.
const FETCH_MESSAGES: usize = 1000;
const FETCH_BYTES: usize = 2 << 20;
const FETCH_TIME: Duration = Duration::from_millis(500);
/// How long the server keeps a throwaway consumer that nobody pulls from.
const INACTIVE: Duration = Duration::from_secs(60);

/// The next sequence number of each assigned log, by its name. An assigned queue is there too.
pub(crate) type Assignments = HashMap<String, u64>;

pub(crate) struct Log {
    pub name: String,
    pub subject: String,
    pub old_position: Option<OldPosition>,
}

pub(crate) struct Logs {
    pub each: Vec<Log>,
    stream: String,
    origin: String,
    created: i128,
}

/// The sequence numbers that a stream has. An empty one that never had any begins at 0.
pub(crate) fn extent(stream: &Stream) -> Range<u64> {
    let state = &stream.cached_info().state;
    state.first_sequence.max(1)..state.last_sequence + 1
}

pub(crate) fn created(stream: &Stream) -> i128 {
    stream.cached_info().created.unix_timestamp_nanos()
}

impl Logs {
    pub(crate) async fn new(
        found: &Stream,
        subjects: &[String],
        names: &Names,
        subscription: &Subscription,
    ) -> Result<Self, BoxError> {
        let stream = found.cached_info().config.name.clone();
        let origin = origin(found);
        let mut each = Vec::new();
        for subject in subjects {
            let old_position = OldPosition::of(&origin, subject, subscription).await?;
            each.push(Log { name: names.log(&origin, subject), subject: subject.clone(), old_position });
        }
        Ok(Self { each, stream, origin, created: created(found) })
    }

    /// A log that an earlier release has read keeps that release's ids, which its markers have.
    pub(crate) fn arrival(&self, log: &Log, message: &StoredMessage) -> Arrival {
        message
            .arrival(&self.origin, log.old_position.map(|old| old.created).filter(|&it| it == self.created))
    }

    fn next_numbers(&self, assigned: &Assignments) -> impl Iterator<Item = u64> {
        self.each.iter().filter_map(|log| assigned.get(&log.name).copied())
    }

    /// Every subject is read up to here.
    pub(crate) fn next(&self, assigned: &Assignments) -> u64 {
        self.next_numbers(assigned).min().unwrap_or(1)
    }

    pub(crate) fn are_level(&self, assigned: &Assignments) -> bool {
        self.next_numbers(assigned).max() == Some(self.next(assigned))
    }

    pub(crate) async fn consumer(
        &self,
        stream: &Stream,
        filter: pull::Config,
        assigned: &Assignments,
    ) -> Result<PullConsumer, BoxError> {
        let limits = stream.cached_info().config.consumer_limits.as_ref();
        let longest = limits.map(|limits| limits.inactive_threshold).filter(|limit| !limit.is_zero());
        let config = pull::Config {
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: self.next(assigned) },
            ack_policy: AckPolicy::None,
            // Left out, it would be the stream's limit.
            max_ack_pending: -1,
            inactive_threshold: longest.map_or(INACTIVE, |longest| longest.min(INACTIVE)),
            memory_storage: true,
            num_replicas: 1,
            ..filter
        };
        Ok(stream.create_consumer(config).await?)
    }

    /// The stream as it is now. It fails if that is not the one whose logs were verified.
    pub(crate) async fn look(&self, context: &Context) -> Result<Stream, BoxError> {
        let stream = stream_with_majority(context, &self.stream).await?;
        if created(&stream) != self.created {
            return Err("the stream was restored or made anew".into());
        }
        Ok(stream)
    }

    /// Adds the stream's next messages of these subjects. It returns `false` if retention has overtaken the reading,
    /// which the consumer then has to look into.
    pub(crate) async fn add(
        &self,
        context: &Context,
        messages: &[StoredMessage],
        assigned: &mut Assignments,
        batch: &mut Batch,
    ) -> Result<bool, BoxError> {
        let Some(last) = messages.last() else { return Ok(true) };
        let mut numbered = messages.iter().zip(self.next(assigned)..);
        // What is missing between them was another subject's, if the stream still reaches back to it.
        let is_whole = match numbered.find(|(message, number)| message.sequence > *number) {
            Some((_, hole)) => extent(&self.look(context).await?).start <= hole,
            None => true,
        };
        for message in messages {
            let log = self.each.iter().find(|log| wire::matches(&log.subject, &message.parts.subject));
            // The server's filter decides, since its API changes a subject that is not UTF-8.
            let Some(log) = log.or(self.each.first()) else { continue };
            let Some(next) = assigned.get_mut(&log.name).filter(|next| **next <= message.sequence) else {
                continue;
            };
            if is_whole {
                batch.pass(&log.name, message.sequence);
            }
            *next = message.sequence + 1;
            batch.push_at(&log.name, *next, self.arrival(log, message));
        }
        for log in self.each.iter().filter(|_| is_whole) {
            pass(log, last.sequence + 1, assigned, batch);
        }
        Ok(is_whole)
    }

    /// Moves each log on to its next message, or else to `end`, so that other subjects' retention does not overtake it.
    ///
    /// It asks the stream. A consumer's count of pending messages lags behind, and could make it pass one.
    pub(crate) async fn pass_other_subjects(
        &self,
        context: &Context,
        end: u64,
        assigned: &mut Assignments,
        batch: &mut Batch,
    ) -> Result<(), BoxError> {
        let mut stretches = Vec::new();
        for log in &self.each {
            let Some(&next) = assigned.get(&log.name).filter(|&&next| next < end) else { continue };
            let head = stored::next(context, &self.stream, &log.subject, next).await?;
            stretches.push((log, next..head.map_or(end, |head| head.sequence.min(end))));
        }
        if stretches.iter().any(|(_, stretch)| !stretch.is_empty()) {
            let start = extent(&self.look(context).await?).start;
            for (log, stretch) in stretches.into_iter().filter(|(_, stretch)| start <= stretch.start) {
                pass(log, stretch.end, assigned, batch);
            }
        }
        Ok(())
    }

    /// The next messages before `end`, [without having them delivered](stored).
    pub(crate) async fn fetch(
        &self,
        context: &Context,
        end: u64,
        assigned: &Assignments,
    ) -> Result<Vec<StoredMessage>, BoxError> {
        // The next message of each subject. One from `end` on could pass another subject's that came meanwhile.
        let mut heads = Vec::new();
        for Log { subject, .. } in &self.each {
            let head = stored::next(context, &self.stream, subject, self.next(assigned)).await?;
            heads.extend(head.map(|head| (subject, head)));
        }
        let began = Instant::now();
        let mut messages = Vec::new();
        let mut bytes = 0;
        while messages.len() < FETCH_MESSAGES && bytes < FETCH_BYTES {
            heads.sort_unstable_by_key(|(_, head)| Reverse(head.sequence));
            let Some((subject, head)) = heads.pop_if(|(_, head)| head.sequence < end) else { break };
            let next = stored::next(context, &self.stream, subject, head.sequence + 1).await?;
            heads.extend(next.map(|next| (subject, next)));
            bytes += head.parts.size();
            messages.push(head);
            if began.elapsed() >= FETCH_TIME {
                break;
            }
        }
        Ok(messages)
    }
}

fn pass(log: &Log, to: u64, assigned: &mut Assignments, batch: &mut Batch) {
    if let Some(next) = assigned.get_mut(&log.name).filter(|next| **next < to) {
        *next = to;
        batch.pass(&log.name, to);
    }
}
