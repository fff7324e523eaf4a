//! What a source reports of the streams that hold its subjects.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use async_nats::jetstream;
use async_trait::async_trait;
use futures::future::{join_all, try_join_all};
use txoutbox_core::consumer::{Inheritance, Lookup, Offset, Stream, Streams, Subscription};
use txoutbox_core::{BoxError, Error, ErrorKind, Result};

use crate::discovery::{Discovery, stream_with_majority};
use crate::logs::{Log, Logs, created, extent};
use crate::reader::{Kind, Reader};
use crate::source::stream_error;
use crate::{NatsSource, durable, stored, wire};

/// A stream that holds some of the source's subjects.
struct Found {
    name: String,
    subjects: Vec<String>,
    stream: Result<jetstream::stream::Stream, BoxError>,
}

impl NatsSource {
    async fn find_streams(&mut self, subscription: &Subscription) -> Result<Vec<Found>, BoxError> {
        self.connect_or_fail().await?;
        let Self { context, names, subjects, nodes, .. } = self;
        let refreshes = subjects.iter_mut().map(|subject| subject.refresh(context, names, subscription));
        nodes.or_leave(try_join_all(refreshes).await)?;
        let mut wanted = BTreeMap::<String, Vec<String>>::new();
        for discovery in subjects.iter() {
            for stream in discovery.streams() {
                wanted.entry(stream.clone()).or_default().push(discovery.subject.clone());
            }
        }
        let mut found = join_all(wanted.keys().map(|name| stream_with_majority(context, name))).await;
        // While any stream answers, the fault is not the node's.
        if nodes.is_cluster()
            && found.iter().all(Result::is_err)
            && let Some(failure) = found.pop()
        {
            nodes.or_leave(failure)?;
        }
        Ok(wanted
            .into_iter()
            .zip(found)
            .map(|((name, subjects), stream)| Found { name, subjects, stream })
            .collect())
    }

    /// Keeps a stream's reader if it is still that stream, and makes one otherwise.
    async fn update_reader(
        &mut self,
        stream: jetstream::stream::Stream,
        subjects: &[String],
        subscription: &Subscription,
    ) -> Result<&Reader, BoxError> {
        let name = stream.cached_info().config.name.clone();
        if stream.cached_info().config.retention != jetstream::stream::RetentionPolicy::Limits {
            durable::inspect(&stream, subjects, subscription).await?;
        }
        let is_kept = |reader: &Reader| reader.stream_name() == name && reader.is_for(&stream, subjects);
        if let Some(place) = self.readers.iter().position(is_kept) {
            self.readers[place].stream = stream;
            return Ok(&self.readers[place]);
        }
        self.remove_readers(|stream| stream == name).await;
        let mut reader = Reader::new(stream, subjects.to_vec(), &self.names, subscription).await?;
        reader.must_be_verified = !reader.assigned_logs(&self.assigned).is_empty();
        self.readers.push(reader);
        Ok(&self.readers[self.readers.len() - 1])
    }

    async fn remove_readers(&mut self, is_gone: impl Fn(&str) -> bool) {
        while let Some(place) = self.readers.iter().position(|reader| is_gone(reader.stream_name())) {
            self.readers.remove(place).close(&self.context).await;
        }
    }

    /// `stream` is one of those that hold the subject.
    fn of_subject(&self, subject: &str, stream: Stream) -> Stream {
        if self.from_latest { stream.start_at_latest(self.names.of(subject)) } else { stream }
    }

    fn without_a_stream(&self, Discovery { subject, search_error, .. }: &Discovery) -> Stream {
        let message = format!("no JetStream stream has the subject {subject:?}; create one");
        let error = Error::new(ErrorKind::Unavailable, message);
        match search_error {
            None => Stream::missing(self.names.of(subject), error),
            Some(cause) => {
                let cause = format!("the search for a mirror or a sourced stream failed: {cause}");
                Stream::unreadable(self.names.of(subject), error.with_source(cause))
            }
        }
    }

    fn log(&self, name: &str) -> Result<(&Reader, &Logs, &Log)> {
        let found = self.readers.iter().find_map(|reader| {
            let Kind::Logs(logs) = &reader.kind else { return None };
            Some((reader, logs, logs.each.iter().find(|log| log.name == name)?))
        });
        found.ok_or_else(|| Error::new(ErrorKind::Unavailable, format!("{name:?} is no longer there")))
    }
}

