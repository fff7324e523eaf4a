//! Subscribes to a queue so that the broker lets only one consumer have its messages.
//!
//! A lease in the database cannot do that: a process that has lost its lease still holds what it was sent.

use futures::StreamExt;
use futures::stream::Peekable;
use lapin::options::{BasicConsumeOptions, BasicQosOptions, QueueDeclareOptions};
use lapin::protocol::AMQPSoftError;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{Channel, Connection, Consumer};
use txoutbox_core::{BoxError, tracing};

use crate::connect::soft_error;

const SINGLE: &str = "x-single-active-consumer";
const TYPE: &str = "x-queue-type";

/// How many messages are ready. It fails if there is no such queue.
pub(crate) async fn length(connection: &Connection, queue: &ShortString) -> lapin::Result<u32> {
    let (channel, options) =
        (connection.create_channel().await?, QueueDeclareOptions { passive: true, ..Default::default() });
    let length = channel.queue_declare(queue.clone(), options, FieldTable::default()).await?.message_count();
    channel.close(200, "".into()).await.map(|()| length)
}

/// A nack does not say whether a queue is full or its node is down. Only one that answers can be full.
pub(crate) async fn has_messages(connection: &Connection, queue: &str) -> bool {
    let Ok(queue) = ShortString::try_new(queue) else { return false };
    length(connection, &queue).await.is_ok_and(|length| length > 0)
}

pub(crate) struct Subscribed {
    pub channel: Channel,
    pub consumer: Peekable<Consumer>,
}

pub(crate) async fn subscribe(
    connection: &Connection,
    queue: ShortString,
    prefetch: u16,
) -> Result<Subscribed, BoxError> {
    length(connection, &queue).await?;
    let consume = async |exclusive| {
        let channel = connection.create_channel().await?;
        channel.basic_qos(prefetch, BasicQosOptions::default()).await?;
        let options = BasicConsumeOptions { exclusive, ..Default::default() };
        let consumer =
            channel.basic_consume(queue.clone(), "".into(), options, FieldTable::default()).await?;
        Ok::<_, lapin::Error>(Subscribed { channel, consumer: consumer.peekable() })
    };
    let Some(arguments) = arguments(connection, &queue).await? else {
        tracing::warn!(queue = ?queue.as_str(), "cannot tell whether the queue has {SINGLE}, which key order needs unless it is a classic queue");
        return Ok(match consume(true).await {
            Err(error) if soft_error(&error) == Some(&AMQPSoftError::ACCESSREFUSED) => consume(false).await,
            consumer => consumer,
        }?);
    };
    let is_single = arguments.inner().get(SINGLE) == Some(&AMQPValue::Boolean(true));
    let is_classic =
        arguments.inner().get(TYPE).is_none_or(|kind| *kind == AMQPValue::LongString("classic".into()));
    if !is_single && !is_classic {
        tracing::warn!(
            queue = ?queue.as_str(),
            "the queue is not classic and lacks {SINGLE}, so a key can get out of order when receivers change; declare it with that argument"
        );
    }
    Ok(consume(is_classic && !is_single).await?)
}

/// Whether a queue outlasts a restart of the broker.
pub(crate) enum Lifetime {
    /// Also if the user may not ask.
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
        // It is exclusive, and ends with its owner's connection.
        Some(AMQPSoftError::RESOURCELOCKED) => Ok(Lifetime::Transient),
        Some(_) if text.contains("inequivalent arg 'durable'") => Ok(Lifetime::Transient),
        Some(_) if text.contains("invalid arg 'x-max-length'") => Ok(Lifetime::NoSuchQueue),
        Some(_) => Ok(Lifetime::Durable),
    }
}

/// AMQP cannot ask for a queue's arguments. But a declaration that differs is refused with the name and value
/// of one, so it declares until it agrees. `None` if it may not, or cannot read the refusal.
async fn arguments(connection: &Connection, queue: &ShortString) -> lapin::Result<Option<FieldTable>> {
    let (mut options, mut arguments) = (QueueDeclareOptions::durable(), FieldTable::default());
    for _ in 0..24 {
        let channel = connection.create_channel().await?;
        let error = match channel.queue_declare(queue.clone(), options, arguments.clone()).await {
            Ok(_) => return channel.close(200, "".into()).await.map(|()| Some(arguments)),
            Err(error) if soft_error(&error).is_none() => return Err(error),
            Err(error) => error.to_string(),
        };
        let quoted_after =
            |text: &str, lead: &str| Some(text.split_once(lead)?.1.split_once('\'')?.0.to_owned());
        let current = error.rsplit_once("but current is").unwrap_or_default().1;
        match (quoted_after(&error, "inequivalent arg '").as_deref(), quoted_after(current, "'")) {
            (Some("durable"), _) => options.durable = false,
            (Some("auto_delete"), _) => options.auto_delete = true,
            (Some(name), Some(value)) if let Ok(name) = ShortString::try_new(name) => {
                let value = match (quoted_after(current, "of type '").as_deref(), value.parse()) {
                    (Some("bool"), _) => AMQPValue::Boolean(value == "true"),
                    (Some(kind), Ok(number)) if kind != "longstr" => AMQPValue::LongLongInt(number),
                    _ => AMQPValue::LongString(value.into()),
                };
                arguments.insert(name, value);
            }
            _ => break,
        }
    }
    Ok(None)
}
