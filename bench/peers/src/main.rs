//! Drains a backlog with a peer, and prints the seconds that it took.
//!
//! Arguments: `oxide` or `obix`, an empty database's URL, the folder that holds the peers' sources,
//! the number of rows, and the milliseconds that an acknowledgement takes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use outbox_core::prelude::{Event, OutboxConfig, OutboxError, OutboxManagerBuilder, Transport};
use sqlx::PgPool;

const PAYLOAD: &str = "to_jsonb(rpad(lpad(n::text, 10, '0'), 254, 'x'))";

async fn acknowledge(after: Duration) {
    if !after.is_zero() {
        tokio::time::sleep(after).await;
    }
}

async fn load(pool: &PgPool, migrations: &str, insert: &str) -> Result<()> {
    let mut files: Vec<_> = std::fs::read_dir(migrations)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    files.sort();
    for file in files {
        sqlx::raw_sql(&std::fs::read_to_string(file)?).execute(pool).await?;
    }
    for sql in [insert, "VACUUM ANALYZE", "CHECKPOINT"] {
        sqlx::raw_sql(sql).execute(pool).await?;
    }
    Ok(())
}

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
async fn oxide(pool: PgPool, rows: u64, delay: Duration) -> Result<()> {
    let (workers, batch_size) = if delay.is_zero() { (2, 1000) } else { (64, 100) };
    let config = Arc::new(OutboxConfig { batch_size, ..OutboxConfig::default() });
    let (publisher, (_stop, stopped)) = (Arc::new(Counting(0.into(), delay)), tokio::sync::watch::channel(false));
    for _ in 0..workers {
        let storage = Arc::new(outbox_postgres::PostgresOutbox::new(pool.clone(), config.clone()));
        let manager = OutboxManagerBuilder::new().storage(storage).publisher(publisher.clone()).config(config.clone());
        tokio::spawn(manager.shutdown_rx(stopped.clone()).build()?.run());
    }
    while publisher.0.load(Relaxed) < rows {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    Ok(())
}

/// It has no relay, so this sends a thousand at once: under this load, one of each key.
async fn obix(pool: PgPool, rows: u64, delay: Duration) -> Result<()> {
    let config = obix::MailboxConfig::builder().event_buffer_size(10_000).backfill_page_size(5000).build();
    let outbox = obix::out::Outbox::<String>::init(&pool, config).await?;
    let numbers = outbox.listen_persisted(obix::EventSequence::BEGIN).take(rows as usize).map(async |event| {
        acknowledge(delay).await;
        event.ok()?.payload.as_ref()?[..10].parse::<u64>().ok()
    });
    let mut numbers = numbers.buffered(1000);
    for expected in 0..rows {
        ensure!(numbers.next().await == Some(Some(expected)), "out of order");
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let argument = |position| std::env::args().nth(position).context("an argument is missing");
    let pool = sqlx::postgres::PgPoolOptions::new().max_connections(140).connect(&argument(2)?).await?;
    let (sources, rows, delay) = (argument(3)?, argument(4)?.parse()?, Duration::from_millis(argument(5)?.parse()?));
    let is_oxide = argument(1)? == "oxide";
    let (package, into) = match is_oxide {
        true => ("outbox-postgres-0.3.0", "outbox_events (event_type, payload) SELECT 't',"),
        false => ("obix-0.16.0", "persistent_outbox_events (payload) SELECT"),
    };
    let insert = format!("INSERT INTO {into} {PAYLOAD} FROM generate_series(0, {rows} - 1) n");
    load(&pool, &format!("{sources}/{package}/migrations"), &insert).await?;
    let began = Instant::now();
    if is_oxide { oxide(pool, rows, delay).await? } else { obix(pool, rows, delay).await? }
    println!("{}", began.elapsed().as_secs_f64());
    std::process::exit(0)
}
