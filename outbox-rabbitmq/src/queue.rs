//! Tells what a queue is, and subscribes so that the broker lets only one consumer have its messages.
//!
//! A lease in the database cannot do that: a process that has lost its lease still holds what it was sent.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::Peekable;
use lapin::message::Delivery;
use lapin::options::{BasicConsumeOptions, BasicQosOptions, QueueDeclareOptions};
use lapin::protocol::AMQPSoftError;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{Channel, Connection, Consumer, Queue};
use txoutbox_core::{BoxError, Error, ErrorKind};

use crate::connect::soft_error;
use crate::headers::STREAM_OFFSET;

pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
pub(crate) const TAKEN: &str = "another consumer has it. That passes if it is a process of this consumer that is \
     leaving. If it belongs to another database or program, each gets only a part of the messages: give each a queue of its own";
const SINGLE: &str = "x-single-active-consumer";

/// It fails if there is no such queue.
pub(crate) async fn counts(connection: &Connection, queue: &ShortString) -> lapin::Result<Queue> {
    let channel = connection.create_channel().await?;
    let options = QueueDeclareOptions { passive: true, ..Default::default() };
    let counts = channel.queue_declare(queue.clone(), options, FieldTable::default()).await?;
    channel.close(200, "".into()).await.map(|()| counts)
}

/// How many messages are ready.
pub(crate) async fn length(connection: &Connection, queue: &ShortString) -> lapin::Result<u32> {
    Ok(counts(connection, queue).await?.message_count())
}

/// A nack does not say whether a queue is full or its node is down. Only one that answers can be full.
pub(crate) async fn has_messages(connection: &Connection, queue: &str) -> bool {
    let Ok(queue) = ShortString::try_new(queue) else { return false };
    length(connection, &queue).await.is_ok_and(|length| length > 0)
}

pub(crate) struct Subscribed {
    pub channel: Channel,
    pub consumer: Peekable<Consumer>,
    /// Whether a quorum queue had an active consumer before this one, which has had no message yet.
    pub may_stand_by: bool,
}

/// How a queue is kept from having two consumers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Classic,
    /// It has a single active consumer.
    Quorum,
    /// Any other quorum queue, and a queue of which the broker does not say enough. It may take a second consumer.
    Shared,
    Stream,
}

/// An error that only another queue, or another setting, can mend.
pub(crate) fn refusal(reason: &str) -> BoxError {
    Error::new(ErrorKind::Config, reason).into()
}

pub(crate) fn is_refused(cause: &BoxError) -> bool {
    cause.downcast_ref().is_some_and(|error: &Error| error.kind() == ErrorKind::Config)
}

/// A classic queue whose node is down is not found either, in other words.
pub(crate) fn is_missing(cause: &BoxError) -> bool {
    cause.downcast_ref().and_then(soft_error) == Some(&AMQPSoftError::NOTFOUND)
        && cause.to_string().contains("no queue '")
}

/// Whether the queue may no longer be of the kind that it was.
pub(crate) fn has_changed(cause: &BoxError) -> bool {
    is_refused(cause) || is_missing(cause) || cause.downcast_ref().is_some_and(is_no_stream)
}

fn is_no_stream(error: &lapin::Error) -> bool {
    soft_error(error).is_some() && error.to_string().contains("invalid arg 'x-stream-offset'")
}

/// Only a stream takes an offset, and any other queue's refusal names its type. That needs no right but `read`, takes no
/// message, and also sees a type that is the server's default.
pub(crate) async fn kind(connection: &Connection, queue: &ShortString) -> Result<Kind, BoxError> {
    let answer = match read_stream(connection, queue, AMQPValue::LongString("next".into()), 1).await {
        Ok(subscribed) => {
            return Ok(subscribed.channel.close(200, "".into()).await.map(|()| Kind::Stream)?);
        }
        Err(error) if is_no_stream(&error) => error.to_string(),
        Err(error) => return Err(error.into()),
    };
    let named = answer.rsplit_once("' of queue type ").unwrap_or_default().1;
    Ok(if named.starts_with("rabbit_classic") {
        Kind::Classic
    } else if named.starts_with("rabbit_quorum") && has_a_single_consumer(connection, queue).await? {
        Kind::Quorum
    } else {
        Kind::Shared
    })
}

/// Subscribes to a classic or a quorum queue.
pub(crate) async fn subscribe(
    connection: &Connection,
    queue: &ShortString,
    prefetch: u16,
) -> Result<Subscribed, BoxError> {
    let consume = |exclusive| consume(connection, queue, exclusive, FieldTable::default(), prefetch);
    match kind(connection, queue).await? {
        Kind::Stream => Err(refusal("it has been made anew as a stream")),
        // The broker makes this consumer active as soon as it has given up on an earlier one.
        Kind::Quorum => {
            let may_stand_by = counts(connection, queue).await?.consumer_count() > 0;
            Ok(Subscribed { may_stand_by, ..consume(false).await? })
        }
        // A second consumer would get later messages while the first still held earlier ones.
        Kind::Shared if has_a_consumer(connection, queue).await? => Err(TAKEN.into()),
        // A quorum queue ignores that the consumer is to be exclusive.
        Kind::Classic | Kind::Shared => match consume(true).await {
            // With no other consumer, the queue has a single active one, and so takes no exclusive one.
            Err(error) if error.to_string().contains("in exclusive use") => {
                match counts(connection, queue).await?.consumer_count() {
                    0 => Ok(consume(false).await?),
                    _ => Err(TAKEN.into()),
                }
            }
            subscribed => Ok(subscribed?),
        },
    }
}

