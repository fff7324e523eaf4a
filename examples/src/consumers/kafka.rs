//! Kafka: store the offset only after the inbox has committed.

use txoutbox::kafka::event_from;
use txoutbox::kafka::rdkafka::ClientConfig;
use txoutbox::kafka::rdkafka::consumer::{Consumer, StreamConsumer};

use super::{Shipping, ship};

/// Consumes until an error.
pub async fn consume(brokers: &str, topic: &str, inbox: Shipping) -> anyhow::Result<()> {
    let consumer: StreamConsumer = ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("group.id", format!("shipping-{topic}"))
        .set("enable.auto.offset.store", "false")
        .set("auto.offset.reset", "earliest")
        .create()?;
    consumer.subscribe(&[topic])?;
    loop {
        let message = consumer.recv().await?;
        ship(&inbox, &event_from(&message, None)?).await?;
        consumer.store_offset_from_message(&message)?;
    }
}
