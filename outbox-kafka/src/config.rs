use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;
use txoutbox_core::{Error, ErrorKind, Result};

/// A property, its other names, and the values that keep the guarantees. The first is set.
type Rule = (&'static [&'static str], &'static [&'static str]);

const REQUIRED: [Rule; 3] = [
    (&["acks", "request.required.acks", "topic.acks", "topic.request.required.acks"], &["all", "-1"]),
    (&["enable.idempotence"], &["true", "t", "1"]),
    (&["delivery.report.only.error"], &["false", "f", "0"]),
];

pub(crate) const MESSAGE_TIMEOUT: &[&str] =
    &["message.timeout.ms", "delivery.timeout.ms", "topic.message.timeout.ms", "topic.delivery.timeout.ms"];

/// A leader that is frozen or cut off reports no error, so only asking finds its successor.
const REFRESH: (&[&str], &str) = (&["topic.metadata.refresh.interval.ms"], "1000");

/// Each property, its other names, and our default.
const DEFAULTS: [(&[&str], &str); 11] = [
    // Java's client partitions so, and a key must keep its partition whoever produces it.
    (&["partitioner"], "murmur2_random"),
    // This is under the relay's timeout, so that the client does not keep what the relay has given up.
    (MESSAGE_TIMEOUT, "10000"),
    // This is under the message timeout, or a missing topic would look like an outage.
    (&["topic.metadata.propagation.max.ms"], "1500"),
    // This is above our own limit, so that the broker's limit decides.
    (&["message.max.bytes"], "11000000"),
    (&["queue.buffering.max.kbytes"], "65536"),
    // The relay batches already, and a key's next message waits for this one.
    (&["linger.ms", "queue.buffering.max.ms"], "0"),
    REFRESH,
    // The default would be three times the refresh interval.
    (&["metadata.max.age.ms"], "900000"),
    (&["socket.nagle.disable"], "true"),
    (&["reconnect.backoff.max.ms"], "2000"),
    (&["client.id"], "txoutbox"),
];

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::Config, message)
}

const CONSUMER_REQUIRED: [Rule; 2] =
    [(&["enable.auto.offset.store"], &["false", "f", "0"]), (&["isolation.level"], &["read_committed"])];

const OFFSET_RESET: [&str; 2] = ["auto.offset.reset", "topic.auto.offset.reset"];
/// These are for a group's members, and would change what a commit from outside it means.
const MEMBERSHIP: [&str; 3] = ["group.instance.id", "group.protocol", "group.remote.assignor"];
/// The least `message.max.bytes`. A consumer uses that only as the least `fetch.max.bytes`.
pub(crate) const SMALLEST_FETCH: &str = "1000";

const CONSUMER_DEFAULTS: [(&[&str], &str); 11] = [
    // The backlog stays in the broker.
    (&["queued.max.messages.kbytes"], "4096"),
    (&["queued.min.messages"], "10000"),
    // This counts compressed bytes, and the client unpacks a whole fetch at once. A larger batch still comes, alone.
    (&["fetch.max.bytes"], "65536"),
    // The client triples its buffer until a zstd batch fits, and gives up past this. So 128 MiB always fit.
    (&["receive.message.max.bytes"], "402653184"),
    (&["fetch.queue.backoff.ms"], "20"),
    REFRESH,
    (&["metadata.max.age.ms"], "15000"),
    (&["coordinator.query.interval.ms"], "2000"),
    (&["socket.nagle.disable"], "true"),
    (&["reconnect.backoff.max.ms"], "2000"),
    (&["client.id"], "txoutbox"),
];

pub(crate) fn for_producer(given: &ClientConfig) -> Result<ClientConfig> {
    if given.get("transactional.id").is_some() {
        return Err(refusal(
            "the Kafka publisher names its own transactions; remove transactional.id".to_owned(),
        ));
    }
    completed(given, &REQUIRED, &DEFAULTS)
}

