//! The durable consumer for a stream that deletes acknowledged messages.
//!
//! To create a durable that exists is to update it, and an interest stream then deletes what the new filter leaves
//! out. So an existing one is used as it is, or refused. Only one that we made is changed, and only to add subjects.

use std::collections::BTreeSet;

use async_nats::jetstream::consumer::{AckPolicy, Config, PullConsumer, pull};
use async_nats::jetstream::stream::Stream;
use txoutbox_core::consumer::{Arrival, Subscription};
use txoutbox_core::{BoxError, Error, ErrorKind};

/// The description by which we know our own.
const OURS: &str = "Made by txoutbox, which may add subjects to it";

/// `wanted` has the filter. A durable that does not suit is an [`Error`] of kind `Config`.
pub(crate) async fn open(
    stream: &Stream,
    wanted: pull::Config,
    subscription: &Subscription,
) -> Result<PullConsumer, BoxError> {
    let name = name(subscription.consumer());
    let wanted = pull::Config {
        durable_name: Some(name.clone()),
        description: Some(OURS.to_owned()),
        ack_policy: AckPolicy::Explicit,
        max_ack_pending: 1,
        ack_wait: subscription.lease(),
        ..wanted
    };
    let mut found = match stream.consumer_info(&name).await {
        Ok(info) => info.config,
        Err(error) if error.kind() == async_nats::jetstream::context::ConsumerInfoErrorKind::NotFound => {
            // The creation fails if another process has made the durable meanwhile.
            return Ok(stream.create_consumer_strict(wanted).await?);
        }
        Err(error) => return Err(error.into()),
    };
    let stream_name = &stream.cached_info().config.name;
    let refusal = |fault: &str| {
        let message = format!(
            "the durable consumer {name} of the stream {stream_name} {fault}; change it with `nats consumer edit`, \
             or give this consumer another name"
        );
        Error::new(ErrorKind::Config, message)
    };
    if let Some(fault) = fault(&found) {
        return Err(refusal(fault).into());
    }
    let has = filters(&found.filter_subject, &found.filter_subjects);
    let needs = filters(&wanted.filter_subject, &wanted.filter_subjects);
    let is_ours = found.description.as_deref() == Some(OURS);
    if has != needs && !(is_ours && has.is_subset(&needs)) {
        return Err(refusal(&format!("has the subjects {has:?}, and this source has {needs:?}")).into());
    }
    if is_ours && (has != needs || found.ack_wait != wanted.ack_wait) {
        found.filter_subject = wanted.filter_subject;
        found.filter_subjects = wanted.filter_subjects;
        found.ack_wait = wanted.ack_wait;
        stream.update_consumer(found).await?;
    }
    stream.get_consumer(&name).await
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