/// A reader's streams, each with its subject. A failure comes after the stream itself, which is still to be tried.
fn report(reader: &Reader) -> Vec<(Option<String>, Stream)> {
    let mut streams = Vec::new();
    match &reader.kind {
        // It is named for each subject, since `latest` is chosen for each.
        Kind::Queue { name, .. } => {
            streams
                .extend(reader.subjects.iter().map(|subject| (Some(subject.clone()), Stream::queue(name))));
        }
        Kind::Logs(logs) => {
            let extent = extent(&reader.stream);
            for Log { name, subject, .. } in &logs.each {
                let log = Stream::log(name, extent.start.into()..extent.end.into());
                streams.push((
                    Some(subject.clone()),
                    log.in_group(reader.stream_name()).created(created(&reader.stream)),
                ));
            }
        }
    }
    if let Some(failure) = reader.failure() {
        let unreadable = |name| Stream::unreadable(name, stream_error(reader.stream_name(), failure.into()));
        streams.extend(reader.names().into_iter().map(|name| (None, unreadable(name))));
    }
    streams
}

#[async_trait]
impl Streams for NatsSource {
    async fn survey(&mut self, subscription: &Subscription) -> Result<Vec<Stream>> {
        self.check()?;
        let found = self.find_streams(subscription).await.map_err(|cause| self.error(cause))?;
        self.remove_readers(|stream| !found.iter().any(|found| found.name == stream)).await;

        let mut streams = Vec::new();
        for Found { name, subjects, stream } in found {
            let reported = match stream {
                Ok(stream) => self.update_reader(stream, &subjects, subscription).await.map(report),
                Err(cause) => Err(cause),
            };
            match reported {
                Ok(reported) => streams.extend(reported),
                Err(cause) => {
                    self.remove_readers(|stream| stream == name).await;
                    let error = stream_error(&name, cause);
                    for subject in subjects {
                        let error = Error::new(error.kind(), format!("{error:#}"));
                        let stream = Stream::unreadable(self.names.log(&name, &subject), error);
                        streams.push((Some(subject), stream));
                    }
                }
            }
        }
        for discovery in self.subjects.iter().filter(|discovery| discovery.streams().is_empty()) {
            streams.push((Some(discovery.subject.clone()), self.without_a_stream(discovery)));
        }
        let finish = |(subject, stream): (Option<String>, _)| match subject {
            Some(subject) => self.of_subject(&subject, stream),
            None => stream,
        };
        Ok(streams.into_iter().map(finish).collect())
    }

    async fn assign(&mut self, stream: &str, from: Option<&Offset>) -> Result<()> {
        match from {
            Some(from) => self.assigned.insert(stream.to_owned(), from.number),
            None => self.assigned.remove(stream),
        };
        for reader in self.readers.iter_mut().filter(|reader| reader.names().contains(&stream)) {
            reader.must_be_verified &= !reader.assigned_logs(&self.assigned).is_empty();
            reader.close(&self.context).await;
        }
        Ok(())
    }

    /// A message of another subject tells the stream from others just as well.
    async fn message_before(&mut self, stream: &str, offset: &Offset) -> Result<Lookup> {
        let (reader, logs, log) = self.log(stream)?;
        let Some(sequence) = offset.number.checked_sub(1).filter(|&sequence| sequence > 0) else {
            return Ok(Lookup::Removed);
        };
        let message = stored::at(&self.context, reader.stream_name(), sequence).await;
        let message = message.map_err(|cause| stream_error(reader.stream_name(), cause))?;
        Ok(message.map_or(Lookup::Removed, |message| Lookup::Found(logs.arrival(log, &message).into())))
    }

    /// Only newer servers can be asked by time, so it bisects.
    async fn offset_at(&mut self, stream: &str, time: SystemTime) -> Result<Offset> {
        let (reader, ..) = self.log(stream)?;
        let time = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let mut range = extent(&reader.stream);
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            let message = stored::next(&self.context, reader.stream_name(), ">", middle).await;
            match message.map_err(|cause| stream_error(reader.stream_name(), cause))? {
                Some(message) if message.time.unsigned_abs() < time => range.start = message.sequence + 1,
                _ => range.end = middle,
            }
        }
        Ok(range.start.into())
    }

    async fn inheritance(&mut self, stream: &str, subscription: &Subscription) -> Result<Inheritance> {
        let offsets = subscription.offsets().await?;
        let (reader, _, log) = self.log(stream)?;
        // The consumer may have read some of its messages under a wider or a narrower subject.
        let prefix = self.names.log(reader.stream_name(), "");
        let overlaps =
            |name: &str| name.strip_prefix(&prefix).is_some_and(|other| wire::overlap(other, &log.subject));
        let overlapping = offsets.into_iter().filter(|(name, _)| overlaps(name));
        let earliest = overlapping.map(|(_, offset)| offset).min_by_key(|offset| offset.number);
        Ok(match log.old_position {
            None => match earliest {
                Some(offset) if self.from_latest => Inheritance::Stored(offset),
                Some(_) => Inheritance::StoredElsewhere,
                None => Inheritance::None,
            },
            Some(old) if old.created == created(&reader.stream) => {
                Inheritance::Stored(old.sequence.saturating_add(1).into())
            }
            Some(_) => Inheritance::OfAnotherLog,
        })
    }
}
