//! Gives each new log its first position.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Offset;
use super::calls::call;
use super::check::Check;
use super::facts::Kind;
use super::resume::Log;
use super::{Inheritance, Stream, Streams, Subscription};
use crate::{Error, Result};

/// A topic's row says that `latest` is being chosen for it, as some of its streams have not answered yet, or has been.
const CHOOSING: &str = "choosing";
const CHOSEN: &str = "chosen";
const STREAMS_NAMED: usize = 20;

/// Any process does this, and not only a stream's reader, so that `latest` is chosen at once. It returns the errors
/// of single streams.
pub(super) async fn store(
    subscription: &Subscription,
    streams: &mut dyn Streams,
    survey: &[Stream],
    check: &mut Check,
) -> Vec<Error> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    survey.iter().for_each(|stream| topics.entry(stream.latest_of.as_deref()).or_default().push(stream));
    let mut troubles = Vec::new();
    for (latest_of, topic) in topics {
        troubles.extend(store_of_topic(subscription, streams, latest_of, &topic, check).await.err());
    }
    troubles
}

/// `topic` has the streams of one topic that begins at `latest`, or else all that begin at their starts.
async fn store_of_topic(
    subscription: &Subscription,
    streams: &mut dyn Streams,
    latest_of: Option<&str>,
    topic: &[&Stream],
    check: &mut Check,
) -> Result<()> {
    let mut new = Vec::new();
    let mut was_read = false;
    for stream in topic {
        was_read |= check.has(&stream.name);
        if let Kind::Log(extent) = &stream.kind
            && !check.has(&stream.name)
        {
            let inheritance = streams.inheritance(&stream.name, subscription).await?;
            was_read |= matches!(inheritance, Inheritance::Stored(_) | Inheritance::Committed(_));
            new.push((stream, extent, inheritance));
        }
    }

    let row = latest_of.map(|topic| format!("latest/{topic}"));
    let mut is_choosing = false;
    if let Some(row) = &row {
        if !check.has(row) && !check.write(row, if was_read { CHOSEN } else { CHOOSING }.to_owned()).await? {
            // Another process was quicker, and the next check sees what it has stored.
            return Ok(());
        }
        is_choosing = check.get(row).is_some_and(|state| state == CHOOSING);
    }
    let has_history = |(_, extent, _): &(_, &Range<Offset>, _)| extent.start.number < extent.end.number;
    if !was_read && row.is_none() && new.iter().any(has_history) {
        announce_history(subscription, &Vec::from_iter(new.iter().map(|(stream, ..)| &*stream.name))).await?;
    }
    let mut outcome = Ok(());
    for (Stream { name, created, .. }, extent, inheritance) in new {
        let at_latest = is_choosing || row.is_some() && inheritance != Inheritance::None;
        let mut log =
            Log { streams, received: &*subscription.received, name, extent, created: created.as_deref() };
        match log.first_position(inheritance, at_latest).await {
            Ok(position) => drop(check.write(name, position.encode()).await?),
            Err(error) => outcome = Err(error),
        }
    }
    let has_answered =
        |stream: &&Stream| matches!(stream.kind, Kind::Missing(_) | Kind::Queue) || check.has(&stream.name);
    if let Some(row) = row.filter(|_| is_choosing && topic.iter().all(has_answered)) {
        check.write(&row, CHOSEN.to_owned()).await?;
    }
    outcome
}

/// A consumer that is only renamed would apply all of it a second time.
async fn announce_history(subscription: &Subscription, streams: &[&str]) -> Result<()> {
    let received = &subscription.received;
    let streams = &streams[..streams.len().min(STREAMS_NAMED)];
    let others = call(received.other_readers(streams)).await?;
    if others.is_empty() || call(received.history()).await?.has_had_events {
        tracing::info!(?streams, "these streams are new to this consumer, so it reads their history");
    } else {
        tracing::warn!(
            ?streams,
            ?others,
            "this name is new, and is about to apply the history of streams that other consumers here have read; if it only \
             replaces one of them, stop it, run `outbox consumer remove` on it, and use `outbox consumer rename` or `formerly`"
        );
    }
    Ok(())
}
