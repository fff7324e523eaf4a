//! oxide-outbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use outbox_core::prelude::{Event, OutboxConfig, OutboxError, OutboxManagerBuilder, Transport};
use sqlx::PgPool;

use crate::acknowledge;

pub const PACKAGE: &str = "outbox-postgres-0.3.0";
pub const INSERT_INTO: &str = "outbox_events (event_type, payload) SELECT 't',";

struct Counting(AtomicU64, Duration);

#[async_trait::async_trait]
impl Transport<String> for Counting {
    async fn publish(&self, _: Event<String>) -> Result<(), OutboxError> {
        acknowledge(self.1).await;
        self.0.fetch_add(1, Relaxed);
        Ok(())
    }
}

/// It promises no order, so none is checked. A slow broker needs many workers, each sending one by one.
pub async fn drain(pool: PgPool, rows: u64, delay: Duration) -> Result<()> {
    let (workers, batch_size) = if delay.is_zero() { (2, 1000) } else { (64, 100) };
    let mut config = OutboxConfig::default();
    config.batch_size = batch_size;
    let config = Arc::new(config);
    let publisher = Arc::new(Counting(0.into(), delay));
    let (_stop, stopped) = tokio::sync::watch::channel(false);
    for _ in 0..workers {
        let storage = Arc::new(outbox_postgres::PostgresOutbox::new(pool.clone(), config.clone()));
        let manager =
            OutboxManagerBuilder::new().storage(storage).publisher(publisher.clone()).config(config.clone());
        tokio::spawn(manager.shutdown_rx(stopped.clone()).build()?.run());
    }
    while publisher.0.load(Relaxed) < rows {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    Ok(())
}