pub(crate) fn for_consumer(given: &ClientConfig) -> Result<ClientConfig> {
    let mut config = completed(given, &CONSUMER_REQUIRED, &CONSUMER_DEFAULTS)?;
    config.create_native_config().map_err(creation_error)?;
    for name in OFFSET_RESET.into_iter().chain(MEMBERSHIP) {
        config.remove(name);
    }
    // The consumer decides where to go on when an offset is out of range, and records what is missing.
    config.set("auto.offset.reset", "error");
    config.set("enable.auto.commit", "false");
    config.set("message.max.bytes", SMALLEST_FETCH);
    Ok(config)
}

pub(crate) fn starts_at_latest(given: &ClientConfig) -> Result<bool> {
    match OFFSET_RESET.iter().find_map(|name| given.get(name)).map(str::to_lowercase).as_deref() {
        None | Some("earliest" | "smallest" | "beginning") => Ok(false),
        Some("latest" | "largest" | "end") => Ok(true),
        Some(_) => Err(refusal("auto.offset.reset must be earliest or latest".to_owned())),
    }
}

/// Has the client log each lost connection, and each topic whose id changes.
pub(crate) fn watch_for_changes(config: &mut ClientConfig) {
    let contexts = config.get("debug").into_iter().chain(["broker", "topic"]);
    let contexts = Vec::from_iter(contexts).join(",");
    config.set("debug", contexts).set_log_level(RDKafkaLogLevel::Debug);
}

pub(crate) fn largest_batch(config: &ClientConfig) -> u64 {
    number(config, "receive.message.max.bytes").unwrap_or_default()
}

fn completed(given: &ClientConfig, required: &[Rule], defaults: &[(&[&str], &str)]) -> Result<ClientConfig> {
    let mut config = given.clone();
    // Otherwise the level is that of the `log` crate's logger, and with none it hides the warnings.
    config.set_log_level(RDKafkaLogLevel::Info);
    if ["bootstrap.servers", "metadata.broker.list"]
        .iter()
        .all(|name| given.get(name).is_none_or(str::is_empty))
    {
        return Err(refusal("no Kafka broker is named; set bootstrap.servers to host:port".to_owned()));
    }
    for &(names, safe) in required {
        for (name, value) in names.iter().filter_map(|name| Some((name, given.get(name)?))) {
            if !safe.iter().any(|safe| safe.eq_ignore_ascii_case(value)) {
                return Err(refusal(format!(
                    "{name}={value} would void a guarantee; remove it, or use {}",
                    safe[0]
                )));
            }
        }
        config.set(names[0], safe[0]);
    }
    for &(names, value) in defaults {
        if names.iter().all(|name| given.get(name).is_none()) {
            config.set(names[0], value);
        }
    }
    Ok(config)
}

/// To the client, zero means no limit.
pub(crate) fn message_timeout(config: &ClientConfig) -> Duration {
    number(config, MESSAGE_TIMEOUT[0])
        .filter(|&millis| millis > 0)
        .map_or(Duration::MAX, Duration::from_millis)
}

/// Reads a number as the client does.
fn number(config: &ClientConfig, property: &str) -> Option<u64> {
    config.create_native_config().ok()?.get(property).ok()?.parse().ok()
}

/// The client's own error is not kept, because it quotes the value, which may be a password.
pub(crate) fn creation_error(error: KafkaError) -> Error {
    refusal(match error {
        KafkaError::ClientConfig(_, reason, name, _) => {
            format!("the Kafka property {name} is wrong: {reason}")
        }
        error => format!("the Kafka settings are wrong: {error}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_message_timeout_is_found_however_it_is_written() {
        let timeout = |name, value| {
            let given = ClientConfig::new().set("bootstrap.servers", "kafka").set(name, value).clone();
            message_timeout(&for_producer(&given).unwrap())
        };
        assert_eq!(timeout("client.id", "x"), Duration::from_secs(10));
        assert_eq!(timeout("delivery.timeout.ms", "3000ms"), Duration::from_secs(3));
        assert_eq!(timeout("topic.message.timeout.ms", "3000"), Duration::from_secs(3));
        assert_eq!(timeout("message.timeout.ms", "0"), Duration::MAX);
    }
}