/// `false` if the user may not ask.
async fn has_a_consumer(connection: &Connection, queue: &ShortString) -> lapin::Result<bool> {
    match counts(connection, queue).await {
        Err(error) if soft_error(&error) == Some(&AMQPSoftError::ACCESSREFUSED) => Ok(false),
        counts => Ok(counts?.consumer_count() > 0),
    }
}

pub(crate) async fn read_stream(
    connection: &Connection,
    queue: &ShortString,
    from: AMQPValue,
    prefetch: u16,
) -> lapin::Result<Subscribed> {
    let mut arguments = FieldTable::default();
    arguments.insert(STREAM_OFFSET.into(), from);
    consume(connection, queue, false, arguments, prefetch).await
}

async fn consume(
    connection: &Connection,
    queue: &ShortString,
    exclusive: bool,
    arguments: FieldTable,
    prefetch: u16,
) -> lapin::Result<Subscribed> {
    let channel = connection.create_channel().await?;
    channel.basic_qos(prefetch, BasicQosOptions::default()).await?;
    let options = BasicConsumeOptions { exclusive, ..Default::default() };
    let consumer = channel.basic_consume(queue.clone(), "".into(), options, arguments).await?;
    Ok(Subscribed { channel, consumer: consumer.peekable(), may_stand_by: false })
}

pub(crate) fn delivered(next: Option<lapin::Result<Delivery>>) -> Result<Delivery, BoxError> {
    Ok(next.ok_or("the broker has ended the subscription")??)
}

/// Whether a queue outlasts a restart of the broker.
pub(crate) enum Lifetime {
    /// The queue is durable, or the user may not ask.
    Durable,
    Transient,
    NoSuchQueue,
}

/// Declares the queue with an invalid length, so that none is ever made. The refusal names the first difference from
/// the queue that exists, and durability is compared before the arguments.
pub(crate) async fn lifetime(connection: &Connection, queue: ShortString) -> lapin::Result<Lifetime> {
    let channel = connection.create_channel().await?;
    let mut arguments = FieldTable::default();
    arguments.insert("x-max-length".into(), AMQPValue::LongInt(-1));
    let Err(refusal) = channel.queue_declare(queue, QueueDeclareOptions::durable(), arguments).await else {
        return Ok(Lifetime::Durable);
    };
    let text = refusal.to_string();
    match soft_error(&refusal) {
        None => Err(refusal),
        // The queue is exclusive, and ends with its owner's connection.
        Some(AMQPSoftError::RESOURCELOCKED) => Ok(Lifetime::Transient),
        Some(_) if text.contains("inequivalent arg 'durable'") => Ok(Lifetime::Transient),
        Some(_) if text.contains("invalid arg 'x-max-length'") => Ok(Lifetime::NoSuchQueue),
        Some(_) => Ok(Lifetime::Durable),
    }
}

/// AMQP cannot ask for a queue's arguments. But a declaration that differs is refused with the name and value of one, so
/// it declares until that is the one in question, or none is left. It is also `false` if the user may not, or if the
/// broker cuts its answers short, as it does for a long name.
async fn has_a_single_consumer(connection: &Connection, queue: &ShortString) -> Result<bool, BoxError> {
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
    for _ in 0..24 {
        let channel = connection.create_channel().await?;
        let declared =
            channel.queue_declare(queue.clone(), QueueDeclareOptions::durable(), arguments.clone()).await;
        let error = match declared {
            Ok(_) => return Ok(channel.close(200, "".into()).await.map(|()| false)?),
            Err(error) if soft_error(&error) == Some(&AMQPSoftError::ACCESSREFUSED) => return Ok(false),
            Err(error) => error,
        };
        let text = error.to_string();
        let quoted_after =
            |text: &str, lead: &str| Some(text.split_once(lead)?.1.split_once('\'')?.0.to_owned());
        let Some(name) = quoted_after(&text, "inequivalent arg '") else { return Err(error.into()) };
        let current = text.rsplit_once("but current is").unwrap_or_default().1;
        match (name.as_str(), quoted_after(current, "'")) {
            (SINGLE, value) => return Ok(value.is_none_or(|value| value == "true")),
            (name, Some(value)) => {
                let value = match (quoted_after(current, "of type '").as_deref(), value.parse()) {
                    (Some("bool"), _) => AMQPValue::Boolean(value == "true"),
                    (Some(kind), Ok(number)) if kind != "longstr" => AMQPValue::LongLongInt(number),
                    _ => AMQPValue::LongString(value.into()),
                };
                arguments.insert(ShortString::try_new(name)?, value);
            }
            // A queue of the server's default type may lack the argument.
            (name, None) if current.trim_start().starts_with("none") => {
                let others = arguments.inner().clone().into_iter().filter(|(have, _)| have.as_str() != name);
                arguments = BTreeMap::from_iter(others).into();
            }
            _ => break,
        }
    }
    Ok(false)
}
