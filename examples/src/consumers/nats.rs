//! NATS JetStream: one unacknowledged message at a time keeps the order.

use std::time::Duration;

use futures::StreamExt;
use txoutbox::nats::async_nats::jetstream::consumer::pull::Config;
use txoutbox::nats::{async_nats, event_from};

use super::{Shipping, ship};

/// Consumes until an error.
pub async fn consume(url: &str, stream: &str, inbox: Shipping) -> anyhow::Result<()> {
    let jetstream = async_nats::jetstream::new(async_nats::connect(url).await?);
    let config = Config {
        durable_name: Some("shipping".into()),
        max_ack_pending: 1,
        ack_wait: Duration::from_secs(5),
        ..Config::default()
    };
    let mut messages = jetstream.create_consumer_on_stream(config, stream).await?.messages().await?;
    while let Some(message) = messages.next().await.transpose()? {
        ship(&inbox, &event_from(&message, None)?).await?;
        message.double_ack().await.map_err(anyhow::Error::from_boxed)?;
    }
    Ok(())
}
