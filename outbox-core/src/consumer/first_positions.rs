//! Gives each new log its first position.

use std::collections::HashSet;

use super::check::Check;
use super::resume::Log;
use super::streams::Kind;
use super::{Inheritance, Stream, Streams, Subscription};
use crate::{Error, Result};

/// Any process does this, and not only a stream's reader, so that `latest` is chosen at once. It returns the errors
/// of single streams.
pub(super) async fn store(
    subscription: &Subscription,
    streams: &mut dyn Streams,
    survey: &[Stream],
    check: &mut Check,
) -> Result<Vec<Error>> {
    let mut troubles = Vec::new();
    let mut new = Vec::new();
    // Of the topics that are to begin at their ends: those that have begun, and those that cannot be told yet.
    let mut begun = HashSet::new();
    let mut undecided = HashSet::new();
    for stream in survey {
        let topic = stream.latest_of.as_deref();
        if check.has(&stream.name) || topic.is_some_and(|topic| check.has(&begun_name(topic))) {
            begun.insert(topic);
        }
        match &stream.kind {
            Kind::Log(extent) if !check.has(&stream.name) => {
                let inheritance = streams.inheritance(&stream.name, subscription).await?;
                if matches!(inheritance, Inheritance::Stored(_) | Inheritance::Committed(_)) {
                    begun.insert(topic);
                }
                new.push((stream, extent, inheritance));
            }
            Kind::Unreadable(_) => drop(undecided.insert(topic)),
            _ => {}
        }
    }
    for (stream, extent, inheritance) in new {
        let topic = stream.latest_of.as_deref();
        let at_latest = topic.is_some() && (inheritance != Inheritance::None || !begun.contains(&topic));
        let mut log = Log { streams, received: &*subscription.received, name: &stream.name, extent };
        match log.first_position(inheritance, at_latest).await {
            Ok(position) => drop(check.write(&stream.name, position.encode()).await?),
            Err(error) => {
                undecided.insert(topic);
                troubles.push(error);
            }
        }
    }
    for topic in survey.iter().filter_map(|stream| stream.latest_of.as_deref()) {
        if !undecided.contains(&Some(topic)) && !check.has(&begun_name(topic)) {
            check.write(&begun_name(topic), "chosen".to_owned()).await?;
        }
    }
    Ok(troubles)
}

/// The row that says that `latest` has been chosen for a topic.
fn begun_name(topic: &str) -> String {
    format!("latest/{topic}")
}
