//! The durable consumer for a stream that deletes acknowledged messages.
//!
//! To create a durable that exists is to update it, and an interest stream then deletes what the new filter leaves
//! out. So an existing one is used as it is, or refused. Only one that we made is changed, and only to add subjects and
//! to note whose it is.

use std::collections::BTreeSet;

use async_nats::Subject;
use async_nats::jetstream::Context;
use async_nats::jetstream::consumer::{AckPolicy, Config, Info, PullConsumer, pull};
use async_nats::jetstream::context::ConsumerInfoErrorKind;
use async_nats::jetstream::stream::Stream;
use txoutbox_core::consumer::{Arrival, Subscription};
use txoutbox_core::{BoxError, Error, ErrorKind};

use crate::logs::created;
use crate::stored;
use crate::wire::{self, StoredMessage};

/// The description by which we know our own.
const OURS: &str = "Made by txoutbox, which may add subjects to it";
/// The metadata that has the identity of the consumer's database.
const DATABASE: &str = "txoutbox.database";
/// The metadata that has the stream's creation time, from which an earlier release derived ids.
const OLD_IDS: &str = "txoutbox.old_ids";
/// A durable that is not ours has no note of its database, so a second reader shows only while it reads.
pub(crate) const ANOTHER_READER: &str = "another client reads the same durable consumer, and each would get only part \
                                         of the messages; stop it, or give this consumer another name";

/// The durable, if it exists. One that does not suit is an [`Error`] of kind `Config`. This changes nothing.
pub(crate) async fn inspect(
    stream: &Stream,
    subjects: &[String],
    subscription: &Subscription,
) -> Result<Option<Info>, BoxError> {
    let name = name(subscription.consumer());
    let info = match stream.consumer_info(&name).await {
        Ok(info) => info,
        Err(error) if error.kind() == ConsumerInfoErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(error.into()),
    };
    let refusal = |fault: &str| {
        let message = format!(
            "the durable consumer {name} of the stream {} {fault}; change it with `nats consumer edit`, \
             or give this consumer another name",
            info.stream_name
        );
        Error::new(ErrorKind::Config, message)
    };
    let found = &info.config;
    if let Some(fault) = fault(found) {
        return Err(refusal(fault).into());
    }
    if let Some(database) = found.metadata.get(DATABASE)
        && *database != subscription.identity().await?
    {
        let fault = format!(
            "is read into another database, and each would get only part of the messages; if that database is gone, \
             the metadata {DATABASE} must go"
        );
        return Err(refusal(&fault).into());
    }
    let has = filters(&found.filter_subject, &found.filter_subjects);
    let needs = filters("", subjects);
    if has != needs && !(is_ours(found) && has.is_subset(&needs)) {
        return Err(refusal(&format!("has the subjects {has:?}, and this source has {needs:?}")).into());
    }
    Ok(Some(info))
}

/// Makes the durable, or brings ours up to date. `wanted` has the filter.
pub(crate) async fn open(
    stream: &Stream,
    wanted: pull::Config,
    subscription: &Subscription,
) -> Result<PullConsumer, BoxError> {
    let name = name(subscription.consumer());
    let needs = filters(&wanted.filter_subject, &wanted.filter_subjects);
    let subjects = Vec::from_iter(needs.iter().map(|&subject| subject.to_owned()));
    let database = (DATABASE.to_owned(), subscription.identity().await?);
    let Some(info) = inspect(stream, &subjects, subscription).await? else {
        let wanted = pull::Config {
            durable_name: Some(name),
            description: Some(OURS.to_owned()),
            ack_policy: AckPolicy::Explicit,
            max_ack_pending: 1,
            ack_wait: subscription.lease(),
            metadata: [database].into(),
            ..wanted
        };
        // The creation fails if another process has made the durable meanwhile.
        return Ok(stream.create_consumer_strict(wanted).await?);
    };
    let mut config = info.config.clone();
    if is_ours(&config) {
        if filters(&config.filter_subject, &config.filter_subjects) != needs {
            config.filter_subject = wanted.filter_subject;
            config.filter_subjects = wanted.filter_subjects;
        }
        config.ack_wait = subscription.lease();
        config.metadata.extend([database]);
    } else if is_marked(&info) {
        // It was an earlier release's, and has its notes.
    } else if config.description.is_none() && config.ack_wait == subscription.lease() {
        // Earlier releases made theirs so.
        config.metadata.extend([database, (OLD_IDS.to_owned(), created(stream).to_string())]);
    } else if info.num_waiting > 0 {
        return Err(ANOTHER_READER.into());
    }
    if config != info.config {
        stream.update_consumer(config).await?;
    }
    stream.get_consumer(&name).await
}

fn is_ours(config: &Config) -> bool {
    config.description.as_deref() == Some(OURS)
}

/// Whether it says which database it is read into.
pub(crate) fn is_marked(info: &Info) -> bool {
    info.config.metadata.contains_key(DATABASE)
}

/// The stream's creation time, if an earlier release has derived ids from that. It may have stored a message and not
/// acknowledged it.
pub(crate) fn old_ids(info: &Info, stream: &Stream) -> Option<i128> {
    info.config.metadata.get(OLD_IDS)?.parse().ok().filter(|&noted| noted == created(stream))
}

/// The message that awaits its acknowledgement, [without having it delivered](stored), and the subject on which to give
/// that. Only one is pending at a time, so it is the last that was delivered.
pub(crate) async fn pending(
    context: &Context,
    info: &Info,
    subjects: &[String],
) -> Result<Option<(StoredMessage, Subject)>, BoxError> {
    if info.num_ack_pending != 1 {
        return Ok(None);
    }
    let last = info.delivered;
    let found = stored::at(context, &info.stream_name, last.stream_sequence).await?;
    // The reply subject of its delivery. The server does not read the time and the count at its end.
    let reply = format!(
        "$JS.ACK.{}.{}.1.{}.{}.0.0",
        info.stream_name, info.name, last.stream_sequence, last.consumer_sequence
    );
    let is_ours =
        |found: &StoredMessage| subjects.iter().any(|filter| wire::matches(filter, &found.parts.subject));
    Ok(found.filter(is_ours).map(|found| (found, reply.into())))
}

/// Finds a setting that would cost a message or its order.
fn fault(config: &Config) -> Option<&'static str> {
    if config.deliver_subject.is_some() {
        Some("pushes its messages, and must be a pull consumer")
    } else if config.ack_policy == AckPolicy::None {
        Some("takes no acknowledgements")
    } else if config.max_ack_pending != 1 {
        Some("needs max_ack_pending 1 to keep order")
    } else if config.max_deliver > 0 {
        Some("has a max_deliver, which an outage could use up")
    } else if config.headers_only {
        Some("delivers only headers")
    } else {
        None
    }
}

fn filters<'a>(one: &'a str, several: &'a [String]) -> BTreeSet<&'a str> {
    match (one, several) {
        ("", []) => [">"].into(),
        ("", _) => several.iter().map(String::as_str).collect(),
        _ => [one].into(),
    }
}

/// The consumer's name, where NATS allows that.
fn name(consumer: &str) -> String {
    let is_plain = consumer.len() <= 64
        && consumer.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if is_plain {
        consumer.to_owned()
    } else {
        Arrival::derived_id("txoutbox", &[consumer.as_bytes()]).replace(':', "-")
    }
}
