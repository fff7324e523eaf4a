//! obix.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::StreamExt;
use sqlx::PgPool;

use crate::acknowledge;

pub const PACKAGE: &str = "obix-0.16.0";
pub const INSERT_INTO: &str = "persistent_outbox_events (payload) SELECT";

/// It has no relay, so this sends a thousand at once: under this load, one of each key.
pub async fn drain(pool: PgPool, rows: u64, delay: Duration) -> Result<()> {
    let config = obix::MailboxConfig::builder().event_buffer_size(10_000).backfill_page_size(5000).build();
    let outbox = obix::out::Outbox::<String>::init(&pool, config).await?;
    let numbers =
        outbox.listen_persisted(obix::EventSequence::BEGIN).take(rows as usize).map(async |event| {
            acknowledge(delay).await;
            event.ok()?.payload.as_ref()?[..10].parse::<u64>().ok()
        });
    let mut numbers = numbers.buffered(1000);
    for expected in 0..rows {
        ensure!(numbers.next().await == Some(Some(expected)), "out of order");
    }
    Ok(())
}
