//! RabbitMQ: what is unacknowledged when the connection closes is queued again.

use futures::StreamExt;
use txoutbox::rabbitmq::event_from;
use txoutbox::rabbitmq::lapin::Connection;

use super::{Shipping, ship};

/// Consumes until an error.
pub async fn consume(url: &str, queue: &str, inbox: Shipping) -> anyhow::Result<()> {
    let connection = Connection::connect(url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.basic_qos(100, Default::default()).await?;
    let mut deliveries = channel
        .basic_consume(queue.into(), "shipping".into(), Default::default(), Default::default())
        .await?;
    while let Some(delivery) = deliveries.next().await.transpose()? {
        ship(&inbox, &event_from(&delivery, None)?).await?;
        delivery.ack(Default::default()).await?;
    }
    Ok(())
}
